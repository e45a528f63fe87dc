//! Has the host leave room for new code at the end of its own text segment, by adding one object to the link.
//!
//! At the end, the room changes no distance within the code. So the linker relaxes the code and adds thunks just as it
//! would without, and a profile fits whatever the room's size. What new code does not fill is cut off the segment.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use object::read::elf::ElfFile64;
use object::write::{Object, Symbol, SymbolSection};
use object::{Architecture, BinaryFormat, Endianness, Object as _, ObjectKind, ObjectSection};
use object::{SectionFlags, SectionKind, SymbolFlags, SymbolKind, SymbolScope, elf};

use super::line::LinkLine;
use super::name::Flavor;
use super::scratch::Scratch;
use crate::Options;
use crate::driver::files;
use crate::elf::{HUGE_PAGE, ROOM_SYMBOL};

/// Of any ISA. The unused part of the room leaves the file in whole pages.
const LARGEST_PAGE: u64 = 64 << 10;

/// On RISC-V, GNU ld shortens code that names an address below this. With such a room in every link, no data has one.
const LEAST_SIZE: u64 = 128 << 10;

/// Well within the reach of an AArch64 call.
const LARGEST_SIZE: u64 = 32 << 20;

/// Makes `.text` the last section of code, as it is with the other linkers, so that the room can become part of it.
const LLD_SCRIPT: &str = "SECTIONS {
  .init : { *(.init) } .fini : { *(.fini) } .plt : { *(.plt) } .plt.sec : { *(.plt.sec) } .iplt : { *(.iplt) }
} INSERT BEFORE .text;";

/// The arguments that add the room. There are none if the line has no object to take the machine from.
pub fn arguments(
    flavor: Flavor,
    line: &LinkLine,
    options: &Options,
    hot_size: Option<u64>,
    scratch: &Scratch,
) -> Result<Vec<OsString>> {
    // A script decides where sections go, and may forbid those that it does not know.
    let files = line.inputs.iter().filter(|path| !line.has_script && path.is_file());
    for bytes in files.filter_map(|path| files::map(path).ok()) {
        let Some(model) =
            ElfFile64::parse(&*bytes).ok().filter(|file| file.kind() == ObjectKind::Relocatable)
        else {
            continue;
        };
        let Ok(room) = object(flavor, &model, size(line, options, hot_size)).write() else { break };
        let mut arguments = vec![scratch.write("room.o", &room)?.into()];
        if flavor == Flavor::Lld {
            // lld's `--icf=all` crashes on code that has no bytes.
            arguments.push(format!("--keep-unique={ROOM_SYMBOL}").into());
        }
        // On RISC-V, calls to the PLT would change their lengths, and samples of a plain link would no longer fit.
        let keeps_lengths = model.architecture() != Architecture::Riscv64;
        if flavor == Flavor::Lld && keeps_lengths {
            arguments.push(scratch.write("room.ld", LLD_SCRIPT.as_bytes())?.into());
        }
        return Ok(arguments);
    }
    Ok(Vec::new())
}

/// Addresses cost nothing, so this errs on the large side.
fn size(line: &LinkLine, options: &Options, hot_size: Option<u64>) -> u64 {
    let ample = |size: u64| size.clamp(LEAST_SIZE, LARGEST_SIZE).next_multiple_of(LARGEST_PAGE);
    // Hot code must start and end on a huge page.
    let for_huge_pages = if options.wants_huge_pages() { 2 * HUGE_PAGE } else { 0 };
    if options.profile.is_empty() {
        // All code moves. Its size is not known yet, but that of the objects is, and a static libc has about 1 MiB.
        let is_static = line.kept.iter().any(|word| word == "-static" || word == "-Bstatic");
        let code = line.inputs.iter().map(|path| file_size(path)).sum::<u64>() + (u64::from(is_static) << 20);
        return ample(4 * code) + for_huge_pages;
    }
    let Some(hot) = hot_size else { return LARGEST_SIZE };
    // The file keeps the part beyond whole pages in any case, so that should be what the new code is likely to fill.
    let likely = if hot < 16 << 10 { hot + hot / 4 + 256 } else { hot / 16 + (4 << 10) };
    ample(2 * hot) + for_huge_pages + likely.next_multiple_of(64) % LARGEST_PAGE
}

fn file_size(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}

/// The linker merges the ABI flags and the notes of its objects. These repeat those of `model`, and so change nothing.
fn object(flavor: Flavor, model: &ElfFile64, size: u64) -> Object<'static> {
    let mut object = Object::new(BinaryFormat::Elf, model.architecture(), Endianness::Little);
    object.flags = model.flags();
    for name in [".note.gnu.property", ".note.GNU-stack"] {
        if let Some(note) = model.section_by_name(name) {
            let id = object.add_section(Vec::new(), name.into(), SectionKind::Other);
            object.set_section_data(id, note.data().unwrap_or_default().to_vec(), note.align().max(1));
            object.section_mut(id).flags = note.flags();
        }
    }

    let code = elf::SHF_ALLOC | elf::SHF_EXECINSTR;
    let (name, kind, flags) = match flavor {
        // These put a section without bytes last in its segment, even after the PLT.
        Flavor::Lld | Flavor::Mold => (
            ".hotlink.room",
            SectionKind::UninitializedData,
            SectionFlags::Elf { sh_type: elf::SHT_NOBITS, sh_flags: code | elf::SHF_GNU_RETAIN },
        ),
        // Its script ends the code with this section, and never collects it as garbage.
        Flavor::Gnu => {
            (".fini", SectionKind::Text, SectionFlags::Elf { sh_type: elf::SHT_PROGBITS, sh_flags: code })
        }
    };
    let id = object.add_section(Vec::new(), name.into(), kind);
    object.section_mut(id).flags = flags;
    if kind.is_bss() {
        object.append_section_bss(id, size, 1);
    } else {
        object.set_section_data(id, vec![0; size as usize], 1);
    }
    object.add_symbol(Symbol {
        name: ROOM_SYMBOL.into(),
        value: 0,
        size,
        kind: SymbolKind::Label,
        scope: SymbolScope::Linkage,
        weak: false,
        section: SymbolSection::Section(id),
        flags: SymbolFlags::None,
    });
    object
}
