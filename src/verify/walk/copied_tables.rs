//! Where each copied jump table ends, in a rewrite without relocations.
//!
//! The copies lie side by side, so one ends at the next address that the new code takes.

use std::ops::Range;

use crate::verify::isa::Usage;
use crate::verify::operands::LatestHalves;
use crate::verify::rewrite::Rewrite;

#[derive(Default)]
pub struct CopiedTables {
    section: Range<u64>,
    /// In order.
    starts: Vec<u64>,
}

impl CopiedTables {
    pub fn find(rewrite: &Rewrite) -> CopiedTables {
        let image = rewrite.images.new;
        let Some(section) = image.section_named(b".rodata.hotlink").filter(|_| rewrite.keeps_old_code) else {
            return CopiedTables::default();
        };
        let (mut decoder, mut halves, mut starts) =
            ((rewrite.new_decoder)(), LatestHalves::default(), Vec::new());
        for code in image.sections.iter().filter(|code| code.is_code) {
            // A section may hold old code first.
            let old = rewrite
                .images
                .old
                .sections
                .iter()
                .rfind(|old| old.is_code && code.range.contains(&old.range.start));
            let mut address = old
                .map_or(code.range.start, |old| old.range.end.next_multiple_of(decoder.alignment() as u64));
            while address < code.range.end {
                let insn = decoder.decode(image, address);
                // Any other number lies in the section only by chance.
                let is_indexed = |start: &u64| {
                    section.range.contains(start)
                        && decoder.text(image, address).is_some_and(|text| text.has("*8"))
                };
                let whole = insn.operand(Usage::Address).or(insn.operand(Usage::Constant).filter(is_indexed));
                starts.extend(halves.complete(&insn).or(whole).filter(|start| section.range.contains(start)));
                // A copy is found relative to the code, so an absolute upper half starts a mere number.
                if insn.operand(Usage::High).is_some()
                    && decoder.text(image, address).is_some_and(|text| text.is_any(&["lui"]))
                {
                    halves.forget(insn.writes);
                }
                address = insn.end();
            }
        }
        starts.sort_unstable();
        CopiedTables { section: section.range.clone(), starts }
    }

    /// How many entries the copy at `start` has, if it is one.
    pub fn entries(&self, start: u64, entry_size: u64) -> Option<u64> {
        let next = self.starts.get(self.starts.partition_point(|&other| other <= start));
        self.section.contains(&start).then(|| (next.unwrap_or(&self.section.end) - start) / entry_size)
    }
}
