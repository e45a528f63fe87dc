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
pub use hugify::Hugify;

use crate::arch::Registers;
use crate::arch::micro::Micro;
use crate::elf::{Access, Writer};
use crate::layout::{Addresses, Body, Layout, RuntimeAddresses};
use crate::lift::{Inserted, Liveness, NewCode, Place};
use crate::profile::counts::{self, Geometry, Ledger};
use crate::profile::names::Names;
use crate::program::{EntryId, Program};
use crate::{Error, Options, Result};
use attach::{Attach, Occasion};
use hook::Hook;
use trace::Trace;

const PROT_READ_WRITE: i32 = 3;
const MAP_PRIVATE_ANONYMOUS: i32 = 0x22;

/// Code that is the same wherever it is used. The numbers index [`Addresses::snippets`].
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

/// The runtime once all functions have their counters.
pub struct Instrumented<'r> {
    runtime: &'r Runtime<'r>,
    ledgers: Vec<Ledger>,
    start: EntryId,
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
            NewCode::Micro(Micro::Address(table), Some(Place::Slab)),
            NewCode::Micro(Micro::Address(image_start), Some(Place::ImageStart)),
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
        let addresses = [(state, Place::State), (header, Place::Header), (slab, Place::Slab)];
        let loads = addresses.map(|(register, place)| NewCode::Micro(Micro::Address(register), Some(place)));
        frame.around(
            origin,
            [self.snippet(Snippet::SaveForAttach)].into_iter().chain(loads).chain([self.snippet(snippet)]),
        )
    }

    /// Numbers the counters of `bodies`, which `ledgers` describe, and adds the start-up code.
    pub fn complete(
        &'a self,
        program: &Program,
        bodies: &mut Vec<Body>,
        ledgers: Vec<Ledger>,
        addresses: &mut Addresses,
    ) -> Instrumented<'a> {
        let mut next = 0;
        for (body, ledger) in bodies.iter_mut().zip(&ledgers) {
            body.first_counter = next;
            next += ledger.counters;
        }
        addresses.snippets.clone_from(&self.snippets);

        let start = self.hook.add_start(program, &self.attach(0, Snippet::AttachAtStart), bodies, addresses);
        Instrumented { runtime: self, ledgers, start }
    }
}

impl Instrumented<'_> {
    /// Adds the description, the counters and the state to the output.
    pub fn append(&mut self, program: &Program, layout: &mut Layout, writer: &mut Writer) {
        let runtime = self.runtime;
        let counters = self.ledgers.iter().map(|ledger| u64::from(ledger.counters)).sum();
        let geometry = Geometry::new(runtime.table_bits, counters, writer.plan.page_size);
        let landings = self.landings(program, layout);
        let ledgers = std::mem::take(&mut self.ledgers);
        let (id, head) = counts::head(program.image, &runtime.names, landings, ledgers, &geometry);
        let own_name = format!("{id:016x}.{}", counts::EXTENSION);
        let state = attach::initial_state(
            runtime.folder.as_os_str().as_bytes(),
            runtime.file_name.unwrap_or(own_name.as_bytes()),
        );

        let header = writer.append(Access::Read, ".hotlink.description", 8, head);
        let slab = writer.append_zeros(Access::Write, ".hotlink.counters", 8, geometry.slab_size);
        let state = writer.append(Access::Write, ".hotlink.state", 8, state);
        let (image_start, counters) = (runtime.image_start, slab + geometry.table_size);
        layout.addresses.runtime =
            RuntimeAddresses { image_start, header, slab, counters, state, hot_pages: 0..0 };
    }

    /// Where an indirect transfer can land in the new code, and the input address that this stands for.
    fn landings(&self, program: &Program, layout: &Layout) -> Vec<(u64, u64)> {
        let entries = program.entries.iter().map(|entry| (layout.addresses.entry(entry.id), entry.address));
        let bodies = layout.bodies.iter().filter(|body| body.function.is_some());
        let inner = bodies.zip(&self.ledgers).flat_map(|(body, ledger)| {
            ledger
                .traced_landings
                .iter()
                .map(|&(address, block)| (body.address_of(crate::layout::Label(block)), address))
        });
        entries.chain(inner).collect()
    }

    /// Puts the start-up code before the file's own.
    pub fn hook(&self, layout: &Layout, writer: &mut Writer) {
        self.runtime.hook.set(layout.addresses.entry(self.start), writer);
    }
}
