//! The tables that lead from a name to its entries: `.debug_names`, and the older tables of public names.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use gimli::constants::*;
use gimli::{Encoding, Format, Reader};
use rayon::prelude::*;

use super::places::Places;
use super::splice::Splice;
use super::strings::NewStrings;
use crate::debug::bytes::{Field, Push, Slice, reader, set_length, string_at, tables};
use crate::debug::fault::{Fault, Result};
use crate::debug::read::form::Specification;

/// A table has a version, the offset and size of its unit, and then entries: an offset, perhaps flags, and a name.
pub fn public_names(section: &[u8], has_flags: bool, places: &Places) -> Vec<u8> {
    let mut new = section.to_vec();
    let mut update = |extent: Range<usize>, format: Format| {
        let (word, old) = (format.word_size(), &section[..extent.end]);
        let start = Field::new(extent.start + usize::from(format.initial_length_size()) + 2, word);
        let (len, unit) = (start.after(word.into()), places.input.unit_at(start.get(old)?)?);
        let (mut entry, extent) = (len.after(word.into()), len.get(old).map(|_| places.extent(unit))?);
        start.set(&mut new, extent.start);
        len.set(&mut new, extent.end - extent.start);
        loop {
            let offset = entry.get(old).filter(|&offset| offset != 0)?;
            entry.set(&mut new, places.indexed_entry(unit, offset));
            let name = entry.range().end + usize::from(has_flags);
            entry = Field::new(name + string_at(old, name as u64)?.len() + 1, word);
        }
    };
    for (extent, format) in tables(section) {
        let _: Option<()> = update(extent, format);
    }
    new
}

/// An index that is malformed is dropped. Readers then look at its units themselves.
pub fn debug_names(places: &Places, strings: &mut NewStrings) -> Vec<u8> {
    let section = &places.input.sections.names.bytes;
    let follow = |(extent, format): (Range<usize>, Format)| {
        let index = NameIndex::read(&section[extent.clone()], format);
        (extent, index.and_then(|index| index.follow(places)).ok())
    };
    let indexes: Vec<_> = tables(section).collect::<Vec<_>>().into_par_iter().map(follow).collect();
    let write = |(extent, index): (_, Option<NameIndex>)| {
        (extent, index.map(|index| index.with_new_entries(places, strings).to_bytes()).unwrap_or_default())
    };
    Splice::new(indexes.into_iter().map(write)).apply(section)
}

/// One index of `.debug_names`.
struct NameIndex<'a> {
    format: Format,
    augmentation: &'a [u8],
    /// The input's offsets of its compilation units and type units, and their successors.
    units: [Vec<(u64, u64)>; 2],
    foreign_types: &'a [u8],
    bucket_count: u64,
    names: Vec<Name>,
    /// What the entries with each code consist of.
    forms: BTreeMap<u64, Vec<Specification>>,
    /// Without the terminator.
    abbreviations: Vec<u8>,
    /// The entries of each name, with a zero after them.
    pool: Vec<u8>,
}

struct Name {
    hash: u64,
    string: u64,
    /// In the pool, without the zero.
    entries: Range<usize>,
}

impl<'a> NameIndex<'a> {
    fn encoding(format: Format) -> Encoding {
        Encoding { format, version: 5, address_size: 8 }
    }

    fn read(table: &'a [u8], format: Format) -> Result<Self> {
        let (mut rest, word) =
            (reader(table, usize::from(format.initial_length_size()) + 4)?, format.word_size());
        let numbers = |rest: &mut Slice, count: u64, len: u8| -> Result<Vec<u64>> {
            let bytes = rest.split(count as usize * usize::from(len))?;
            Ok(bytes.chunks_exact(len.into()).map(|number| crate::elf::integer(number, false)).collect())
        };
        let [units, types, foreign, bucket_count, count, abbreviations_len, augmentation_len] =
            numbers(&mut rest, 7, 4)?.try_into().expect("seven were read");
        let augmentation = rest.split(augmentation_len.next_multiple_of(4) as usize)?.slice();
        let units = [numbers(&mut rest, units, word)?, numbers(&mut rest, types, word)?];
        let foreign_types = rest.split(8 * foreign as usize)?.slice();
        rest.skip(4 * bucket_count as usize)?;
        let hashes = numbers(&mut rest, if bucket_count > 0 { count } else { 0 }, 4)?
            .into_iter()
            .chain(std::iter::repeat(0));
        let (strings, entries) = (numbers(&mut rest, count, word)?, numbers(&mut rest, count, word)?);
        let name = |((string, start), hash)| Name { hash, string, entries: start as usize..start as usize };

        let all = rest.split(abbreviations_len as usize)?;
        let (mut abbreviations, mut forms) = (all, BTreeMap::<_, Vec<_>>::new());
        while abbreviations.first().is_some_and(|&byte| byte != 0) {
            let attributes = forms.entry(abbreviations.read_uleb128()?).or_default();
            abbreviations.skip_leb128()?;
            while let (name @ 1.., form) =
                (abbreviations.read_uleb128_u16()?, abbreviations.read_uleb128_u16()?)
            {
                attributes.push(Specification::new(DwAt(name), DwForm(form), Self::encoding(format)));
            }
        }
        Ok(NameIndex {
            format,
            augmentation,
            units: units.map(|units| units.into_iter().map(|unit| (unit, unit)).collect()),
            foreign_types,
            bucket_count,
            names: strings.into_iter().zip(entries).zip(hashes).map(name).collect(),
            forms,
            abbreviations: all[..all.len() - abbreviations.len()].into(),
            pool: rest.to_vec(),
        })
    }

