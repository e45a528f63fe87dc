//! The image as functions, and every reference to their code.
//!
//! All code is decoded once here, because references within a section have no relocations. A fragment is one
//! extent of code. Fragments that jump into each other's bodies form one function and share its fate, so a
//! compiler's cold parts are found by their branches. Any other reference into a body pins the function.
//!
//! Without relocations no list of references is complete. Then the old code stays and no pointer changes, and what
//! can be guessed serves only to keep clear of trouble.

mod admit;
mod checksums;
mod data;
mod debug_file;
mod extents;
mod group;
mod halves;
mod linkage;
mod markers;
mod peek;
mod recover;
mod scan;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use foldhash::HashMap;
use rayon::prelude::*;

pub use admit::admit;
pub use data::{Offset, Pointer};
pub use debug_file::DebugFile;
pub use extents::Fragment;
pub use markers::Marker;
pub use recover::{RecoveredSymbols, made_up_stem};
pub use scan::Scan;

use crate::arch::{Arch, Code, Flaw, Insn, Registers};
use crate::base::Reason;
use crate::elf::{Image, Plan, Symbol};
use crate::unwind::Frames;
use crate::{Error, Result};
use extents::Extents;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionId(pub u32);

impl FunctionId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Numbers all entries of all functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EntryId(pub u32);

#[derive(Debug, Default)]
pub struct Function {
    /// By address.
    pub fragments: Vec<Range<u64>>,
    /// Where code from outside may enter. The first is the main one; the others are by address.
    pub entries: Vec<Entry>,
    /// Inner addresses that data holds: the targets of absolute jump tables and of computed `goto`.
    pub labels: Vec<u64>,
    /// Relocated entries of relative tables, by site. Each must belong to a recognised dispatch.
    pub offsets: Vec<Offset>,
    /// Instructions that a note names. They are kept even if they do nothing.
    pub markers: Vec<u64>,
    /// Without relocations: the inner addresses that code or data seems to name, in order.
    pub guessed_targets: Vec<u64>,
    /// Those of them that lie in no jump table, and are harmless only if they are mere numbers.
    pub suspects: Vec<Suspect>,
    pub pinned: Option<Reason>,
    /// Whether padding or a table with an unknown base may lead to it, so that it cannot do without its stubs.
    pub may_be_entered_unseen: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Suspect {
    pub address: u64,
    /// Whether it lies among constants, where such a number is nothing unusual.
    pub is_likely_a_number: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub id: EntryId,
    pub function: FunctionId,
    pub address: u64,
    /// Its symbol in `.symtab`, if it has one.
    pub symbol: Option<u32>,
    pub is_address_taken: bool,
    /// Whether the program itself holds that address, and so may compare a fault with it or patch the code there. It
    /// cannot tell what a C++ virtual table or the symbol table holds.
    pub is_address_known: bool,
    /// Whether pointers go on naming the old address, because one of them cannot be updated or something is
    /// read through them. Calls still go to the new one.
    pub keeps_address: bool,
}

pub struct Program<'a> {
    pub image: &'a Image<'a>,
    pub arch: &'a dyn Arch,
    pub frames: &'a Frames<'a>,
    extents: Extents,
    /// By the address of their first fragment.
    pub functions: Vec<Function>,
    /// By [`EntryId`].
    pub entries: Vec<Entry>,
    entry_ids: HashMap<u64, EntryId>,
    /// What each fragment refers to.
    pub scans: Vec<Scan>,
    /// Likewise for the gaps between fragments, which are never patched.
    pub gap_scans: Vec<Scan>,
    pub pointers: Vec<Pointer>,
    pub markers: Vec<Marker>,
    /// The instructions whose operand lies in a section that moves, and that section.
    pub section_references: HashMap<u64, usize>,
    /// The data addresses that code takes, in order.
    pub anchors: Vec<u64>,
    /// Without relocations: those of them at which a table of distances evidently starts, in order, each with a fragment that
    /// uses it.
    pub table_starts: Vec<(u64, u64)>,
    /// Functions after whose call some fragment ends, in order. Most of them never return.
    final_callees: Vec<u64>,
    /// By function; see [`linkage::needed`].
    needed_linkage: Vec<Registers>,
    /// By entry; see [`Self::is_inspected`].
    inspects_caller: Vec<OnceLock<bool>>,
}

impl Function {
    pub fn address(&self) -> u64 {
        self.entries[0].address
    }

    pub fn size(&self) -> u64 {
        self.fragments.iter().map(|range| range.end - range.start).sum()
    }

