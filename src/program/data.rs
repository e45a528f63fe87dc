//! References to code from everything that is not an instruction.

use object::elf;

use super::Program;
use super::extents::is_text;
use super::markers::{self, Marker};
use super::scan::{cannot_follow, moving_section};
use crate::Result;
use crate::arch::DataRelocation;
use crate::base::Reason;
use crate::elf::{Plan, Relocation, Section, integer};

/// A loaded word that holds an address of code.
#[derive(Clone, Copy, Debug)]
pub struct Pointer {
    /// Where the file stores the address: in the word itself, or in the addend of its relocation.
    pub site: u64,
    /// Where the running program finds it.
    pub word: u64,
    pub target: u64,
    pub size: u8,
    /// Whether it lies where compilers put jump tables and tables of labels.
    pub(super) may_be_label: bool,
}

/// A 32-bit distance from `base` to code.
#[derive(Clone, Copy, Debug)]
pub struct Offset {
    pub site: u64,
    pub base: u64,
    pub target: u64,
}

#[derive(Default)]
pub(super) struct References {
    pub pointers: Vec<Pointer>,
    /// By site. A base equal to the site may stand for any base: a relocation does not tell them apart.
    pub offsets: Vec<Offset>,
    pub markers: Vec<Marker>,
    /// Addresses that are named in ways that cannot be updated.
    pub strays: Vec<u64>,
    pub pins: Vec<(u64, Reason)>,
    /// Without relocations: the words of a file with fixed addresses that would point into code.
    pub guessed_pointers: Vec<Pointer>,
    /// Where distances from an unknown base would lead, if each were from its own site.
    pub baseless_targets: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Unwind tables, which are read directly, and notes that only describe the build.
    Ignored,
    /// Where compilers put a program's data.
    Data,
    /// A program's own section, whose pointers to functions are like any others.
    Custom,
    /// Code addresses whose meaning depends on the code staying as it is, or is unknown.
    Pinning,
}

fn role(section: &Section) -> Role {
    let is_any =
        |prefixes: &[&str]| prefixes.iter().any(|prefix| section.name.starts_with(prefix.as_bytes()));
    if is_any(&[".gcc_except_table", ".sframe", ".gnu.build.attributes"]) {
        Role::Ignored
    } else if !section.is_allocated()
        || is_any(&[
            "__patchable_function_entries",
            "__mcount_loc",
            "__rseq_",
            "xray_",
            "__sancov_pcs",
            "sanmd_",
            ".llvm_stackmaps",
            ".llvm_faultmaps",
        ])
    {
        Role::Pinning
    } else if is_any(&[".rodata", ".data", ".lrodata", ".ldata", ".srodata", ".sdata"]) || is_text(section) {
        Role::Data
    } else {
        Role::Custom
    }
}

struct Finder<'p> {
    program: &'p Program<'p>,
    plan: &'p Plan,
    found: References,
}

impl References {
    pub fn find(program: &Program, plan: &Plan) -> Result<References> {
        let mut finder = Finder { program, plan, found: References::default() };
        let image = program.image;
        for section in image.sections.iter().filter(|section| role(section) != Role::Ignored) {
            if section.is_code() {
                for island in program.islands_in(&section.range()) {
                    finder.add_emitted(section, image.relocations_in(island))?;
                }
            } else if let Some(markers) = markers::read(section).filter(|_| !section.is_allocated()) {
                let live: Vec<_> =
                    markers.into_iter().filter(|marker| finder.is_code(marker.target)).collect();
                finder.found.markers.extend(live);
            } else {
                finder.add_emitted(section, image.relocations_of(section))?;
                finder.add_erased(section);
            }
        }
        finder.add_dynamic()?;
        finder.add_unrelocated();
        finder.add_guessed();
        finder.found.offsets.sort_by_key(|offset| offset.site);
        Ok(finder.found)
    }
}

