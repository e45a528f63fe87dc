//! Finds AArch64 jump tables, which have no relocations, by reading backwards from the jump:
//!
//! ```text
//! adrp x1, table; add x1, x1, :lo12:table     perhaps hoisted, copied or spilled
//! ldrb w0, [x1, w0, uxtw]
//! adr  x2, base
//! add  x0, x2, w0, sxtb #2
//! br   x0
//! ```

use std::collections::VecDeque;

use foldhash::HashSet;

use super::decode::{self, AArch64, SP, register};
use crate::verify::both::Both;
use crate::verify::isa::dispatch::{Addition, Dispatch, EntryLoad, Extension, History};
use crate::verify::isa::insn::{Insn, Move, Registers};
use crate::verify::isa::text::{Text, number};

/// Reads `[EXTENSION] [AMOUNT]`.
fn modifiers(words: &[&str]) -> (Extension, u32) {
    let name = words.first().copied().unwrap_or("lsl");
    let bits = ["xtb", "xth", "xtw"].iter().position(|end| name.ends_with(end)).map_or(64, |size| 8 << size);
    (
        (bits, bits < 64 && name.starts_with('s')),
        words.get(1).and_then(|word| number(word)).unwrap_or(0) as u32,
    )
}

impl EntryLoad {
    fn parse(text: &Text) -> Option<EntryLoad> {
        let words: Vec<_> = text.words().collect();
        let [result, table, index, rest @ ..] = words.as_slice() else { return None };
        let (size, is_signed): (u8, _) = match text.mnemonic.as_str() {
            "ldrb" => (1, false),
            "ldrsb" => (1, true),
            "ldrh" => (2, false),
            "ldrsh" => (2, true),
            "ldr" if result.starts_with('w') => (4, false),
            "ldrsw" => (4, true),
            _ => return None,
        };
        let ((extension, shift), bits) = (modifiers(rest), if result.starts_with('w') { 32 } else { 64 });
        let (result, table, index) = (register(result)?, register(table)?, (register(index)?, extension));
        (shift == size.ilog2()).then_some(EntryLoad { result, table, index, size, is_signed, bits })
    }
}

impl Addition {
    fn parse(text: &Text) -> Option<Addition> {
        let words: Vec<_> = text.words().collect();
        let [result, first, second, rest @ ..] = words.as_slice() else { return None };
        let (extension, shift) = modifiers(rest);
        let (result, terms) = (register(result)?, [register(first)?, register(second)?]);
        let shifts_right = text.has("lsr") || text.has("asr");
        (text.mnemonic == "add" && !shifts_right).then_some(Addition { result, terms, extension, shift })
    }
}

pub fn is_edit(old: &Text, new: &Text) -> bool {
    let load = |text| EntryLoad::parse(text).map(|load| (load.result, load.table, load.index));
    let addition = |text| Addition::parse(text).map(|addition| (addition.result, addition.terms));
    load(old).is_some() && load(old) == load(new) || addition(old).is_some() && addition(old) == addition(new)
}

struct Backtrack<'s> {
    decoder: &'s mut AArch64,
    history: &'s History<'s>,
    /// The instructions and registers that the current search for sources has asked about.
    asked: HashSet<(u64, Registers)>,
}

/// One list for each addition that may yield the jump's target. A list has several members where control
/// seems to come from a call that does not in fact return.
pub fn dispatches(decoder: &mut AArch64, history: &History, jump: &Insn) -> Vec<Vec<Dispatch>> {
    let mut search = Backtrack { decoder, history, asked: HashSet::default() };
    let additions = search.sources(jump.address, jump.reads, 0);
    additions.into_iter().map(|address| search.through(address).unwrap_or_default()).collect()
}

