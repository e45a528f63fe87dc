//! The file that an instrumented program counts into. `docs/instrumentation.md` spells the format out.
//!
//! The program carries the file's head, a header and a description of its counters, and writes it on its first
//! run. Slabs follow, one for each process that ran at the same time as others: a hash table of indirect
//! transfers, the ranks in which functions were first entered, then the counters. The profile is their sum.

mod folder;
mod read;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};
use xxhash_rust::xxh3::xxh3_64;

pub use folder::{files_for, files_within, holds_one_program};
pub(super) use read::read;

use super::model::Shape;
use super::names::Names;
use crate::elf::Image;

pub const MAGIC: &[u8; 6] = b"HLCNTS";
const VERSION: u16 = 2;
pub const EXTENSION: &str = "hlcounts";
/// A power of two. More processes than this at one time share slabs.
pub const MOST_SLABS: u64 = 64;
/// A slot of the hash table: the site's offset in the upper half of a word and the target's in the lower,
/// then the count.
pub const SLOT_SIZE: u64 = 16;
pub const TRACE_PROBES: u64 = 64;
/// A function's rank in the slab's latest process, then its least in all before. 0 stands for none.
pub const RANK_SIZE: u32 = 16;

/// The offsets of the header's words.
pub struct Header;

impl Header {
    /// A hash of the rest of the head. It is never 0.
    pub const ID: u8 = 8;
    pub const DESCRIPTION_END: u8 = 16;
    pub const FIRST_SLAB: u8 = 24;
    pub const SLAB_SIZE: u8 = 32;
    pub const TABLE_SIZE: u8 = 40;
    /// Version 1 has no ranks, and its header ends here.
    pub const RANKS_SIZE: u8 = 48;
    pub const SIZE: usize = 56;
}

pub struct Geometry {
    pub table_size: u64,
    pub ranks_size: u64,
    pub slab_size: u64,
    pub page_size: u64,
}

/// Addresses here and below are offsets from the image's lowest one.
#[derive(Serialize, Deserialize)]
struct Description<'a> {
    /// The [`Image::code_identity`] of the program before it was instrumented.
    code: u64,
    /// A compressed [`Index`].
    #[serde(borrow)]
    index: &'a Bytes,
    /// How many counters a run of functions has, and those functions' compressed entries.
    #[serde(borrow)]
    chunks: Vec<(u32, &'a Bytes)>,
}

#[derive(Serialize, Deserialize)]
struct Index {
    /// The start, size and name of each function, by address.
    routines: Vec<(u32, u32, ByteBuf)>,
    /// Where an indirect transfer can land in the instrumented code, and the address that this stands for.
    landings: Vec<(u32, u32)>,
}

/// What one function's counters mean. Its other addresses are relative to `address`.
#[derive(Serialize, Deserialize)]
pub struct Account<Terms = Vec<u32>> {
    pub address: u32,
    pub shapes: Vec<(i32, Shape)>,
    /// Counts are numbered: the counters, then these sums of earlier counts.
    pub sums: Vec<Terms>,
    pub records: Vec<(Record, u32)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Record {
    Jump {
        from: i32,
        to: i32,
    },
    /// Tail calls too.
    Call {
        from: i32,
        to: i32,
    },
    /// Every call to an entry, and every exception that lands on a pad.
    Arrival {
        at: i32,
    },
    /// Its number is that of a rank, not of a count.
    FirstEntry,
}

/// An encoded [`Account`], with what the link still needs to know.
pub struct Ledger {
    pub counters: u32,
    account: Box<[u8]>,
    /// Input addresses that traced jumps lead to, each with the number of its block.
    pub traced_landings: Vec<(u64, u32)>,
}

/// A reader unpacks only the chunks in which something ran.
const FUNCTIONS_PER_CHUNK: usize = 256;

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

fn compress(value: &impl Serialize) -> Vec<u8> {
    zstd::bulk::compress(&encode(value), 1).expect("compressing in memory does not fail")
}

impl Geometry {
    pub fn new(table_bits: u8, ranks: u32, counters: u64, page_size: u64) -> Geometry {
        // No kernel has larger base pages.
        let page_size = page_size.min(1 << 16);
        let table_size = ((1 << table_bits) + TRACE_PROBES) * SLOT_SIZE;
        let ranks_size = u64::from(ranks * RANK_SIZE);
        Geometry {
            table_size,
            ranks_size,
            slab_size: (table_size + ranks_size + 8 * counters + 1).next_multiple_of(page_size),
            page_size,
        }
    }
}

impl Ledger {
    pub fn new(account: &Account<&[u32]>, counters: u32, traced_landings: Vec<(u64, u32)>) -> Ledger {
        Ledger { counters, account: encode(account).into(), traced_landings }
    }
}

/// The ID and the head of a program's file. `landings` pairs output addresses with input addresses.
pub fn head(
    image: &Image,
    names: &Names,
    landings: Vec<(u64, u64)>,
    ledgers: Vec<Ledger>,
    geometry: &Geometry,
) -> (u64, Vec<u8>) {
    let start = image.lowest_address();
    let offset = |address: u64| (address - start) as u32;
    let index = || {
        let routines = names.routines.iter().map(|routine| {
            (
                offset(routine.range.start),
                (routine.range.end - routine.range.start) as u32,
                names.spell(routine).into_vec().into(),
            )
        });
        let mut landings: Vec<_> =
            landings.into_iter().map(|(new, old)| (offset(new), offset(old))).collect();
        landings.sort_unstable();
        compress(&Index { routines: routines.collect(), landings })
    };
    let chunk = |ledgers: &[Ledger]| {
        let entries: Vec<(u32, &Bytes)> =
            ledgers.iter().map(|ledger| (ledger.counters, Bytes::new(&ledger.account))).collect();
        (entries.iter().map(|entry| entry.0).sum(), compress(&entries))
    };
    let (index, chunks): (_, Vec<(u32, Vec<u8>)>) =
        rayon::join(index, || ledgers.par_chunks(FUNCTIONS_PER_CHUNK).map(chunk).collect());
    drop(ledgers);
    // A list that grew to this size would take twice the memory on the way.
    let mut head =
        Vec::with_capacity(chunks.iter().map(|chunk| chunk.1.len() + 16).sum::<usize>() + index.len() + 256);
    head.resize(Header::SIZE, 0);
    let chunks = chunks.iter().map(|(counters, packed)| (*counters, Bytes::new(packed))).collect();
    let description = Description { code: image.code_identity(), index: Bytes::new(&index), chunks };
    seal(postcard::to_extend(&description, head).expect("plain data always encodes"), geometry)
}

/// Fills in the header.
fn seal(mut head: Vec<u8>, geometry: &Geometry) -> (u64, Vec<u8>) {
    let end = head.len() as u64;
    let &Geometry { table_size, ranks_size, slab_size, page_size } = geometry;
    let words = [end, end.next_multiple_of(page_size), slab_size, table_size, ranks_size];
    let (start, rest) = head.split_at_mut(Header::DESCRIPTION_END.into());
    rest[..8 * words.len()].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    let id = id_of(rest);
    start.copy_from_slice(&[MAGIC, &VERSION.to_le_bytes()[..], &id.to_le_bytes()].concat());
    (id, head)
}

fn id_of(rest_of_head: &[u8]) -> u64 {
    xxh3_64(rest_of_head) | 1
}