impl Finder<'_> {
    fn is_code(&self, address: u64) -> bool {
        self.program.image.section_at(address).is_some_and(Section::is_code)
    }

    fn names_code(&self, relocation: &Relocation) -> bool {
        relocation.symbol.has_address()
            && relocation.symbol.section.is_some_and(|index| self.program.image.sections[index].is_code())
    }

    fn add_emitted(
        &mut self,
        section: &Section,
        relocations: impl Iterator<Item = Relocation>,
    ) -> Result<()> {
        let (arch, role) = (self.program.arch, role(section));
        let mut relocations = relocations.peekable();
        while let Some(relocation) = relocations.next() {
            if section.is_allocated() && moving_section(self.program, self.plan, &relocation).is_some() {
                return Err(cannot_follow());
            }
            let kind = arch.data_relocation(relocation.kind);
            if !self.names_code(&relocation) || kind == DataRelocation::Inert {
                continue;
            }
            let (site, target) = (relocation.site, relocation.target());
            let stored = |size: u8, signed| {
                let field =
                    section.bytes.get(site.checked_sub(section.address)? as usize..)?.get(..size.into())?;
                Some(integer(field, signed))
            };
            let subtrahend = relocations.next_if(|next| {
                let is_pair = (kind, arch.data_relocation(next.kind))
                    == (DataRelocation::Add(4), DataRelocation::Subtract(4));
                is_pair && next.site == site && role == Role::Data
            });
            let offset = |base: u64| {
                (stored(4, true) == Some(target.wrapping_sub(base))).then_some(Offset { site, base, target })
            };
            match (role, kind) {
                (Role::Pinning, _) => self.found.pins.push((target, Reason::AddressTable)),
                (_, DataRelocation::Absolute(_))
                    if relocation.symbol.is_function() && relocation.addend != 0 =>
                {
                    self.add_unknown(&relocation);
                }
                // Other contents are a PLT entry's address, or wait for a dynamic relocation.
                (_, DataRelocation::Absolute(size)) if stored(size, false) == Some(target) => {
                    self.add_pointer(site, site, size, target)
                }
                (_, DataRelocation::Absolute(_)) => {}
                (Role::Data, DataRelocation::Relative(4))
                    if !relocation.symbol.is_function() && offset(site).is_some() =>
                {
                    self.found.offsets.extend(offset(site));
                }
                (_, DataRelocation::Relative(_)) if relocation.symbol.is_function() => {
                    self.found.strays.push(relocation.symbol.address)
                }
                _ => match subtrahend.and_then(|base| offset(base.target())) {
                    Some(offset) => self.found.offsets.push(offset),
                    None => [Some(relocation), subtrahend]
                        .iter()
                        .flatten()
                        .for_each(|part| self.add_unknown(part)),
                },
            }
        }
        Ok(())
    }

    /// Without its relocations, any eight bytes of an unknown table may be an address.
    fn add_erased(&mut self, section: &Section) {
        let mut relocations = self.program.image.relocations_of(section);
        if !section.is_allocated() && relocations.any(|relocation| relocation.kind.0 == 0) {
            for word in section.bytes.windows(8).map(|word| integer(word, false)) {
                if self.is_code(word) {
                    self.found.pins.push((word, Reason::AddressTable));
                }
            }
        }
    }

    fn add_unknown(&mut self, relocation: &Relocation) {
        self.found.pins.push((relocation.target(), Reason::InnerReference));
        if relocation.symbol.is_function() {
            self.found.pins.push((relocation.symbol.address, Reason::InnerReference));
        } else {
            self.found.baseless_targets.push(relocation.target());
        }
    }

    /// Notes that the word at `site` will hold `target`, which is stored at `slot`.
    fn add_pointer(&mut self, site: u64, slot: u64, size: u8, target: u64) {
        if !self.is_code(target) {
            return;
        }
        match self.program.image.section_at(site).map_or(Role::Custom, role) {
            Role::Pinning => self.found.pins.push((target, Reason::AddressTable)),
            role => self.found.pointers.push(Pointer {
                site: slot,
                word: site,
                target,
                size,
                may_be_label: role == Role::Data,
            }),
        }
    }

    fn add_dynamic(&mut self) -> Result<()> {
        let image = self.program.image;
        for (relocation, addend_slot) in image.each_dynamic_relocation()? {
            let (site, target) = (relocation.site, relocation.target());
            self.note_loader_site(site)?;
            match self.program.arch.data_relocation(relocation.kind) {
                DataRelocation::Rebased => {
                    self.add_pointer(site, addend_slot, 8, target);
                    if image.integer_at(site, 8, false) == Some(target) {
                        self.add_pointer(site, site, 8, target);
                    }
                }
                DataRelocation::Slot => {}
                DataRelocation::Inert | DataRelocation::Absolute(_) if relocation.addend == 0 => {}
                _ if self.names_code(&relocation) => self.add_unknown(&relocation),
                _ => {}
            }
        }
        for site in image.relr_sites() {
            self.note_loader_site(site)?;
            self.add_pointer(site, site, 8, image.integer_at(site, 8, false).unwrap_or(0));
        }
        Ok(())
    }

    /// What the loader writes to must stay where it is.
    fn note_loader_site(&mut self, site: u64) -> Result<()> {
        match self.program.image.section_at(site) {
            Some(section) if self.plan.moves(section.index) => return Err(cannot_follow()),
            Some(section) if section.is_code() => {
                self.found.pins.push((site, Reason::UnsupportedInstruction))
            }
            _ => {}
        }
        Ok(())
    }

    fn add_guessed(&mut self) {
        let image = self.program.image;
        if self.program.knows_references() || image.is_position_independent() {
            return;
        }
        let exact = std::mem::take(&mut self.found.pointers);
        let is_data = |section: &&Section| {
            section.kind == elf::SHT_PROGBITS
                && !section.is_code()
                && !section.name.starts_with(b".eh_frame")
                && role(section) != Role::Ignored
        };
        for section in image.loaded_sections().filter(is_data) {
            let start = section.address.next_multiple_of(8);
            for (site, word) in (start..)
                .step_by(8)
                .zip(image.bytes_from(start).chunks_exact(8))
                .take_while(|&(site, _)| site < section.range().end)
            {
                self.add_pointer(site, site, 8, integer(word, false));
            }
        }
        self.found.guessed_pointers = std::mem::replace(&mut self.found.pointers, exact);
    }

    /// The words that the linker fills in itself.
    fn add_unrelocated(&mut self) {
        let image = self.program.image;
        for (slot, _, target) in
            image.dynamic_entries().filter(|(_, tag, _)| matches!(*tag, elf::DT_INIT | elf::DT_FINI))
        {
            self.add_pointer(slot, slot, 8, target);
        }
        if image.is_position_independent() {
            return;
        }
        // A GOT slot may also hold an offset in thread-local storage, which follows a small control block.
        let tls = image.segments.iter().filter(|segment| segment.kind == elf::PT_TLS);
        let largest_offset =
            tls.map(|tls| tls.memory_size.saturating_add(tls.alignment.max(16))).max().unwrap_or(0);
        for section in [".got", ".got.plt"].into_iter().filter_map(|name| image.section_named(name)) {
            for (slot, word) in (section.address..).step_by(8).zip(section.bytes.chunks_exact(8)) {
                match integer(word, false) {
                    value if value <= largest_offset => self.found.strays.push(value),
                    value => self.add_pointer(slot, slot, 8, value),
                }
            }
        }
    }
}