impl Backtrack<'_> {
    fn parse<T>(&self, old: u64, parse: fn(&Text) -> Option<T>) -> Option<Both<T>> {
        let images = self.history.images;
        let (image, new) = self.history.edits.get(&old).map_or((images.old, old), |&new| (images.new, new));
        let read = |image, address| parse(&self.decoder.listing(image, address)?);
        Some(Both { old: read(images.old, old)?, new: read(image, new)? })
    }

    fn through(&mut self, address: u64) -> Option<Vec<Dispatch>> {
        let addition = self.parse(address, Addition::parse)?;
        let [first, second] = addition.old.terms;
        let mut found = Vec::new();
        for (base, entry) in [(first, second), (second, first)] {
            for source in self.sources(address, entry, 0) {
                let Some(load) = self.parse(source, EntryLoad::parse) else { continue };
                let tables = self.addresses(source, load.old.table);
                for base in self.addresses(address, base) {
                    let parts = [source, address];
                    found.extend(tables.iter().map(|&table| Dispatch { table, base, load, addition, parts }));
                }
            }
        }
        found.retain(|dispatch| self.history.images.old.is_code(dispatch.base.old));
        Some(found)
    }

    fn addresses(&mut self, user: u64, register: Registers) -> Vec<Both<u64>> {
        let sources = self.sources(user, register, 0);
        let mut found: Vec<_> =
            sources.iter().filter_map(|source| self.history.addresses.get(source)).copied().collect();
        found.dedup();
        found
    }

    /// The instructions that compute what a register may hold, looking through copies and spills.
    fn sources(&mut self, user: u64, wanted: Registers, depth: u32) -> Vec<u64> {
        const DEEPEST: u32 = 4;
        let image = self.history.images.old;
        let mut found = Vec::new();
        self.asked.retain(|_| depth > 0);
        if !self.asked.insert((user, wanted)) {
            return found;
        }
        for writer in
            self.nearest(user, |decoder, address| decoder.single(image, address).writes & wanted != 0)
        {
            let Some(text) = self.decoder.listing(image, writer).filter(|_| depth < DEEPEST) else {
                continue;
            };
            let slots = stack_slots(&text, true);
            if let Some(&(_, slot)) = slots.iter().find(|(register, _)| *register == wanted) {
                let stored = |decoder: &mut AArch64, address| {
                    let names_stack = decoder.single(image, address).reads & slot.0 != 0;
                    let text = names_stack.then(|| decoder.listing(image, address))??;
                    Some(stack_slots(&text, false).into_iter().find(|other| other.1 == slot)?.0)
                };
                for store in self.nearest(writer, |decoder, address| stored(decoder, address).is_some()) {
                    let register = stored(self.decoder, store).unwrap_or(0);
                    found.extend(self.sources(store, register, depth + 1));
                }
            } else if let Some(copied) =
                text.words().nth(1).and_then(register).filter(|_| text.mnemonic == "mov")
            {
                found.extend(self.sources(writer, copied, depth + 1));
            } else {
                found.push(writer);
            }
        }
        found
    }

    /// The first match on each path backwards from `start`, the nearest first.
    fn nearest(&mut self, start: u64, mut matches: impl FnMut(&mut AArch64, u64) -> bool) -> Vec<u64> {
        let (mut found, mut seen) = (Vec::new(), HashSet::default());
        let mut pending = VecDeque::from([start]);
        while let Some(address) = pending.pop_front() {
            for before in
                (self.history.predecessors)(address).into_iter().filter(|&before| seen.insert(before))
            {
                if matches(self.decoder, before) { found.push(before) } else { pending.push_back(before) }
            }
        }
        found
    }
}

/// The registers that a load, or else a store, moves through the frame, each with its base register and offset.
fn stack_slots(text: &Text, wants_loads: bool) -> Vec<(Registers, (Registers, u64))> {
    const FRAME_BASES: Registers = SP | 1 << 29;
    let slot = |step| match step {
        Move::Load { to, base, offset, .. } if wants_loads => Some((to, (base, offset))),
        Move::Store { from, base, offset } if !wants_loads => Some((from, (base, offset))),
        _ => None,
    };
    let slots = decode::moves(text).into_iter().flatten().filter_map(slot);
    slots.filter(|(_, (base, _))| base & FRAME_BASES != 0).collect()
}
