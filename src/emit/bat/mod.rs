//! Address translation, with which the optimized program can itself be profiled.
//!
//! It comes in two sections, neither of which is loaded: BOLT's note for BOLT's tools, and hotlink's table of
//! origins, which can also describe inlined code.

mod note;
mod origins;

use object::elf;
use rayon::prelude::*;

use crate::Options;
use crate::elf::NewSection;
use crate::layout::{Body, Layout};
use crate::lift::lift;
use crate::profile::format;
use crate::profile::names::Names;
use crate::program::Program;

pub(super) fn sections(program: &Program, layout: &Layout, options: &Options) -> Vec<NewSection> {
    let describe = |body: &Body| {
        let graph = lift(program, body.function?).ok()?;
        Some((note::describe(program, body, &graph)?, origins::landings(program, body, &graph)))
    };
    let ((functions, landings), names): ((Vec<_>, Vec<_>), _) = rayon::join(
        || layout.bodies.par_iter().filter_map(describe).unzip(),
        || Names::of_input(program.image, options),
    );
    let (note, origins) = rayon::join(
        || note::assemble(functions).encode(),
        || origins::assemble(program, layout, &names, landings.concat()).encode(),
    );
    // BOLT finds its note by name. If it had the type of a note, `eu-strip` would leave it in the stripped file.
    let section = |name: &str, bytes| NewSection {
        name: name.into(),
        kind: elf::SHT_PROGBITS,
        flags: elf::SectionFlags(0),
        alignment: 1,
        bytes,
    };
    // Its tools need the symbols too.
    let note = (!options.host.strip_all).then(|| section(format::bat::SECTION, note));
    note.into_iter().chain([section(format::origins::SECTION, origins)]).collect()
}
