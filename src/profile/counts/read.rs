//! Turns a file of counters into a profile.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use foldhash::HashMap;
use memmap2::{Mmap, MmapOptions};
use rayon::prelude::*;

use super::{Account, Description, Header, Index, MAGIC, MOST_SLABS, Record, SLOT_SIZE, VERSION, id_of};
use crate::elf::integer;
use crate::profile::binary::fault;
use crate::profile::model::{Branch, Function, Location, Profile, Shape, total};
use crate::{Error, Result};

/// No part of a description unpacks to more.
const LARGEST_PART: u64 = 1 << 30;
const COUNTERS_PER_READ: usize = 1 << 14;
const DAMAGED: &str = "the profile is truncated or damaged";

/// A file whose head has been checked.
pub(super) struct CountsFile<'p> {
    path: &'p Path,
    file: File,
    head: Mmap,
    /// The hash of the code that was instrumented.
    pub code: u64,
    slabs: std::iter::StepBy<std::ops::Range<u64>>,
    table_size: usize,
    counters: usize,
}

/// Counts between offsets in the image. A target of 0 is outside it.
#[derive(Default)]
struct Counts {
    jumps: Vec<(u32, u32, u64)>,
    calls: Vec<(u32, u32, u64)>,
    arrivals: Vec<(u32, u64)>,
    shapes: Vec<(u32, Shape)>,
}

pub fn read(path: &Path) -> Result<Profile> {
    CountsFile::open(path)?.profile()
}

fn description_in(head: &[u8]) -> Option<Description<'_>> {
    postcard::from_bytes(&head[Header::SIZE..]).ok()
}

