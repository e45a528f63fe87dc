//! Runs code of hotlink's own before any of the file's.

use object::elf;

use crate::Result;
use crate::arch::{DataRelocation, Transfer};
use crate::elf::{Image, Writer};
use crate::layout::{Addresses, Body, Content, Item, Target};
use crate::lift::{Inserted, Liveness};
use crate::program::{EntryId, Program};
use crate::unwind::Unwind;

/// The first code of this file that runs.
pub struct Hook {
    target: u64,
    /// The words that name it. With none, it is the entry point.
    slots: Vec<u64>,
}

impl Hook {
    /// A library may have no constructor.
    pub fn find(program: &Program) -> Result<Option<Hook>> {
        let image = program.image;
        if is_executable(image) {
            return Ok(Some(Hook { target: image.entry_point(), slots: Vec::new() }));
        }
        let is_constructor =
            |site: u64| image.section_at(site).is_some_and(|section| section.kind == elf::SHT_INIT_ARRAY);
        let rebased = image.dynamic_relocations()?.into_iter().filter(|(relocation, _)| {
            is_constructor(relocation.site)
                && program.arch.data_relocation(relocation.kind) == DataRelocation::Rebased
        });
        let in_rela = rebased.map(|(relocation, addend)| Hook {
            target: relocation.target(),
            slots: vec![relocation.site, addend],
        });
        let in_word = |slot| Some(Hook { target: image.integer_at(slot, 8, false)?, slots: vec![slot] });
        let first = in_rela
            .chain(image.relr_sites().filter(|&site| is_constructor(site)).filter_map(in_word))
            .min_by_key(|hook| hook.slots[0]);
        let init = || in_word(image.dynamic_entries().find(|entry| entry.1 == elf::DT_INIT)?.0);
        Ok(first.or_else(init))
    }

    pub fn is_entry_point(&self) -> bool {
        self.slots.is_empty()
    }

    /// Adds a body that runs `code` and goes on to the file's own. Returns its entry.
    pub fn add_start(
        &self,
        program: &Program,
        code: &[Inserted],
        bodies: &mut Vec<Body>,
        addresses: &mut Addresses,
    ) -> EntryId {
        let old = self.target;
        let mark = Item::new(0, Content::Literal(program.arch.landing_mark(program.image.bytes_from(old))));
        let target = program.entry_at(old).map_or(Target::Fixed(old), |entry| Target::Entry(entry.id));
        let scratch = Liveness::scratch_for_function(program, old);
        let jump = Item::new(0, Content::Transfer { transfer: Transfer::Jump, target, scratch });
        let code = code.iter().map(|inserted| Item::inserted(inserted, None));

        let start = addresses.add_entry(0);
        let unwind = Unwind::frameless(program.frames).filter(|_| !self.is_entry_point());
        let mut body = Body { name: "__hotlink_start", alignment: 16, unwind, ..Body::default() };
        let label = body.label_next(false);
        body.entries.push((start, label));
        body.hot.items.extend([mark].into_iter().chain(code).chain([jump]));
        body.start_sizes(program);
        bodies.push(body);
        start
    }

    /// Sends the loader to `start`.
    pub fn set(&self, start: u64, writer: &mut Writer) {
        match &self.slots[..] {
            [] => writer.entry_point = start,
            slots => slots.iter().for_each(|&slot| writer.patch(slot, &start.to_le_bytes())),
        }
    }
}

fn is_executable(image: &Image) -> bool {
    let has_tag = |wanted, bits: u64| {
        image.dynamic_entries().any(|(_, tag, value)| tag == wanted && value & bits == bits)
    };
    let has_interpreter = image.segments.iter().any(|segment| segment.kind == elf::PT_INTERP);
    !image.is_position_independent()
        || has_tag(elf::DT_FLAGS_1, elf::DF_1_PIE.0)
        || (has_interpreter && !has_tag(elf::DT_SONAME, 0))
}
