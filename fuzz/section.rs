//! A sound image with a few bytes of one section changed, which gets past the ELF reader to the readers of
//! exception tables, unwind tables, relocations, code and DWARF.
//!
//! The input is a byte each for the ISA, the section and the goal, then an offset and a value for each change.

#![no_main]

use object::{Object, ObjectSection};

const SECTIONS: [&str; 12] = [
    ".gcc_except_table",
    ".eh_frame",
    ".text",
    ".rodata",
    ".rela.text",
    ".rela.dyn",
    ".symtab",
    ".dynamic",
    ".debug_info",
    ".debug_abbrev",
    ".debug_line",
    ".debug_loclists",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [sample, section, goal, changes @ ..] = input else { return };
    let sample = &hotlink_fuzz::SAMPLES[usize::from(*sample) % 3];
    let file = object::File::parse(&sample[..]).expect("a sound image");
    let section = file.section_by_name(SECTIONS[usize::from(*section) % SECTIONS.len()]);
    let (start, size) =
        section.and_then(|section| section.file_range()).expect("the sample has each section");
    let mut image = sample.clone();
    for change in changes.chunks_exact(3) {
        image[(start + u64::from(u16::from_le_bytes([change[0], change[1]])) % size) as usize] = change[2];
    }
    hotlink_fuzz::rewrite(
        &image,
        &[["--shuffle=1", "--instrument=unused"][usize::from(goal % 2)], "--verify"],
    );
});
