//! Everything loaded that is not code must be as it was, apart from the words that hold addresses.

use std::ops::Range;

use foldhash::HashMap;
use object::read::elf::{RelrIterator, Sym};
use object::{LittleEndian as LE, elf};
use rayon::prelude::*;

use super::both::Both;
use super::claim::{Obligations, PointerPair};
use super::isa::{self, Stored};
use super::mismatch::Mismatch;
use super::read::{ElfFile, Relocation, Section, little_endian};
use super::rewrite::Rewrite;

pub const CHANGED: &str = "data has changed that is not a reference to moved code";

const ADDRESS_TAGS: [elf::DynamicTag; 12] = [
    elf::DT_INIT,
    elf::DT_FINI,
    elf::DT_SYMTAB,
    elf::DT_STRTAB,
    elf::DT_HASH,
    elf::DT_GNU_HASH,
    elf::DT_VERSYM,
    elf::DT_VERNEED,
    elf::DT_VERDEF,
    elf::DT_RELA,
    elf::DT_JMPREL,
    elf::DT_RELR,
];

/// What the data says about code.
pub struct DataUses {
    /// The pointers to code, by the address at which the running program finds them.
    pub words: Vec<CodeWord>,
    /// The relocations that are neither pointers nor in a jump table. What they store stays as it is.
    pub distances: Vec<Relocation>,
    /// The objects that have changed in another way, and so must be tables of distances between labels.
    pub changed_objects: Vec<Range<u64>>,
}

pub struct CodeWord {
    pub address: u64,
    pub size: u8,
    pub value: Both<u64>,
}

/// The bytes of the old image that may change.
#[derive(Default)]
struct MutableWords {
    /// The address and size of each word that holds an address.
    pointers: Vec<(u64, u8)>,
    /// By the address of a dynamic relocation's addend, the word that the loader makes of it.
    addends: HashMap<u64, u64>,
    /// Those that the loader finds its tables through.
    tables: Vec<u64>,
    /// What no behaviour depends on: symbols' sizes and section numbers.
    free: Vec<Range<u64>>,
    /// Words that the loader overwrites. Instrumentation fills one in when it hooks a constructor.
    overwritten: Vec<Range<u64>>,
}

/// `explained` holds the jump tables that are checked elsewhere.
pub fn check(
    rewrite: &Rewrite,
    mut explained: Vec<Range<u64>>,
    found: &mut Obligations,
) -> Result<DataUses, Mismatch> {
    let Both { old, new } = rewrite.images;
    let data = old.sections.iter().filter(|section| !section.is_code && !section.is_written_anew());
    let ranges: Vec<_> =
        data.map(|section| section.range.clone()).chain(rewrite.tiles.islands.iter().cloned()).collect();
    let mut fields = MutableWords::default();
    ranges.iter().for_each(|range| fields.add_relocated(old, range.clone()));
    old.sections.iter().for_each(|section| fields.add_loader_table(old, section));
    fields.pointers.par_sort_unstable();
    fields.pointers.dedup();

    let mut words = Vec::new();
    for &(address, size) in &fields.pointers {
        let site = rewrite.follow(address);
        let (Some(before), Some(after)) = (old.unsigned(site.old, size), new.unsigned(site.new, size)) else {
            continue;
        };
        let value = Both { old: before, new: after };
        if fields.tables.contains(&address) && !old.is_code(before) && value != rewrite.follow(before) {
            return Err(Mismatch::at(site, "the loader is not pointed at its table"));
        }
        rewrite.check_pointer(PointerPair { value, site }, found)?;
        let address = fields.addends.get(&address).copied().unwrap_or(address);
        words.extend(old.is_code(before).then_some(CodeWord { address, size, value }));
    }
    if rewrite.keeps_old_code && !old.is_position_independent() {
        words.extend(unrelocated_words(old));
    }
    words.par_sort_unstable_by_key(|word| word.address);
    words.dedup_by_key(|word| word.address);
    let entry = rewrite.images.map(ElfFile::entry_point);
    if entry.old != 0 || entry.differ() {
        rewrite.check_pointer(PointerPair { value: entry, site: entry }, found)?;
    }

    explained
        .extend(fields.pointers.iter().map(|&(address, size)| address..address.saturating_add(size.into())));
    explained.extend(fields.free);
    explained.extend(fields.overwritten.into_iter().filter(|_| rewrite.runtime_data.is_some()));
    explained.par_sort_unstable_by_key(|range| range.start);
    let objects = ranges.par_iter().map(|range| changed_objects(rewrite, range.clone(), &explained));
    let changed_objects = Mismatch::first(objects.collect())?.concat();

    let is_distance = |relocation: &&Relocation| {
        let field = explained[..explained.partition_point(|field| field.start <= relocation.site)].last();
        !matches!(isa::stored_by(old.machine(), relocation.kind), Stored::Pointer(_))
            && field.is_none_or(|field| !field.contains(&relocation.site))
    };
    // An old exception table serves only the old FDE, and goes out of use with it.
    let handlers = old.section_named(b".gcc_except_table").map(|section| &section.range);
    let distances = ranges
        .into_iter()
        .filter(|range| Some(range) != handlers)
        .flat_map(|range| old.relocations_in(range))
        .filter(is_distance)
        .copied();
    Ok(DataUses { words, distances: distances.collect(), changed_objects })
}

