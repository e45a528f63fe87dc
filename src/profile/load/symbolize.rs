//! Puts names to a trace, with the binary that it came from.
//!
//! Hardware records only taken branches. The fall-throughs that a profile needs are the block boundaries that
//! the straight runs between them cross.

use foldhash::HashMap;
use rayon::prelude::*;

use super::bat::PartMap;
use super::binary::Binary;
use crate::arch::{Flow, Insn};
use crate::profile::model::sketch::Sketch;
use crate::profile::model::trace::{Taken, Trace};
use crate::profile::model::{Branch, Function, Location, Profile, Sample};

pub fn symbolize(trace: &Trace, binary: &Binary) -> Profile {
    let symbolizer = Symbolizer::new(trace, binary);
    let mut profile = Profile {
        functions: symbolizer.pieces.par_iter().map(|piece| piece.function(binary)).collect(),
        events: trace.events.clone(),
        coarse_sources: !binary.translation.is_empty(),
        ..Profile::default()
    };
    for (&address, &count) in &trace.samples {
        profile
            .samples
            .extend(symbolizer.locate(address, PartMap::input_offset).map(|at| Sample { at, count }));
    }
    for (&(from, to), &taken) in &trace.branches {
        symbolizer.add_branch(&mut profile.branches, from, to, taken);
    }
    for (&(first, last), &count) in &trace.runs {
        symbolizer.add_run(&mut profile.branches, first, last, count);
    }
    Profile::sum(vec![profile])
}

/// Whether most sampled addresses start an instruction, as they do only in the binary that ran.
pub fn fits(trace: &Trace, binary: &Binary) -> bool {
    let symbolizer = Symbolizer::new(trace, binary);
    let starts = trace.samples.keys().filter_map(|&at| Some(symbolizer.insn_at(at)?.address == at));
    starts.map(|is_start| if is_start { 1 } else { -2 }).sum::<i64>() >= 0
}

/// The code under one symbol.
struct Piece<'a> {
    routine: usize,
    /// The routine that has the function's name.
    owner: usize,
    sketch: Sketch,
    /// If the code was moved here.
    map: Option<PartMap<'a>>,
}

impl Piece<'_> {
    /// The parts of a split function give equal values, which the sum then makes one.
    fn function(&self, binary: &Binary) -> Function {
        Function {
            name: binary.names.spell(&binary.names.routines[self.owner]),
            shape: Some(self.map.as_ref().map_or(&self.sketch.shape, PartMap::shape).clone()),
        }
    }

    /// The block boundaries that a straight run crosses.
    fn fall_throughs(&self, function: u32, first: u64, last: u64, count: u64) -> Vec<Branch> {
        let at = |offset| Location { function, offset };
        let fall_through = |(from, to)| Branch { from: at(from), to: at(to), count, mispredicted: 0 };
        if let Some(map) = &self.map {
            return map.edges_in_run(first, last).map(fall_through).collect();
        }
        let sketch = &self.sketch;
        let block_of = |address| sketch.shape.block_at(sketch.offset_of(address)).unwrap_or(0);
        let boundary = |block| {
            (sketch.offset_of(sketch.last_insn(block).address), sketch.shape.blocks[block + 1].offset)
        };
        (block_of(first)..block_of(last)).map(boundary).map(fall_through).collect()
    }
}

struct Symbolizer<'a> {
    binary: &'a Binary<'a>,
    /// Those that the trace touches, by address.
    pieces: Vec<Piece<'a>>,
}

impl<'a> Symbolizer<'a> {
    fn new(trace: &Trace, binary: &'a Binary) -> Self {
        let names = &binary.names;
        let ends = trace.branches.keys().chain(trace.runs.keys()).flat_map(|&(from, to)| [from, to]);
        let touched =
            ends.chain(trace.samples.keys().copied()).filter_map(|address| names.routine_at(address));
        // An indirect jump's targets start blocks, and only the trace knows them.
        let mut cases: HashMap<usize, Vec<u64>> = touched.map(|routine| (routine, Vec::new())).collect();
        for &(from, to) in trace.branches.keys() {
            if let Some(routine) = names.routine_at(to).filter(|&at| names.routines[at].range.contains(&from))
                && binary.arch.fingerprint(binary.code_from(from), from).0.flow == Flow::IndirectJump
            {
                cases.entry(routine).or_default().push(to);
            }
        }
        let piece = |(routine, cases): (usize, Vec<u64>)| {
            let map = binary.translation.part_in(&names.routines[routine].range);
            let owner = map.and_then(|map| names.routine_at(map.function_address())).unwrap_or(routine);
            Piece { routine, owner, sketch: binary.sketch(routine, cases), map }
        };
        let mut pieces: Vec<Piece> = cases.into_par_iter().map(piece).collect();
        pieces.sort_unstable_by_key(|piece| piece.routine);
        Symbolizer { binary, pieces }
    }

