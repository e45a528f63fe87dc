//! Memory keeps its permissions, and the loader finds what it did.

use object::elf;

use super::both::Both;
use super::mismatch::Mismatch;
use super::read::{ElfFile, Segment};
use super::rewrite::Rewrite;

pub fn check(rewrite: &Rewrite) -> Result<(), Mismatch> {
    let Both { old, new } = rewrite.images;
    let kept = old.sections.iter().filter(|section| !section.is_written_anew());
    let ends = kept.flat_map(|section| [section.range.start, section.range.end - 1]);
    let zeroed = old.segments.iter().filter(|segment| {
        segment.kind == elf::PT_LOAD
            && segment.range.end - segment.range.start > segment.bytes.len() as u64
            && old.room.as_ref().is_none_or(|room| room.end != segment.range.end)
    });
    for at in ends.chain(zeroed.map(|segment| segment.range.end - 1)).map(|address| rewrite.follow(address)) {
        let flags = |image: &ElfFile, address| {
            image.load_at(address).map(|load| (load.flags, image.memory(address).is_empty()))
        };
        if flags(new, at.new).is_none() || !at.differ() && flags(old, at.old) != flags(new, at.new) {
            return Err(Mismatch::at(at, "the memory is not mapped as it was"));
        }
    }
    const STABLE: [elf::ProgramType; 6] = [
        elf::PT_DYNAMIC,
        elf::PT_INTERP,
        elf::PT_TLS,
        elf::PT_GNU_RELRO,
        elf::PT_GNU_STACK,
        elf::PT_GNU_PROPERTY,
    ];
    let is_replaced = |kind| kind == elf::PT_DYNAMIC && rewrite.copied_dynamic_array().is_some();
    for segment in
        old.segments.iter().filter(|segment| STABLE.contains(&segment.kind) && !is_replaced(segment.kind))
    {
        let at = if segment.bytes.is_empty() {
            Both::same(segment.range.start)
        } else {
            rewrite.follow(segment.range.start)
        };
        let traits =
            |segment: &Segment| (segment.kind, segment.flags, segment.range.end - segment.range.start);
        if !new.segments.iter().any(|other| other.range.start == at.new && traits(other) == traits(segment)) {
            return Err(Mismatch::at(at, "a program header has changed"));
        }
    }
    Ok(())
}
