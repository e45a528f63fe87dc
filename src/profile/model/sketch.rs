//! A function's blocks and their hashes, from its bytes alone.
//!
//! A profile is often taken on a binary that has no relocations, so this cannot use the lifter. It also has to
//! cut blocks where BOLT does, or neither tool would recognise the other's hashes: a call does not end a
//! block, a conditional branch and the jump after it are one, and padding after a jump is a block by itself.

use std::ops::Range;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::{BlockShape, Shape};
use crate::arch::{Arch, Fingerprint, Flow, Insn};
use crate::ir::Graph;
use crate::program::Program;

pub struct Sketch {
    pub address: u64,
    pub insns: Vec<Insn>,
    /// In the order of [`Shape::blocks`].
    pub blocks: Vec<Block>,
    pub shape: Shape,
}

pub struct Block {
    /// Indices into [`Sketch::insns`].
    pub insns: Range<usize>,
    /// Where its direct jumps lead within the function.
    pub taken: SmallVec<[usize; 2]>,
    pub falls_through: bool,
}

impl Sketch {
    /// `hidden_starts` are addresses that no direct branch reveals, such as switch cases and landing pads.
    pub fn new(
        arch: &dyn Arch,
        code: &[u8],
        address: u64,
        hidden_starts: impl IntoIterator<Item = u64>,
    ) -> Sketch {
        let (insns, prints) = arch.fingerprints(code, address);
        let shape = Shape { size: code.len() as u32, ..Shape::default() };
        let mut sketch = Sketch { address, insns, blocks: Vec::new(), shape };
        sketch.cut_blocks(hidden_starts);
        sketch.hash_blocks(&prints);
        sketch.shape.hash = sketch.function_hash(&prints);
        sketch
    }

    /// Of the code under one of a lifted function's symbols.
    pub fn of_graph(program: &Program, graph: &Graph, extent: Range<u64>) -> Sketch {
        let landings = graph.landings().map(|id| graph[id].range.start);
        Sketch::new(program.arch, program.image.bytes_in(extent.clone()), extent.start, landings)
    }

    pub fn offset_of(&self, address: u64) -> u32 {
        address.wrapping_sub(self.address) as u32
    }

    /// The index of the instruction that holds `address`.
    pub fn insn_at(&self, address: u64) -> Option<usize> {
        let index = self.insns.partition_point(|insn| insn.address <= address).checked_sub(1)?;
        (address < self.insns[index].end()).then_some(index)
    }

    pub fn insns_of(&self, block: usize) -> &[Insn] {
        &self.insns[self.blocks[block].insns.clone()]
    }

    /// The instruction that BOLT names as the source of a block's fall-through.
    pub fn last_insn(&self, block: usize) -> &Insn {
        let insns = self.insns_of(block);
        insns.iter().rfind(|insn| insn.flow != Flow::Nop).unwrap_or(&insns[0])
    }

    /// Whether it is a direct jump or branch within the function.
    pub fn is_local_jump(&self, insn: &Insn) -> bool {
        matches!(insn.flow, Flow::Jump | Flow::Branch)
            && insn.target.wrapping_sub(self.address) < self.shape.size.into()
    }

    fn cut_blocks(&mut self, hidden_starts: impl IntoIterator<Item = u64>) {
        let mut starts = vec![false; self.insns.len()];
        let targets = self.insns.iter().filter(|insn| self.is_local_jump(insn)).map(|insn| insn.target);
        for index in
            targets.chain(hidden_starts).chain([self.address]).filter_map(|address| self.insn_at(address))
        {
            starts[index] = true;
        }
        let code_end = self.insns.iter().rposition(|insn| insn.flow != Flow::Nop).map_or(0, |last| last + 1);
        for (index, pair) in (1..code_end).zip(self.insns.windows(2)) {
            starts[index] |= match pair[0].flow {
                Flow::Branch => !(pair[1].flow == Flow::Jump && self.is_local_jump(&pair[1])),
                _ => ends_flow(&pair[0]),
            };
        }

        let starts: Vec<usize> = (0..starts.len()).filter(|&index| starts[index]).collect();
        let block_of = |address| starts.partition_point(|&start| self.insns[start].address <= address) - 1;
        let ends = starts.iter().skip(1).copied().chain([self.insns.len()]);
        let block = |(&start, end): (&usize, usize)| {
            let insns = &self.insns[start..end];
            let jumps = insns.iter().filter(|insn| self.is_local_jump(insn));
            let falls_through = end < self.insns.len() && !ends_flow(&insns[insns.len() - 1]);
            Block {
                insns: start..end,
                taken: jumps.map(|jump| block_of(jump.target)).collect(),
                falls_through,
            }
        };
        self.blocks = starts.iter().zip(ends).map(block).collect();
    }