    fn piece_at(&self, address: u64) -> Option<(u32, &Piece<'a>)> {
        let routine = self.binary.names.routine_at(address)?;
        let number = self.pieces.binary_search_by_key(&routine, |piece| piece.routine).ok()?;
        Some((number as u32, &self.pieces[number]))
    }

    fn insn_at(&self, address: u64) -> Option<&Insn> {
        let sketch = &self.piece_at(address)?.1.sketch;
        Some(&sketch.insns[sketch.insn_at(address)?])
    }

    fn locate(&self, address: u64, translate: fn(&PartMap<'a>, u64) -> Option<u32>) -> Option<Location> {
        let (function, piece) = self.piece_at(address)?;
        let offset =
            piece.map.map_or(Some(piece.sketch.offset_of(address)), |map| translate(&map, address))?;
        Some(Location { function, offset })
    }

    /// Where the code at `address` leads, if it is a stub or a trampoline that a rewrite added. The branch that
    /// came there stands for the whole way.
    fn detour_at(&self, address: u64) -> Option<u64> {
        let (_, Piece { routine, sketch, map, .. }) = self.piece_at(address)?;
        let (map, index) = (map.as_ref()?, sketch.insn_at(address)?);
        let is_stub = self.binary.names.routines[*routine].name.ends_with(b".stub");
        let is_apart = sketch.insns[..index].last().is_none_or(|before| !before.continues());
        let is_added = is_stub || (is_apart && !map.has_entry_at(address));
        Some(&sketch.insns[index]).filter(|insn| is_added && insn.flow == Flow::Jump).map(|jump| jump.target)
    }

    fn add_branch(
        &self,
        branches: &mut Vec<Branch>,
        from: u64,
        to: u64,
        Taken { count, mispredicted }: Taken,
    ) {
        let source = self.insn_at(from);
        let starts_symbol = self.piece_at(to).is_some_and(|(_, piece)| piece.sketch.address == to);
        let call_before = self.insn_at(to.wrapping_sub(1)).filter(|insn| insn.is_call() && !starts_symbol);
        if source.map_or(call_before.is_some(), |insn| insn.flow == Flow::Return) {
            // A return is no edge, but it shows that the call fell through.
            if let Some(call) = call_before {
                self.add_run(branches, call.address, to, count);
            }
            return;
        }
        if self.detour_at(from).is_some() {
            return;
        }
        let to = self.detour_at(to).unwrap_or(to);
        let owner = |address| self.piece_at(address).map(|(_, piece)| piece.owner);
        let is_call = owner(from) != owner(to) || source.is_some_and(Insn::is_call);
        let to = self.locate(to, if is_call { PartMap::callee_offset } else { PartMap::input_offset });
        let from = self.locate(from, PartMap::source_offset);
        if from.is_some() || to.is_some() {
            let (from, to) = (from.unwrap_or(Location::OUTSIDE), to.unwrap_or(Location::OUTSIDE));
            branches.push(Branch { from, to, count, mispredicted });
        }
    }

    fn add_run(&self, branches: &mut Vec<Branch>, mut first: u64, last: u64, count: u64) {
        while let Some((function, piece)) = self.piece_at(first) {
            let end = self.binary.names.routines[piece.routine].range.end;
            // An interrupt can make a run that no program could have taken.
            let later = piece.sketch.insn_at(first).map_or(&[][..], |start| &piece.sketch.insns[start..]);
            if later.iter().take_while(|insn| insn.end() <= last).any(|insn| !insn.continues()) {
                return;
            }
            branches.extend(piece.fall_throughs(function, first, last.min(end - 1), count));
            if last < end {
                return;
            }
            // Hand-written code may run on into the next symbol.
            let from = later.last().and_then(|insn| self.locate(insn.address, PartMap::source_offset));
            let ends = from.zip(self.locate(end, PartMap::callee_offset));
            branches.extend(ends.map(|(from, to)| Branch { from, to, count, mispredicted: 0 }));
            first = end;
        }
    }
}