fn unpack(packed: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    zstd::Decoder::with_buffer(packed).ok()?.take(LARGEST_PART).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

impl<'p> CountsFile<'p> {
    pub fn open(path: &'p Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        let len = file.metadata().map_err(Error::io(path))?.len();
        let mut header = [0; Header::SIZE];
        file.read_exact_at(&mut header, 0).map_err(|_| fault(path, DAMAGED))?;
        let word = |offset: u8| integer(&header[offset.into()..][..8], false);
        match header.strip_prefix(MAGIC).map(|rest| integer(&rest[..2], false)) {
            None => return Err(fault(path, "not a file that an instrumented program wrote")),
            Some(version) if version != u64::from(VERSION) => {
                return Err(fault(
                    path,
                    format!("the profile has format version {version}; this hotlink reads {VERSION}"),
                ));
            }
            Some(_) => {}
        }
        let end = Some(word(Header::DESCRIPTION_END)).filter(|end| (Header::SIZE as u64..=len).contains(end));
        let end = end.ok_or_else(|| fault(path, DAMAGED))?;
        // SAFETY: programs that are still running write only to the slabs, or write the same head again.
        let head = unsafe { MmapOptions::new().len(end as usize).map(&file) }.map_err(Error::io(path))?;
        let is_intact = id_of(&head[Header::DESCRIPTION_END.into()..]) == word(Header::ID);
        let description = description_in(&head).filter(|_| is_intact).ok_or_else(|| fault(path, DAMAGED))?;

        let (first, slab_size, table_size) =
            (word(Header::FIRST_SLAB), word(Header::SLAB_SIZE), word(Header::TABLE_SIZE));
        let counters = total(description.chunks.iter().map(|chunk| chunk.0.into()));
        let space = len.saturating_sub(first);
        let holds_all = counters.saturating_mul(8).saturating_add(table_size) < slab_size;
        if !holds_all || !space.is_multiple_of(slab_size) || !(1..=MOST_SLABS).contains(&(space / slab_size))
        {
            return Err(fault(path, DAMAGED));
        }
        let slabs = (first..len).step_by(slab_size as usize);
        Ok(CountsFile {
            path,
            file,
            code: description.code,
            head,
            slabs,
            table_size: table_size as usize,
            counters: counters as usize,
        })
    }

    pub fn index(&self) -> Result<Index> {
        let bytes = description_in(&self.head).and_then(|description| unpack(description.index));
        bytes.and_then(|bytes| postcard::from_bytes(&bytes).ok()).ok_or_else(|| fault(self.path, DAMAGED))
    }

    /// The sums over all slabs: of the counters, and of the traced pairs by key.
    fn sum_slabs(&self) -> Result<(Vec<u64>, HashMap<u64, u64>)> {
        let (mut counters, mut pairs) = (vec![0u64; self.counters], HashMap::<u64, u64>::default());
        let (mut table, mut words) = (vec![0; self.table_size], vec![[0; 8]; COUNTERS_PER_READ]);
        for offset in self.slabs.clone() {
            self.file.read_exact_at(&mut table, offset).map_err(Error::io(self.path))?;
            for slot in table.chunks_exact(SLOT_SIZE as usize).filter(|slot| slot[..8] != [0; 8]) {
                let count = pairs.entry(integer(&slot[..8], false)).or_default();
                *count = count.saturating_add(integer(&slot[8..], false));
            }
            let offsets = (offset + self.table_size as u64..).step_by(8 * COUNTERS_PER_READ);
            for (sums, offset) in counters.chunks_mut(COUNTERS_PER_READ).zip(offsets) {
                let words = &mut words[..sums.len()];
                self.file.read_exact_at(words.as_flattened_mut(), offset).map_err(Error::io(self.path))?;
                for (sum, word) in sums.iter_mut().zip(words) {
                    *sum = sum.saturating_add(u64::from_le_bytes(*word));
                }
            }
        }
        Ok((counters, pairs))
    }

    fn profile(&self) -> Result<Profile> {
        let (index, sums) = rayon::join(|| self.index(), || self.sum_slabs());
        let (index, (counters, pairs)) = (index?, sums?);
        let mut rest = &counters[..];
        let description = description_in(&self.head).ok_or_else(|| fault(self.path, DAMAGED))?;
        let chunks = description
            .chunks
            .iter()
            .filter_map(|(count, packed)| Some((rest.split_off(..*count as usize)?, packed)));
        let busy: Vec<_> = chunks.filter(|(counters, _)| counters.iter().any(|&count| count > 0)).collect();
        let parts: Option<Vec<Counts>> =
            busy.into_par_iter().map(|(counters, packed)| Counts::of_chunk(counters, packed)).collect();
        let mut parts = parts.ok_or_else(|| fault(self.path, DAMAGED))?;

        let mut traced = Counts::default();
        for (key, count) in pairs {
            let (site, target) = ((key >> 32) as u32, key as u32);
            let landing = index
                .landings
                .binary_search_by_key(&target, |landing| landing.0)
                .map_or(target, |at| index.landings[at].1);
            traced.calls.push((site, landing, count));
        }
        parts.push(traced);
        Ok(assemble(index, parts))
    }
}

impl Counts {
    fn of_chunk(mut counters: &[u64], packed: &[u8]) -> Option<Counts> {
        let mut all = Counts::default();
        for (count, account) in postcard::from_bytes::<Vec<(u32, &[u8])>>(&unpack(packed)?).ok()? {
            let own = counters.split_off(..count as usize)?;
            if own.iter().any(|&count| count > 0) {
                all.add(postcard::from_bytes(account).ok()?, own.to_vec())?;
            }
        }
        Some(all)
    }

    fn add(&mut self, account: Account, mut counts: Vec<u64>) -> Option<()> {
        for terms in &account.sums {
            counts.push(
                terms
                    .iter()
                    .try_fold(0u64, |sum, &term| Some(sum.saturating_add(*counts.get(term as usize)?)))?,
            );
        }
        let absolute = |offset: i32| account.address.wrapping_add_signed(offset);
        for &(record, count) in &account.records {
            match (record, *counts.get(count as usize)?) {
                (_, 0) => {}
                (Record::Jump { from, to }, count) => self.jumps.push((absolute(from), absolute(to), count)),
                (Record::Call { from, to }, count) => self.calls.push((absolute(from), absolute(to), count)),
                (Record::Arrival { at }, count) => self.arrivals.push((absolute(at), count)),
            }
        }
        self.shapes.extend(account.shapes.into_iter().map(|(offset, shape)| (absolute(offset), shape)));
        Some(())
    }
}

fn assemble(index: Index, parts: Vec<Counts>) -> Profile {
    let mut profile = Profile::default();
    let mut numbers = HashMap::<usize, u32>::default();
    let mut locate = |profile: &mut Profile, address: u32| {
        let routine = index.routines.partition_point(|routine| routine.0 <= address).checked_sub(1);
        let Some(routine) = routine.filter(|&at| address - index.routines[at].0 < index.routines[at].1)
        else {
            return Location::OUTSIDE;
        };
        let (start, _, name) = &index.routines[routine];
        let function = *numbers.entry(routine).or_insert_with(|| {
            profile.functions.push(Function { name: name.clone(), shape: None });
            profile.functions.len() as u32 - 1
        });
        Location { function, offset: address - start }
    };

    // What the known calls do not explain came from other files.
    let mut unexplained: HashMap<u32, u64> = parts.iter().flat_map(|part| &part.arrivals).copied().collect();
    for (_, to, count) in parts.iter().flat_map(|part| &part.calls) {
        unexplained.entry(*to).and_modify(|rest| *rest = rest.saturating_sub(*count));
    }
    let from_outside = unexplained.into_iter().map(|(to, count)| (0, to, count));
    for (from, to, count) in
        parts.iter().flat_map(|part| part.jumps.iter().chain(&part.calls)).copied().chain(from_outside)
    {
        let (from, to) = (locate(&mut profile, from), locate(&mut profile, to));
        profile.branches.extend((from != Location::OUTSIDE || to != Location::OUTSIDE).then_some(Branch {
            from,
            to,
            count,
            mispredicted: 0,
        }));
    }
    for (address, shape) in parts.into_iter().flat_map(|part| part.shapes) {
        let Location { function, .. } = locate(&mut profile, address);
        profile
            .functions
            .get_mut(function as usize)
            .into_iter()
            .for_each(|function| function.shape = Some(shape.clone()));
    }
    Profile::sum(vec![profile])
}
