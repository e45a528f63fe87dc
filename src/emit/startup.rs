//! Sends the loader through the start-up code.
//!
//! A library with no constructor to replace gets a new array of constructors. That array needs relocations, and the
//! loader finds both through the dynamic section. None of the three can grow where it is, so each gets a longer copy.

use std::ops::Range;

use object::elf;

use super::elf::{DYNAMIC_COPY_SECTION, Writer};
use crate::elf::{Access, integer};
use crate::layout::Layout;
use crate::program::Program;
use crate::runtime::{Hook, dynamic_table, dynamic_value};
use crate::{Error, Result};

/// A relocation's site, its symbol and type, and its addend.
type Rela = [u64; 3];

/// After everything else is patched.
pub(super) fn install(program: &Program, layout: &Layout, writer: &mut Writer) -> Result<()> {
    for (hook, entry) in &layout.startup {
        let start = layout.addresses.entry(*entry);
        match hook {
            Hook::EntryPoint => writer.entry_point = start,
            Hook::Constructor { slots, .. } => {
                slots.iter().for_each(|&slot| writer.patch(slot, &start.to_le_bytes()))
            }
            Hook::NewConstructor => add_constructor(program, start, writer)?,
        }
    }
    Ok(())
}

fn add_constructor(program: &Program, start: u64, writer: &mut Writer) -> Result<()> {
    let image = program.image;
    let old_array = dynamic_table(image, elf::DT_INIT_ARRAY, elf::DT_INIT_ARRAYSZ);
    let array = [vec![start], words_in(program, writer, old_array.clone())?].concat();
    let array_address = append(writer, ".hotlink.constructors", &array);

    let mut old_table = dynamic_table(image, elf::DT_RELA, elf::DT_RELASZ);
    // Some linkers count the PLT's relocations in.
    let plt = dynamic_value(image, elf::DT_JMPREL).filter(|plt| old_table.contains(plt));
    old_table.end = plt.unwrap_or(old_table.end);
    let mut table: Vec<Rela> = words_in(program, writer, old_table)?.as_chunks().0.to_vec();
    let relative = u64::from(program.arch.machine().relative_relocation.0);
    let slot = |old: u64| (old - old_array.start) / 8 + 1;
    let in_rela = (table.iter().filter(|[site, ..]| old_array.contains(site)))
        .map(|&[site, info, addend]| [array_address + 8 * slot(site), info, addend]);
    let in_relr = (image.relr_sites().filter(|site| old_array.contains(site))).filter_map(|site| {
        Some([array_address + 8 * slot(site), relative, *array.get(slot(site) as usize)?])
    });
    let mut added: Vec<Rela> =
        [[array_address, relative, start]].into_iter().chain(in_rela).chain(in_relr).collect();
    added.sort_unstable();
    table.extend(added);
    let table_address = append(writer, ".hotlink.relocations", table.as_flattened());

    let entries = [
        (elf::DT_INIT_ARRAY, array_address),
        (elf::DT_INIT_ARRAYSZ, size_of_val(&array[..]) as u64),
        (elf::DT_RELA, table_address),
        (elf::DT_RELASZ, size_of_val(&table[..]) as u64),
        (elf::DT_RELAENT, size_of::<Rela>() as u64),
        (elf::DT_NULL, 0),
    ];
    copy_dynamic_section(program, writer, &entries);
    Ok(())
}

/// `entries` come last, in place of any with their tags.
fn copy_dynamic_section(program: &Program, writer: &mut Writer, entries: &[(elf::DynamicTag, u64)]) {
    writer.update_dynamic_section();
    let old = program.image.dynamic_entries().take_while(|entry| entry.1 != elf::DT_NULL);
    let kept = (old.filter(|(_, tag, _)| entries.iter().all(|entry| entry.0 != *tag)))
        .map(|(slot, tag, _)| (tag, integer(&writer.read(slot, 8), false)));
    let all: Vec<u64> =
        kept.chain(entries.iter().copied()).flat_map(|(tag, value)| [tag.0 as u64, value]).collect();
    append(writer, DYNAMIC_COPY_SECTION, &all);
}

/// The output's words for a table of the input, which may be several sections.
fn words_in(program: &Program, writer: &Writer, table: Range<u64>) -> Result<Vec<u64>> {
    let (mut words, mut address) = (Vec::new(), table.start);
    while address < table.end {
        let in_section = program.image.bytes_from(address).len() / 8;
        let count = in_section.min((table.end - address).div_ceil(8) as usize);
        if count == 0 {
            return Err(Error::Image(
                "malformed ELF file: a table of the loader's lies outside its sections".into(),
            ));
        }
        words.extend(writer.read(address, 8 * count).chunks(8).map(|word| integer(word, false)));
        address += 8 * count as u64;
    }
    Ok(words)
}

fn append(writer: &mut Writer, name: &'static str, words: &[u64]) -> u64 {
    writer.append(Access::Write, name, 8, words.iter().flat_map(|word| word.to_le_bytes()).collect())
}
