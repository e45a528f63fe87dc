//! What a program carries besides its own code. An instrumented one has the description of its counters, and the
//! code that puts them in a file. None of it uses a C library, only system calls.

mod assembler;
mod attach;
mod hook;
mod hugify;
mod trace;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

pub use assembler::Frame;
pub use hook::{Hook, Startup};
pub use hugify::hugify;

use crate::arch::Registers;
use crate::arch::micro::Micro;
use crate::ir::{Inserted, Liveness, NewCode, RuntimeSymbol};
use crate::profile::counts::{self, Geometry, Ledger};
use crate::profile::names::Names;
use crate::program::{FunctionId, Program};
use crate::{Error, Options, Result};
use attach::{Attach, Occasion};
use trace::Trace;

const PROT_READ_WRITE: i32 = 3;
const MAP_PRIVATE_ANONYMOUS: i32 = 0x22;

/// Code that is the same wherever it is used. The numbers index [`Startup::snippets`].
#[derive(Clone, Copy)]
enum Snippet {
    SaveForTrace,
    RecordTrace,
    SaveForAttach,
    AttachAtStart,
    AttachAfterFork,
}

pub struct Runtime<'a> {
    pub names: Names<'a>,
    pub is_atomic: bool,
    /// The lowest address. Profiles hold offsets from it.
    pub image_start: u64,
    folder: &'a Path,
    file_name: Option<&'a [u8]>,
    hook: Hook,
    trace: Trace,
    attach: Attach,
    table_bits: u8,
    snippets: Vec<Vec<u8>>,
    /// By entry: what a call to it finds dead.
    dead_at_entry: Vec<OnceLock<Registers>>,
}

/// What the output must hold for the counters of all functions.
pub struct Counters<'a> {
    names: Names<'a>,
    folder: &'a Path,
    file_name: Option<&'a [u8]>,
    table_bits: u8,
    /// Each function's, in the order of their counters.
    pub ledgers: Vec<(FunctionId, Ledger)>,
}

pub struct CounterSections {
    pub description: Vec<u8>,
    pub geometry: Geometry,
    pub state: Vec<u8>,
}

impl<'a> Runtime<'a> {
    pub fn new(program: &Program<'a>, folder: &'a Path, options: &'a Options) -> Result<Self> {
        let (image, arch) = (program.image, program.arch);
        let file_name = options.instrument_file_name.as_ref().map(|name| name.as_bytes());
        if !(1..=attach::LONGEST_FOLDER).contains(&folder.as_os_str().len())
            || file_name.is_some_and(|name| name.len() > attach::LONGEST_FILE_NAME)
        {
            return Err(Error::Options(format!(
                "instrument: the path '{}' is empty or too long",
                folder.display()
            )));
        }
        let hook = Hook::find(program)?.ok_or_else(|| {
            Error::Declined(
                "the library has no constructor from which to start counting; give it an empty one".into(),
            )
        })?;
        let (trace, attach) = (Trace::new(arch), Attach::new(arch));
        let code_size: u64 =
            image.loaded_sections().filter(|section| section.is_code()).map(|section| section.size).sum();
        let table_bits = (code_size / 32).next_power_of_two().ilog2().clamp(14, 19) as u8;
        let snippets = vec![
            trace.frame.saving_code(arch),
            trace.record(arch, table_bits, options.instrument_atomic),
            attach.frame.saving_code(arch),
            attach.code(
                arch,
                if hook.is_entry_point() { Occasion::ProgramStart } else { Occasion::LibraryStart },
            ),
            attach.code(arch, Occasion::AfterFork),
        ];
        Ok(Runtime {
            names: Names::of(image),
            is_atomic: options.instrument_atomic,
            image_start: image.lowest_address(),
            folder,
            file_name,
            hook,
            trace,
            attach,
            table_bits,
            snippets,
            dead_at_entry: program.entries.iter().map(|_| OnceLock::new()).collect(),
        })
    }

    /// The registers that a counter can use before a call or a jump to `address`.
    pub fn dead_at(&self, program: &Program, address: u64) -> Registers {
        let find = || Liveness::at(program, address, program.arch.machine().counter_candidates).dead;
        program
            .entry_at(address)
            .map_or_else(find, |entry| *self.dead_at_entry[entry.id.0 as usize].get_or_init(find))
    }

    fn snippet(&self, snippet: Snippet) -> NewCode {
        NewCode::Snippet { index: snippet as u8, size: self.snippets[snippet as usize].len() as u16 }
    }

    /// The code that counts the target of the indirect call or jump at `site`.
    pub fn trace(&self, program: &Program, insn: &crate::arch::Insn) -> Option<Vec<Inserted>> {
        let Trace { frame, target, table, image_start, site } = self.trace;
        program.arch.capture_target(program.image.bytes_in(insn.range()), target, frame.size)?;
        let code = [
            self.snippet(Snippet::SaveForTrace),
            NewCode::Capture { len: insn.len, to: target },
            NewCode::Micro(Micro::Address(table), Some(RuntimeSymbol::Slab)),
            NewCode::Micro(Micro::Address(image_start), Some(RuntimeSymbol::ImageStart)),
            NewCode::Micro(Micro::Constant(site, (insn.address - self.image_start) as i32), None),
            self.snippet(Snippet::RecordTrace),
        ];
        Some(frame.around(insn.address, code))
    }

    /// The code that gives a child process a slab of its own.
    pub fn after_fork(&self, origin: u64) -> Vec<Inserted> {
        self.attach(origin, Snippet::AttachAfterFork)
    }

    fn attach(&self, origin: u64, snippet: Snippet) -> Vec<Inserted> {
        let Attach { frame, state, header, slab } = self.attach;
        let addresses =
            [(state, RuntimeSymbol::State), (header, RuntimeSymbol::Header), (slab, RuntimeSymbol::Slab)];
        let loads = addresses.map(|(register, place)| NewCode::Micro(Micro::Address(register), Some(place)));
        frame.around(
            origin,
            [self.snippet(Snippet::SaveForAttach)].into_iter().chain(loads).chain([self.snippet(snippet)]),
        )
    }

    /// Once all functions have their counters.
    pub fn finish(self, ledgers: Vec<(FunctionId, Ledger)>) -> (Startup, Counters<'a>) {
        let code = self.attach(0, Snippet::AttachAtStart);
        let Runtime { names, folder, file_name, table_bits, hook, snippets, .. } = self;
        (
            Startup { hook, code, snippets, claims_huge_pages: false },
            Counters { names, folder, file_name, table_bits, ledgers },
        )
    }
}

impl Counters<'_> {
    /// `landings` pairs each output address where an indirect transfer can land with the input's.
    pub fn into_sections(
        self,
        program: &Program,
        landings: Vec<(u64, u64)>,
        page_size: u64,
    ) -> CounterSections {
        let ledgers: Vec<Ledger> = self.ledgers.into_iter().map(|(_, ledger)| ledger).collect();
        let counters = ledgers.iter().map(|ledger| u64::from(ledger.counters)).sum();
        let geometry = Geometry::new(self.table_bits, counters, page_size);
        let (id, description) = counts::head(program.image, &self.names, landings, ledgers, &geometry);
        let own_name = format!("{id:016x}.{}", counts::EXTENSION);
        let file_name = self.file_name.unwrap_or(own_name.as_bytes());
        let state = attach::initial_state(self.folder.as_os_str().as_bytes(), file_name);
        CounterSections { description, geometry, state }
    }
}