    pub fn contains(&self, address: u64) -> bool {
        let after = self.fragments.partition_point(|range| range.start <= address);
        after > 0 && self.fragments[after - 1].contains(&address)
    }
}

impl<'a> Program<'a> {
    pub fn new(
        image: &'a Image<'a>,
        arch: &'a dyn Arch,
        frames: &'a Frames<'a>,
        plan: &Plan,
    ) -> Result<Self> {
        let mut program = Program {
            image,
            arch,
            frames,
            extents: Extents::find(image, arch, frames),
            functions: Vec::new(),
            entries: Vec::new(),
            entry_ids: HashMap::default(),
            scans: Vec::new(),
            gap_scans: Vec::new(),
            pointers: Vec::new(),
            markers: Vec::new(),
            section_references: HashMap::default(),
            anchors: Vec::new(),
            table_starts: Vec::new(),
            final_callees: Vec::new(),
            needed_linkage: Vec::new(),
            inspects_caller: Vec::new(),
        };
        let mobile = scan::mobile_symbols(image, plan);
        let scan_all = |ranges: Vec<Range<u64>>| -> Result<Vec<Scan>> {
            ranges
                .into_par_iter()
                .map_init(Code::default, |code, range| Scan::new(&program, plan, &mobile, range, code))
                .collect()
        };
        let ((scans, gaps), data) = rayon::join(
            || {
                (
                    scan_all(program.fragments().iter().map(|f| f.range.clone()).collect()),
                    scan_all(program.extents.gaps.clone()),
                )
            },
            || data::References::find(&program, plan),
        );
        let (scans, gaps, data) = (scans?, gaps?, data?);
        if scans.iter().any(|scan| scan.flaw == Some(Flaw::MisplacedRelocations)) {
            let has_crel = image.sections.iter().any(|section| section.kind == object::elf::SHT_CREL);
            let cause = if has_crel {
                "as lld's do for CREL input"
            } else {
                "as old mold's do, and lld's under --no-relax"
            };
            return Err(Error::Declined(format!(
                "the linker's relocations miss their instructions, {cause}"
            )));
        }
        if gaps.iter().any(|gap| !gap.section_references.is_empty()) {
            return Err(scan::cannot_follow());
        }

        program.section_references =
            scans.par_iter().flat_map_iter(|scan| scan.section_references.iter().copied()).collect();
        program.final_callees = sorted(scans.par_iter().filter_map(|scan| scan.final_callee).collect());
        program.anchors =
            sorted(scans.par_iter().flat_map_iter(|scan| scan.anchors.iter().copied()).collect());
        (program.functions, program.table_starts) = group::functions(&program, &scans, &gaps, &data);
        program.entries.reserve(program.functions.len());
        for (id, function) in (0..).map(FunctionId).zip(&mut program.functions) {
            for entry in &mut function.entries {
                (entry.id, entry.function) = (EntryId(program.entries.len() as u32), id);
                program.entries.push(*entry);
            }
            for range in &function.fragments {
                let index = program.extents.index_at(range.start).expect("functions are made of fragments");
                program.extents.fragments[index].function = id;
            }
        }
        program.entry_ids = program.entries.iter().map(|entry| (entry.address, entry.id)).collect();
        program.inspects_caller = program.entries.iter().map(|_| OnceLock::new()).collect();
        let program =
            Program { scans, gap_scans: gaps, pointers: data.pointers, markers: data.markers, ..program };
        checksums::refuse(&program)?;
        Ok(Program { needed_linkage: linkage::needed(&program), ..program })
    }

    /// Whether every reference to code is known, so that old code can be given up. Otherwise new code is a copy.
    pub fn knows_references(&self) -> bool {
        self.image.has_emitted_relocations()
    }

    /// By address.
    pub fn fragments(&self) -> &[Fragment] {
        &self.extents.fragments
    }

    /// How many fragments start below `address`.
    pub fn fragments_below(&self, address: u64) -> usize {
        self.extents.count_below(address)
    }

    /// The ranges of [`Self::gap_scans`].
    pub fn gaps(&self) -> &[Range<u64>] {
        &self.extents.gaps
    }

    /// The fragment that holds `address`, counting the padding after it.
    pub fn fragment_at(&self, address: u64) -> Option<&Fragment> {
        Some(&self.extents.fragments[self.extents.index_at(address)?])
    }

    pub fn function_at(&self, address: u64) -> Option<FunctionId> {
        self.fragment_at(address)
            .filter(|fragment| fragment.range.contains(&address))
            .map(|fragment| fragment.function)
    }

