//! What a program carries besides its own code. An instrumented one has the description of its counters, and the
//! code that puts them in a file. None of it uses a C library, only system calls.

mod assembler;
mod attach;
mod forks;
mod frame;
mod hook;
mod hugify;
mod linux;
mod script;
mod trace;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

pub use frame::Frame;
pub use hook::{Hook, Startup, dynamic_table, dynamic_value};
pub use hugify::hugify;

use crate::arch::micro::{LARGEST_RANK_DISTANCE, Micro};
use crate::arch::{Arch, Registers};
use crate::ir::{Inserted, Liveness, NewCode, RuntimeSymbol};
use crate::profile::counts::{self, Geometry, Ledger, RANK_SIZE};
use crate::profile::names::Names;
use crate::program::{FunctionId, Program};
use crate::{Error, Options, Result};
use forks::Forks;
use trace::Trace;

/// With the clock, which takes the place of the first.
const MOST_RANKS: u32 = LARGEST_RANK_DISTANCE / RANK_SIZE;

/// Code that is the same wherever it is used. The numbers index [`Startup::snippets`].
#[derive(Clone, Copy)]
enum Snippet {
    SaveBeforeCall,
    RecordCall,
    SaveBeforeJump,
    RecordJump,
    SaveForScript,
    AttachAtEntryPoint,
    AttachInConstructor,
    AttachAfterFork,
}

pub struct Runtime<'a> {
    pub names: Names<'a>,
    pub is_atomic: bool,
    /// The lowest address. Profiles hold offsets from it.
    pub image_start: u64,
    pub forks: Forks,
    arch: &'a dyn Arch,
    folder: &'a Path,
    file_name: Option<&'a [u8]>,
    call_trace: Trace,
    jump_trace: Trace,
    table_bits: u8,
    snippets: Vec<Vec<u8>>,
    /// By entry: what a call to it finds dead.
    dead_at_entry: Vec<OnceLock<Registers>>,
}

/// What the output must hold for the counters of all functions.
pub struct Counters<'a> {
    names: Names<'a>,
    forks: Forks,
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
        // A function that is called through a pointer follows the ABI, and takes nothing in the flags.
        let (call_trace, jump_trace) = (Trace::new(arch, false), Trace::new(arch, true));
        let code_size: u64 =
            image.loaded_sections().filter(|section| section.is_code()).map(|section| section.size).sum();
        let table_bits = (code_size / 32).next_power_of_two().ilog2().clamp(14, 19) as u8;
        let snippets = vec![
            call_trace.frame.saving_code(arch),
            call_trace.record(arch, table_bits, options.instrument_atomic),
            jump_trace.frame.saving_code(arch),
            jump_trace.record(arch, table_bits, options.instrument_atomic),
            script::frame(arch).saving_code(arch),
            attach::at_entry_point(arch),
            attach::in_constructor(arch, options.instrument_no_seccomp),
            attach::after_fork(arch),
        ];
        Ok(Runtime {
            names: Names::of(image),
            is_atomic: options.instrument_atomic,
            image_start: image.lowest_address(),
            folder,
            file_name,
            forks: Forks::find(program, options)?,
            arch,
            call_trace,
            jump_trace,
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

    /// Which of a slab's ranks is a function's.
    pub fn rank_number(&self, id: FunctionId) -> Option<u32> {
        Some(id.0 + 1).filter(|&number| number < MOST_RANKS)
    }

    fn snippet(&self, snippet: Snippet) -> NewCode {
        NewCode::Snippet { index: snippet as u8, size: self.snippets[snippet as usize].len() as u16 }
    }

    /// The code that counts the target of the indirect call or jump at `site`.
    pub fn trace(&self, program: &Program, insn: &crate::arch::Insn) -> Option<Vec<Inserted>> {
        let (Trace { frame, target, table, image_start, site, .. }, save, record) = match insn.is_call() {
            true => (self.call_trace, Snippet::SaveBeforeCall, Snippet::RecordCall),
            false => (self.jump_trace, Snippet::SaveBeforeJump, Snippet::RecordJump),
        };
        program.arch.capture_target(program.image.bytes_in(insn.range()), target, frame.size)?;
        let code = [
            self.snippet(save),
            NewCode::Capture { len: insn.len, to: target },
            NewCode::Micro(Micro::Address(table), Some(RuntimeSymbol::Slab)),
            NewCode::Micro(Micro::Address(image_start), Some(RuntimeSymbol::ImageStart)),
            NewCode::Micro(Micro::Constant(site, (insn.address - self.image_start) as i32), None),
            self.snippet(record),
        ];
        Some(frame.around(insn.address, code))
    }

    /// The code that gives a child process a slab of its own.
    pub fn after_fork(&self, origin: u64) -> Vec<Inserted> {
        self.attach(origin, Snippet::AttachAfterFork)
    }

    fn attach(&self, origin: u64, snippet: Snippet) -> Vec<Inserted> {
        let [save, script] = [Snippet::SaveForScript, snippet].map(|snippet| self.snippet(snippet));
        script::invoke(self.arch, origin, save, &attach::INPUTS, script)
    }

    /// Once all functions have their counters.
    pub fn finish(
        self,
        program: &Program,
        ledgers: Vec<(FunctionId, Ledger)>,
    ) -> Result<(Startup, Counters<'a>)> {
        let with_code = |hook| match hook {
            Hook::EntryPoint => (hook, self.attach(0, Snippet::AttachAtEntryPoint)),
            _ => (hook, self.attach(0, Snippet::AttachInConstructor)),
        };
        let hooks = Hook::find_all(program)?.into_iter().map(with_code).collect();
        let Runtime { names, forks, folder, file_name, table_bits, snippets, .. } = self;
        Ok((
            Startup { hooks, snippets, claims_huge_pages: false },
            Counters { names, forks, folder, file_name, table_bits, ledgers },
        ))
    }
}

impl Counters<'_> {
    /// `landings` pairs each output address where an indirect transfer can land with the input's.
    pub fn into_sections(
        self,
        program: &Program,
        landings: Vec<(u64, u64)>,
        page_size: u64,
        keeps_old_code: impl Fn(FunctionId) -> bool,
    ) -> CounterSections {
        let ledgers: Vec<Ledger> = self.ledgers.into_iter().map(|(_, ledger)| ledger).collect();
        let counters = ledgers.iter().map(|ledger| u64::from(ledger.counters)).sum();
        let ranks = MOST_RANKS.min(program.functions.len() as u32 + 1);
        let geometry = Geometry::new(self.table_bits, ranks, counters, page_size);
        let (id, description) = counts::head(program.image, &self.names, landings, ledgers, &geometry);
        let own_name = format!("{id:016x}.{}", counts::EXTENSION);
        let file_name = self.file_name.unwrap_or(own_name.as_bytes());
        let may_be_filtered = self.forks.has_unwatched_hazard(program, keeps_old_code);
        let state = attach::initial_state(self.folder.as_os_str().as_bytes(), file_name, may_be_filtered);
        CounterSections { description, geometry, state }
    }
}
