//! Turns a file of counters into a profile.

use std::fs::File;
use std::num::NonZeroU32;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use foldhash::HashMap;
use memmap2::{Mmap, MmapOptions};
use rayon::prelude::*;

use super::{Account, Description, Header, Index, MAGIC, MOST_SLABS, RANK_SIZE, Record, VERSION, id_of};
use crate::base::sorted::Starts;
use crate::elf::integer;
use crate::profile::fault::fault;
use crate::profile::model::{Branch, FirstEntry, Function, Location, Profile, Shape, increase, total};
use crate::{Error, Result};

/// No part of a description unpacks to more.
const LARGEST_PART: u64 = 1 << 30;
const DAMAGED: &str = "the profile is truncated or damaged";

/// A file whose head has been checked.
pub(super) struct CountsFile<'p> {
    path: &'p Path,
    file: File,
    head: Mmap,
    header_size: usize,
    /// The hash of the code that was instrumented.
    pub code: u64,
    slabs: std::iter::StepBy<Range<u64>>,
    table_size: usize,
    ranks_size: usize,
}

/// Counts between offsets in the image. A target of 0 is outside it.
#[derive(Default)]
struct Counts {
    jumps: Vec<(u32, u32, u64)>,
    calls: Vec<(u32, u32, u64)>,
    arrivals: Vec<(u32, u64)>,
    ranks: Vec<(u32, u32)>,
    shapes: Vec<(u32, Shape)>,
}

pub fn read(path: &Path) -> Result<Profile> {
    CountsFile::open(path)?.profile()
}

/// Whether a program has created the file, but has not yet written its header or added a slab.
pub(super) fn is_unfinished(path: &Path) -> bool {
    let (mut header, Ok(file)) = ([0; Header::SIZE], File::open(path)) else { return false };
    file.read_at(&mut header, 0).is_ok() && {
        let end = integer(&header[Header::DESCRIPTION_END.into()..][..8], false);
        header[..Header::RANKS_SIZE.into()].iter().all(|&byte| byte == 0)
            || file.metadata().is_ok_and(|metadata| metadata.len() == end)
    }
}

fn unpack(packed: &[u8]) -> Option<Vec<u8>> {
    let size = zstd::zstd_safe::get_frame_content_size(packed).ok()?.filter(|&size| size <= LARGEST_PART)?;
    zstd::bulk::decompress(packed, size as usize).ok()
}

impl<'p> CountsFile<'p> {
    pub fn open(path: &'p Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        let len = file.metadata().map_err(Error::io(path))?.len();
        let mut header = [0; Header::SIZE];
        file.read_exact_at(&mut header, 0).map_err(|_| fault(path, DAMAGED))?;
        let word = |offset: u8| integer(&header[offset.into()..][..8], false);
        let (header_size, ranks_size) = match header
            .strip_prefix(MAGIC)
            .map(|rest| integer(&rest[..2], false))
        {
            None => return Err(fault(path, "not a file that an instrumented program wrote")),
            Some(1) => (Header::RANKS_SIZE.into(), 0),
            Some(version) if version != u64::from(VERSION) => {
                return Err(fault(
                    path,
                    format!("the profile has format version {version}; this hotlink reads 1 to {VERSION}"),
                ));
            }
            Some(_) => (Header::SIZE, word(Header::RANKS_SIZE)),
        };
        let end = Some(word(Header::DESCRIPTION_END)).filter(|end| (Header::SIZE as u64..=len).contains(end));
        let end = end.ok_or_else(|| fault(path, DAMAGED))?;
        // SAFETY: programs that are still running write only to the slabs, or write the same head again.
        let head = unsafe { MmapOptions::new().len(end as usize).map(&file) }.map_err(Error::io(path))?;
        let is_intact = id_of(&head[Header::DESCRIPTION_END.into()..]) == word(Header::ID);
        let description = postcard::from_bytes::<Description>(&head[header_size..]).ok();
        let description = description.filter(|_| is_intact).ok_or_else(|| fault(path, DAMAGED))?;

        let (first, slab_size, table_size) =
            (word(Header::FIRST_SLAB), word(Header::SLAB_SIZE), word(Header::TABLE_SIZE));
        let counters = total(description.chunks.iter().map(|chunk| chunk.0.into()));
        let space = len.saturating_sub(first);
        let holds_all = total([table_size, ranks_size, counters.saturating_mul(8)]) < slab_size;
        if !holds_all || !space.is_multiple_of(slab_size) || !(1..=MOST_SLABS).contains(&(space / slab_size))
        {
            return Err(fault(path, DAMAGED));
        }
        let slabs = (first..len).step_by(slab_size as usize);
        let (code, table_size, ranks_size) = (description.code, table_size as usize, ranks_size as usize);
        Ok(CountsFile { path, file, code, head, header_size, slabs, table_size, ranks_size })
    }