    /// Gives units and entries their new offsets.
    fn follow(mut self, places: &Places) -> Result<Self> {
        let malformed = || Fault::Malformed("an index of names is inconsistent");
        self.units.iter_mut().flatten().for_each(|(old, new)| *new = places.follow(*old));
        let old = self.pool.clone();
        for name in &mut self.names {
            let mut rest = reader(&old, name.entries.start)?;
            while let code @ 1.. = rest.read_uleb128()? {
                let (mut unit, mut entry, mut is_type) = (0, None, false);
                for attribute in self.forms.get(&code).ok_or_else(malformed)? {
                    let value = attribute.read(&mut rest, old.len(), Self::encoding(self.format))?;
                    match DwIdx(attribute.name.0) {
                        DW_IDX_compile_unit => unit = value.number as usize,
                        DW_IDX_type_unit => is_type = true,
                        DW_IDX_die_offset => entry = Some(value),
                        _ => {}
                    }
                }
                name.entries.end = old.len() - rest.len();
                let Some(entry) = entry.filter(|_| !is_type) else { continue };
                let unit = self.units[0].get(unit).and_then(|&(old, _)| places.input.unit_at(old));
                let unit = unit
                    .filter(|_| matches!(entry.form, DW_FORM_ref4 | DW_FORM_ref8))
                    .ok_or_else(malformed)?;
                entry.field().set(&mut self.pool, places.indexed_entry(unit, entry.number));
            }
        }
        Ok(self)
    }

    /// A name that gains entries gets a new list at the end of the pool. The old one stays, since other entries
    /// may name their parents there.
    fn with_new_entries(mut self, places: &Places, strings: &mut NewStrings) -> Self {
        let (mut added, mut codes) = (BTreeMap::<&[u8], (Option<u64>, Vec<u8>)>::new(), BTreeMap::new());
        let units = (0..)
            .zip(&self.units[0])
            .filter_map(|(number, &(old, _))| Some((number, places.input.unit_at(old)?)));
        for (number, unit) in units {
            for (named, offset) in places.named(unit) {
                let next = self.forms.keys().last().unwrap_or(&0).wrapping_add(1 + codes.len() as u64);
                let (_, entries) = added.entry(&named.name.bytes).or_insert((named.name.offset, Vec::new()));
                entries.push_unsigned(*codes.entry(named.tag.0).or_insert(next));
                entries.push_unsigned(number);
                entries.push_fixed(offset, 4);
            }
        }
        for (tag, code) in codes {
            let attributes =
                [DW_IDX_compile_unit.0, DW_FORM_udata.0, DW_IDX_die_offset.0, DW_FORM_ref4.0, 0, 0];
            self.abbreviations.push_unsigned(code);
            [tag]
                .into_iter()
                .chain(attributes)
                .for_each(|number| self.abbreviations.push_unsigned(number.into()));
        }

        let section = &places.input.sections.strings.bytes;
        let known = self.names.iter().enumerate().take_while(|_| !added.is_empty());
        let known: HashMap<_, _> =
            known.map(|(index, name)| (string_at(section, name.string), index)).collect();
        for (text, (string, entries)) in added {
            let index = known.get(&Some(text)).copied().unwrap_or_else(|| {
                let hash = gimli::case_folding_djb_hash(&String::from_utf8_lossy(text)).into();
                self.names.push(Name {
                    hash,
                    string: string.unwrap_or_else(|| strings.offset_of(text)),
                    entries: 0..0,
                });
                self.names.len() - 1
            });
            let (list, start) = (&mut self.names[index].entries, self.pool.len());
            self.pool.extend_from_within(list.clone());
            self.pool.extend(entries);
            *list = start..self.pool.len();
            self.pool.push(0);
        }
        self
    }

    fn to_bytes(&self) -> Vec<u8> {
        let (word, bucket) =
            (usize::from(self.format.word_size()), |name: &Name| name.hash.checked_rem(self.bucket_count));
        let mut names: Vec<&Name> = self.names.iter().collect();
        names.sort_by_key(|name| (bucket(name), name.hash));
        // Each has the number of its first name, counted from 1.
        let mut buckets = vec![0; self.bucket_count as usize];
        for (index, name) in names.iter().enumerate().rev() {
            bucket(name).inspect(|&bucket| buckets[bucket as usize] = index as u64 + 1);
        }

        let mut table = vec![0; self.format.initial_length_size().into()];
        table.push_fixed(5, 4);
        let [units, types] = self.units.each_ref().map(Vec::len);
        let (foreign, abbreviations) = (self.foreign_types.len() / 8, self.abbreviations.len() + 1);
        for count in
            [units, types, foreign, buckets.len(), names.len(), abbreviations, self.augmentation.len()]
        {
            table.push_fixed(count as u64, 4);
        }
        table.extend_from_slice(self.augmentation);
        self.units.iter().flatten().for_each(|&(_, new)| table.push_fixed(new, word));
        table.extend_from_slice(self.foreign_types);
        let hashes = names.iter().map(|name| name.hash).filter(|_| self.bucket_count > 0);
        buckets.into_iter().chain(hashes).for_each(|number| table.push_fixed(number, 4));
        names.iter().for_each(|name| table.push_fixed(name.string, word));
        names.iter().for_each(|name| table.push_fixed(name.entries.start as u64, word));
        table.extend(self.abbreviations.iter().chain(&[0]).chain(&self.pool));
        set_length(&mut table, self.format);
        table
    }
}