    fn hash_blocks(&mut self, prints: &[Fingerprint]) {
        let (mut names, mut buffer) = (Vec::new(), Vec::new());
        self.shape.blocks.reserve(self.blocks.len());
        let mut loose_hashes = Vec::with_capacity(self.blocks.len());
        for (index, block) in (0..).zip(&self.blocks) {
            // What a compiler adds or drops when it lays blocks out does not count.
            let is_layout =
                |insn: &Insn| insn.flow == Flow::Nop || insn.flow == Flow::Jump && self.is_local_jump(insn);
            let counted = block.insns.clone().filter(|&insn| !is_layout(&self.insns[insn]));
            names.clear();
            buffer.clear();
            for insn in counted {
                let Fingerprint { mnemonic, bits } = prints[insn];
                let is_branch = self.insns[insn].flow == Flow::Branch;
                names.push(if is_branch { "JMP" } else { mnemonic });
                buffer.extend(if is_branch { 0 } else { bits }.to_le_bytes());
            }
            let strict = xxh3_64(&buffer) as u16;
            // Most differ in their first letter, which saves a call to `memcmp`.
            names.sort_unstable_by_key(|name: &&str| (name.bytes().next(), *name));
            names.dedup();
            buffer.clear();
            names.iter().for_each(|name| buffer.extend(name.as_bytes()));
            let loose = xxh3_64(&buffer);
            loose_hashes.push(loose);
            let (offset, instructions) =
                (self.offset_of(self.insns[block.insns.start].address), block.insns.len() as u32);
            let shape = BlockShape {
                index,
                offset,
                instructions,
                loose: loose as u16,
                strict,
                ..BlockShape::default()
            };
            self.shape.blocks.push(shape);
        }
        self.shape.block_count = self.blocks.len() as u32;

        let numbered = || self.blocks.iter().enumerate();
        let taken = numbered().flat_map(|(from, block)| block.taken.iter().map(move |&to| (from, to)));
        let fall_throughs =
            numbered().filter(|(_, block)| block.falls_through).map(|(from, _)| (from, from + 1));
        let mut neighbours = vec![(0, 0); self.blocks.len()];
        for (from, to) in taken.chain(fall_throughs) {
            neighbours[to].0 = combine(neighbours[to].0, loose_hashes[from]);
            neighbours[from].1 = combine(neighbours[from].1, loose_hashes[to]);
        }
        for (block, (predecessors, successors)) in self.shape.blocks.iter_mut().zip(neighbours) {
            (block.predecessors, block.successors) = (predecessors as u8, successors as u8);
        }
    }

    /// Equal hashes mean that every offset still names the same instruction, wherever the blocks were cut.
    fn function_hash(&self, prints: &[Fingerprint]) -> u64 {
        let words = self.insns.iter().zip(prints).map(|(insn, print)| {
            let target = if self.is_local_jump(insn) { self.offset_of(insn.target) } else { 0 };
            [print.bits, u64::from(target) << 8 | u64::from(insn.len)].map(u64::to_le_bytes)
        });
        xxh3_64(words.collect::<Vec<_>>().as_flattened().as_flattened())
    }
}

fn ends_flow(insn: &Insn) -> bool {
    !insn.continues() || insn.flow == Flow::Trap
}

/// CityHash's mix of two words, with which BOLT folds the hashes of a block's neighbours.
fn combine(hash: u64, next: u64) -> u64 {
    let mix = |value: u64| {
        let product = value.wrapping_mul(MULTIPLIER);
        product ^ product >> 47
    };
    const MULTIPLIER: u64 = 0x9ddf_ea08_eb38_2d69;
    mix(next ^ mix(hash ^ next)).wrapping_mul(MULTIPLIER)
}