    fn description(&self) -> Option<Description<'_>> {
        postcard::from_bytes(&self.head[self.header_size..]).ok()
    }

    pub fn index(&self) -> Result<Index> {
        let bytes = self.description().and_then(|description| unpack(description.index));
        bytes.and_then(|bytes| postcard::from_bytes(&bytes).ok()).ok_or_else(|| fault(self.path, DAMAGED))
    }

    /// Passes on the words at an offset in each slab.
    fn read_slabs(&self, start: usize, count: usize, mut add: impl FnMut(&[[u8; 8]])) -> Result<()> {
        let mut words = vec![[0; 8]; count];
        for slab in self.slabs.clone() {
            self.file
                .read_exact_at(words.as_flattened_mut(), slab + start as u64)
                .map_err(Error::io(self.path))?;
            add(&words);
        }
        Ok(())
    }

    /// The indirect transfers.
    fn traced(&self, index: &Index) -> Result<Counts> {
        let mut pairs = HashMap::<u64, u64>::default();
        self.read_slabs(0, self.table_size / 8, |words| {
            for &[key, count] in words.as_chunks().0.iter().filter(|[key, _]| *key != [0; 8]) {
                increase(pairs.entry(u64::from_le_bytes(key)).or_default(), u64::from_le_bytes(count));
            }
        })?;
        let call = |(key, count): (u64, u64)| {
            let (site, target) = ((key >> 32) as u32, key as u32);
            let landing = index.landings.binary_search_by_key(&target, |landing| landing.0);
            (site, landing.map_or(target, |at| index.landings[at].1), count)
        };
        Ok(Counts { calls: pairs.into_iter().map(call).collect(), ..Counts::default() })
    }

    /// By number, the least that any process gave.
    fn ranks(&self) -> Result<Vec<Option<NonZeroU32>>> {
        let mut ranks = vec![None; self.ranks_size / RANK_SIZE as usize];
        self.read_slabs(self.table_size, self.ranks_size / 8, |words| {
            for (least, pair) in ranks.iter_mut().zip(words.as_chunks::<2>().0) {
                let given = pair.iter().filter_map(|word| NonZeroU32::new(u64::from_le_bytes(*word) as u32));
                *least = given.chain(*least).min();
            }
        })?;
        Ok(ranks)
    }

    /// `counters` are the numbers of those that the chunk describes.
    fn chunk(&self, counters: Range<usize>, packed: &[u8], ranks: &[Option<NonZeroU32>]) -> Result<Counts> {
        let mut sums = vec![0; counters.len()];
        self.read_slabs(self.table_size + self.ranks_size + 8 * counters.start, counters.len(), |words| {
            sums.iter_mut().zip(words).for_each(|(sum, word)| increase(sum, u64::from_le_bytes(*word)));
        })?;
        if sums.iter().all(|&count| count == 0) {
            return Ok(Counts::default());
        }
        Counts::of_chunk(&sums, packed, ranks).ok_or_else(|| fault(self.path, DAMAGED))
    }

    fn profile(&self) -> Result<Profile> {
        let description = self.description().ok_or_else(|| fault(self.path, DAMAGED))?;
        let (ranks, mut end) = (self.ranks()?, 0);
        let chunks: Vec<_> = (description.chunks.iter())
            .map(|&(count, packed)| {
                end += count as usize;
                (end - count as usize..end, packed)
            })
            .collect();
        let (index, parts) = rayon::join(
            || self.index(),
            || {
                chunks
                    .into_par_iter()
                    .map(|(counters, packed)| self.chunk(counters, packed, &ranks))
                    .collect::<Result<_>>()
            },
        );
        let (index, mut parts): (_, Vec<Counts>) = (index?, parts?);
        parts.push(self.traced(&index)?);
        Ok(assemble(index, parts))
    }
}

impl Counts {
    fn of_chunk(mut counters: &[u64], packed: &[u8], ranks: &[Option<NonZeroU32>]) -> Option<Counts> {
        let mut all = Counts::default();
        for (count, account) in postcard::from_bytes::<Vec<(u32, &[u8])>>(&unpack(packed)?).ok()? {
            let own = counters.split_off(..count as usize)?;
            if own.iter().any(|&count| count > 0) {
                all.add(postcard::from_bytes(account).ok()?, own.to_vec(), ranks)?;
            }
        }
        Some(all)
    }

    fn add(&mut self, account: Account, mut counts: Vec<u64>, ranks: &[Option<NonZeroU32>]) -> Option<()> {
        for terms in &account.sums {
            counts.push(
                terms
                    .iter()
                    .try_fold(0u64, |sum, &term| Some(sum.saturating_add(*counts.get(term as usize)?)))?,
            );
        }
        let absolute = |offset: i32| account.address.wrapping_add_signed(offset);
        for &(record, number) in &account.records {
            let value = match record {
                Record::FirstEntry => ranks.get(number as usize)?.map_or(0, |rank| rank.get().into()),
                _ => *counts.get(number as usize)?,
            };
            match (record, value) {
                (_, 0) => {}
                (Record::FirstEntry, rank) => self.ranks.push((account.address, rank as u32)),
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
    profile
        .branches
        .reserve(parts.iter().map(|part| part.jumps.len() + part.calls.len() + part.arrivals.len()).sum());
    let starts = Starts::new(index.routines.iter().map(|routine| routine.0.into()).collect());
    let mut numbers = vec![None; index.routines.len()];
    let mut locate = |profile: &mut Profile, address: u32| {
        let holds = |&at: &usize| address.wrapping_sub(index.routines[at].0) < index.routines[at].1;
        let Some(routine) = starts.last_up_to(address.into()).filter(holds) else {
            return Location::OUTSIDE;
        };
        let (start, _, name) = &index.routines[routine];
        let function = *numbers[routine].get_or_insert_with(|| {
            profile.functions.push(Function { name: name[..].into(), shape: None });
            profile.functions.len() as u32 - 1
        });
        Location { function, offset: address.wrapping_sub(*start) }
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
    for &(address, rank) in parts.iter().flat_map(|part| &part.ranks) {
        let Location { function, .. } = locate(&mut profile, address);
        profile.first_entries.push(FirstEntry { function, rank });
    }
    for (address, shape) in parts.into_iter().flat_map(|part| part.shapes) {
        let Location { function, .. } = locate(&mut profile, address);
        if let Some(function) = profile.functions.get_mut(function as usize) {
            function.shape = Some(shape);
        }
    }
    Profile::sum(vec![profile])
}