    /// Those of a function's fragments.
    fn scans_of(&self, id: FunctionId) -> impl Iterator<Item = &Scan> {
        let fragments = self.function(id).fragments.iter();
        fragments.filter_map(|range| Some(&self.scans[self.extents.index_at(range.start)?]))
    }

    /// Whether a function has a direct call.
    pub fn makes_calls(&self, id: FunctionId) -> bool {
        self.scans_of(id).flat_map(|scan| &scan.transfers).any(Insn::is_call)
    }

    pub fn jumps_indirectly(&self, id: FunctionId) -> bool {
        self.scans_of(id).any(|scan| scan.jumps_indirectly)
    }

    /// The registers that a stub or a thunk may overwrite on the way to `address`, though the code there does not.
    pub fn spare_linkage(&self, address: u64) -> Registers {
        let needed = self.function_at(address).map_or(Registers::NONE, |id| self.needed_linkage[id.index()]);
        self.arch.facts().linkage_scratch - needed
    }

    /// Whether a direct call leaves its return address where functions expect it.
    pub fn makes_plain_call(&self, call: &Insn) -> bool {
        self.arch.transfer(self.image.bytes_in(call.range())) == self.arch.facts().plain_call
    }

    pub fn function(&self, id: FunctionId) -> &Function {
        &self.functions[id.index()]
    }

    pub fn entry_id_at(&self, address: u64) -> Option<EntryId> {
        self.entry_ids.get(&address).copied()
    }

    pub fn entry_at(&self, address: u64) -> Option<&Entry> {
        Some(&self.entries[self.entry_id_at(address)?.0 as usize])
    }

    /// The entry that a pointer holding `address` follows when its function moves. Other pointers to entries keep
    /// their value.
    pub fn followed_entry(&self, address: u64) -> Option<&Entry> {
        self.entry_at(address).filter(|entry| !entry.keeps_address)
    }

    pub fn ids(&self) -> impl IndexedParallelIterator<Item = FunctionId> + use<> {
        (0..self.functions.len() as u32).into_par_iter().map(FunctionId)
    }

    pub fn name(&self, id: FunctionId) -> Cow<'a, [u8]> {
        self.entry_name(&self.function(id).entries[0])
    }

    pub fn entry_name(&self, &Entry { address, symbol, .. }: &Entry) -> Cow<'a, [u8]> {
        let symbols = &self.image.symbols;
        symbol.map_or_else(
            || format!("function.{address:x}").into_bytes().into(),
            |index| symbols.name(&symbols.get(index)).into(),
        )
    }

    /// The function symbols that start in a range.
    pub fn function_symbols_in(&self, range: &Range<u64>) -> &[Symbol] {
        self.extents.symbols_in(range)
    }

    /// The data that mapping symbols mark within a range of code.
    pub fn islands_in(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<'_> {
        self.extents.islands_in(range.clone())
    }

    /// The parts of a range that are not marked as data.
    pub fn code_in(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<'_> {
        self.extents.code_in(range.clone())
    }

    /// The size of the data object at `address` if a symbol gives one, and how far it can extend at most.
    pub fn object_at(&self, address: u64) -> (Option<u64>, u64) {
        self.extents.object_at(self.image, address)
    }

    /// The first data address above `address` that code takes; `u64::MAX` if there is none.
    pub fn next_anchor(&self, address: u64) -> u64 {
        self.anchors
            .get(self.anchors.partition_point(|&anchor| anchor <= address))
            .copied()
            .unwrap_or(u64::MAX)
    }

    pub fn seems_not_to_return(&self, callee: u64) -> bool {
        self.final_callees.binary_search(&callee).is_ok()
    }

    /// Appends the instructions of a fragment or a gap.
    pub fn decode(&self, range: &Range<u64>, code: &mut Code) {
        let (first, first_operand) = (code.insns.len(), code.operands.len());
        for part in self.code_in(range) {
            self.arch.decode(self.image, part, code);
        }
        if !self.knows_references() {
            halves::guess(self, code, first_operand);
        }
        // A branch to the padding after a function goes on to whatever follows that.
        let padded_end = self.fragment_at(range.start).map_or(range.end, |fragment| fragment.padded_end);
        let padding = padded_end.saturating_sub(range.end);
        for insn in &mut code.insns[first..] {
            if insn.target.wrapping_sub(range.end) < padding && insn.is_direct() {
                insn.target = padded_end;
            }
        }
    }
}

fn sorted(mut addresses: Vec<u64>) -> Vec<u64> {
    addresses.par_sort_unstable();
    addresses.dedup();
    addresses
}