/// With no relocations and no load address to add, any aligned word may be a pointer.
fn unrelocated_words<'i>(image: &'i ElfFile) -> impl Iterator<Item = CodeWord> + 'i {
    let sections = image.sections.iter().filter(|section| section.is_program_data());
    let addresses =
        sections.flat_map(|section| (section.range.start.next_multiple_of(8)..section.range.end).step_by(8));
    addresses.filter_map(|address| {
        let value = image.unsigned(address, 8).filter(|&value| image.is_code(value))?;
        Some(CodeWord { address, size: 8, value: Both::same(value) })
    })
}

fn changed_objects(
    rewrite: &Rewrite,
    range: Range<u64>,
    explained: &[Range<u64>],
) -> Result<Vec<Range<u64>>, Mismatch> {
    let start = rewrite.follow(range.start);
    let (old, new) =
        (rewrite.images.old.bytes(&range).unwrap_or_default(), rewrite.images.new.memory(start.new));
    let mut explained = &explained[explained.partition_point(|field| field.end <= range.start)..];
    let mut objects: Vec<Range<u64>> = Vec::new();
    if new.starts_with(old) {
        return Ok(objects);
    }
    let changed = (range.start..).zip(old.iter().zip(new)).filter(|(_, (old, new))| old != new);
    for (address, _) in changed {
        explained = &explained[explained.iter().take_while(|field| field.end <= address).count()..];
        if explained.first().into_iter().chain(objects.last()).any(|field| field.contains(&address)) {
            continue;
        }
        let known = &rewrite.tiles.objects;
        let earlier = known[..known.partition_point(|object| object.start <= address)].iter().rev();
        let object = earlier.take(8).find(|object| object.contains(&address));
        objects.push(object.ok_or(Mismatch::at(rewrite.follow(address), CHANGED))?.clone());
    }
    Ok(objects)
}

impl MutableWords {
    fn add_relocated(&mut self, image: &ElfFile, range: Range<u64>) {
        for relocation in image.relocations_in(range).iter().filter(|relocation| relocation.names_code) {
            if let Stored::Pointer(size) = isa::stored_by(image.machine(), relocation.kind)
                && image.unsigned(relocation.site, size) == Some(relocation.target)
            {
                self.pointers.push((relocation.site, size));
            }
        }
    }

    fn add_loader_table(&mut self, image: &ElfFile, section: &Section) {
        let records =
            |size: usize| (section.range.start..).step_by(size).zip(section.bytes.chunks_exact(size));
        match section.kind {
            elf::SHT_RELA => {
                for (address, record) in records(24) {
                    let (site, addend) = (little_endian(&record[..8]), little_endian(&record[16..]));
                    let kind = elf::RelocationType(little_endian(&record[8..12]) as u32);
                    if isa::stored_by(image.machine(), kind) == Stored::Addend {
                        self.pointers.push((address + 16, 8));
                        self.addends.insert(address + 16, site);
                        match image.unsigned(site, 8) == Some(addend) {
                            true => self.pointers.push((site, 8)),
                            false => self.overwritten.push(site..site.saturating_add(8)),
                        }
                    }
                }
            }
            elf::SHT_RELR | elf::SHT_ANDROID_RELR => {
                let words = object::pod::slice_from_all_bytes(section.bytes).unwrap_or_default();
                self.pointers
                    .extend(RelrIterator::<elf::FileHeader64<LE>>::new(LE, words).map(|site| (site, 8)));
            }
            elf::SHT_DYNSYM => {
                let symbols: &[elf::Sym64<LE>] =
                    object::pod::slice_from_all_bytes(section.bytes).unwrap_or_default();
                let is_defined =
                    |symbol: &elf::Sym64<LE>| (1..elf::SHN_LORESERVE).contains(&symbol.st_shndx(LE).0);
                for ((address, _), symbol) in
                    records(24).zip(symbols).filter(|(_, symbol)| is_defined(symbol))
                {
                    self.free.push(address + 6..address + 8);
                    self.free.extend(
                        Some(address + 16..address + 24).filter(|_| image.is_code(symbol.st_value(LE))),
                    );
                    // The end of the code, which `etext` names, comes down with the unused part of the room.
                    let ends_room = image.room.as_ref().is_some_and(|room| room.end == symbol.st_value(LE));
                    if ends_room && symbol.st_size(LE) == 0 {
                        self.free.push(address + 8..address + 16);
                        continue;
                    }
                    self.pointers.extend(Some((address + 8, 8)).filter(|_| symbol.st_type() != elf::STT_TLS));
                }
            }
            elf::SHT_DYNAMIC => {
                for (address, record) in records(16) {
                    if ADDRESS_TAGS.contains(&elf::DynamicTag(little_endian(&record[..8]) as i64)) {
                        self.pointers.push((address + 8, 8));
                        self.tables.push(address + 8);
                    }
                }
            }
            // Without a load address to add, these slots need no relocation.
            _ if section.name.starts_with(b".got") && !image.is_position_independent() => {
                self.pointers.extend(records(8).map(|(address, _)| (address, 8)));
            }
            _ => {}
        }
    }
}

impl DataUses {
    pub fn words_in(&self, range: Range<u64>) -> &[CodeWord] {
        let position = |address| self.words.partition_point(|word| word.address < address);
        &self.words[position(range.start)..position(range.end)]
    }
}
