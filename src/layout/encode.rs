//! The bytes of an item, given where everything is. Relaxation and emission use the same code.

use std::ops::Range;

use foldhash::HashMap;

use super::body::Link;
use super::{Body, Content, Item, Part, Target};
use crate::arch::{self, Arch, Bytes, Operand, Register, Site};
use crate::ir::RuntimeSymbol;
use crate::program::{EntryId, Program};

/// Where the things that bodies refer to are.
pub struct Addresses {
    /// By [`EntryId`]: the program's entries, then those of code that hotlink makes up.
    pub entries: Vec<u64>,
    /// For each [`Target::SideEntry`].
    pub side_entries: HashMap<Target, u64>,
    /// Whether some jump to an entry is indirect, so that entries need landing marks.
    pub marks_entries: bool,
    /// The huge pages that hold the hot code, if start-up code names them.
    pub hot_pages: Range<u64>,
    /// Position-independent code that bodies share the bytes of.
    pub snippets: Vec<Vec<u8>>,
}

/// Where the data is that gets its address after the code does.
#[derive(Default)]
pub struct DataAddresses {
    /// For each [`Target::Section`].
    pub in_sections: HashMap<Target, u64>,
    /// Of the first copied jump table.
    pub tables: Option<u64>,
    pub counters: CounterAddresses,
}

#[derive(Default)]
pub struct CounterAddresses {
    pub header: u64,
    pub slab: u64,
    pub clock: u64,
    pub counters: u64,
    pub state: u64,
}

/// Data that has no address yet is taken to be this far away, which rules out the short forms.
const FAR: u64 = 1 << 24;

impl Addresses {
    pub(super) fn new(program: &Program) -> Self {
        let entries = program.entries.iter().map(|entry| entry.address).collect();
        Addresses {
            entries,
            side_entries: HashMap::default(),
            marks_entries: false,
            hot_pages: 0..0,
            snippets: Vec::new(),
        }
    }

    pub fn entry(&self, id: EntryId) -> u64 {
        self.entries[id.0 as usize]
    }

    pub(super) fn add_entry(&mut self, address: u64) -> EntryId {
        self.entries.push(address);
        EntryId(self.entries.len() as u32 - 1)
    }

    fn of_symbol(
        &self,
        program: &Program,
        data: &CounterAddresses,
        body: &Body,
        symbol: RuntimeSymbol,
    ) -> u64 {
        match symbol {
            RuntimeSymbol::Counter(index) => data.counters + 8 * u64::from(body.first_counter + index),
            RuntimeSymbol::Clock => data.clock,
            RuntimeSymbol::Slab => data.slab,
            RuntimeSymbol::State => data.state,
            RuntimeSymbol::Header => data.header,
            RuntimeSymbol::ImageStart => program.image.lowest_address(),
            RuntimeSymbol::HotStart => self.hot_pages.start,
            RuntimeSymbol::HotEnd => self.hot_pages.end,
        }
    }

    pub fn resolve(&self, data: &DataAddresses, body: &Body, target: Target) -> Option<u64> {
        match target {
            Target::Label(label) => Some(body.address_of(label)),
            Target::Entry(id) => Some(self.entry(id)),
            Target::SideEntry(..) => self.side_entries.get(&target).copied(),
            Target::Fixed(address) => Some(address),
            Target::Table(index) => Some(data.tables? + body.tables[index as usize].address),
            Target::Section(..) => data.in_sections.get(&target).copied(),
        }
    }

    /// The shortest form of an item that is no shorter than it was. `None` if no form reaches.
    /// Copies, literals and snippets, which are what they are, come out empty. Of a counted copy, this is the counter.
    pub fn encode(
        &self,
        program: &Program,
        data: &DataAddresses,
        body: &Body,
        part: &Part,
        item: &Item,
    ) -> Option<Bytes> {
        let site = Site { address: part.address_of(item), min_size: item.size as usize, scratch: None };
        let resolve = |target| self.resolve(data, body, target).unwrap_or(site.address + FAR);
        let apply = |link: &Link, operand: Operand| {
            (
                operand,
                link.scratch,
                link.anchor.map_or(site.address, |label| body.address_of(label)),
                resolve(link.target),
            )
        };
        match item.content {
            Content::Copy | Content::Literal(_) | Content::Snippet(_) | Content::Align { .. } => {
                Some(Bytes::new())
            }
            Content::Edited(bytes) => Some(arch::bytes(&bytes)),
            Content::EntryMark => {
                Some(arch::bytes(if self.marks_entries { program.arch.facts().entry_mark } else { &[] }))
            }
            Content::Transfer { transfer, target, scratch } => {
                program.arch.encode(transfer, Site { scratch, ..site }, resolve(target))
            }
            Content::Linked { first, count } => {
                let links =
                    body.links[first as usize..][..count.into()].iter().map(|link| apply(link, link.operand));
                relocate_all(program.arch, program.image.bytes_in(item.origin.range()), site, links)
            }
            Content::Borrowed { from, len, is_call, link } => {
                let insn = program.image.bytes_in(from..from + u64::from(len));
                let insn = if is_call { program.arch.call_instead(insn)? } else { arch::bytes(insn) };
                let link = link.map(|index| &body.links[index as usize]);
                relocate_all(
                    program.arch,
                    &insn,
                    site,
                    link.map(|link| apply(link, link.operand)).into_iter(),
                )
            }
            Content::Recoded { index, link } => {
                let links =
                    link.map(|index| &body.links[index as usize]).map(|link| apply(link, link.operand));
                relocate_all(program.arch, &body.recoded[index as usize], site, links.into_iter())
            }
            Content::Micro(micro, place) => {
                let target =
                    place.map_or(site.address, |place| self.of_symbol(program, &data.counters, body, place));
                program.arch.assemble(micro, site.address, target)
            }
            Content::Counted(micro, counter) => {
                let word = self.of_symbol(program, &data.counters, body, RuntimeSymbol::Counter(counter));
                program.arch.assemble(micro, site.address, word)
            }
            Content::Capture { len, to, depth, link } => {
                let transfer =
                    program.image.bytes_in(item.origin.address..item.origin.address + u64::from(len));
                let load = program.arch.capture_target(transfer, to, depth)?;
                let links = link.map(|index| &body.links[index as usize]).into_iter().map(|link| {
                    let (start, size) = link.operand.field;
                    apply(
                        link,
                        Operand {
                            field: ((start + load.len() as u8).saturating_sub(len), size),
                            ..link.operand
                        },
                    )
                });
                relocate_all(program.arch, &load, site, links)
            }
        }
    }
}

/// An instruction with each operand's new scratch register, anchor and target applied.
pub fn relocate_all(
    arch: &dyn Arch,
    insn: &[u8],
    site: Site,
    mut operands: impl Iterator<Item = (Operand, Option<Register>, u64, u64)>,
) -> Option<Bytes> {
    operands.try_fold(arch::bytes(insn), |insn, (operand, scratch, anchor, target)| {
        arch.relocate(&insn, &operand, Site { scratch, ..site }, anchor, target)
    })
}
