//! Finds the calls after which a child process can be given a slab of its own.
//!
//! That takes system calls, and a seccomp filter kills a process for one that it does not expect. Even asking whether
//! there is a filter is a system call. So the program is watched instead: an instruction that could lead to a filter
//! first sets a word of the runtime's state, and from then on children share their parent's slab.

use foldhash::HashSet;
use object::elf;

use super::hook::is_executable;
use crate::arch::micro::Syscall;
use crate::arch::{Code, Flow, Insn, Op, Usage};
use crate::elf::{Image, Symbol, SymbolTable};
use crate::program::{FunctionId, Program};
use crate::{Options, Result};

/// Functions after which there may be two processes.
const FORKS: [&[u8]; 6] = [b"fork", b"__fork", b"_Fork", b"__libc_fork", b"daemon", b"forkpty"];

/// The C library's ways to install a filter, and to reach code that is not watched.
const FILTER_MAKERS: [&[u8]; 6] = [b"prctl", b"syscall", b"dlopen", b"dlmopen", b"dlsym", b"dlvsym"];

/// The C and C++ runtimes, which install no filter unasked.
const PLAIN_LIBRARIES: [&str; 14] = [
    "ld-",
    "libatomic.",
    "libc++.",
    "libc++abi.",
    "libc.",
    "libdl.",
    "libgcc_s.",
    "libm.",
    "libpthread.",
    "libresolv.",
    "librt.",
    "libstdc++.",
    "libunwind.",
    "libutil.",
];

/// By default, no call is followed.
#[derive(Default)]
pub struct Forks {
    /// The addresses by which code names a function that forks: its own, its PLT entry's and its GOT slot's.
    forks: HashSet<u64>,
    /// Likewise for [`FILTER_MAKERS`], if the program is watched.
    filter_makers: Option<HashSet<u64>>,
}

impl Forks {
    pub fn find(program: &Program, options: &Options) -> Result<Forks> {
        let image = program.image;
        let is_watched = !options.instrument_no_seccomp;
        // A library cannot watch its program, nor a program its libraries.
        if is_watched && !(is_executable(image) && needs_only_plain_libraries(image)) {
            return Ok(Forks::default());
        }
        let mut forks = addresses_of(program, &FORKS)?;
        if forks.is_empty() || (is_watched && takes_address_of(image, &FILTER_MAKERS)?) {
            return Ok(Forks::default());
        }
        add_wrappers(program, &mut forks);
        Ok(Forks {
            forks,
            filter_makers: is_watched.then(|| addresses_of(program, &FILTER_MAKERS)).transpose()?,
        })
    }

    /// The calls in a function's code that may fork. One too many does no harm.
    pub fn calls_in<'c>(&'c self, code: &'c Code) -> impl Iterator<Item = &'c Insn> {
        let insns = if self.forks.is_empty() { &[][..] } else { &code.insns };
        let holds_pointer =
            !insns.is_empty() && code.operands.iter().any(|op| self.forks.contains(&op.target));
        insns.iter().filter(move |insn| match insn.flow {
            Flow::Call => self.forks.contains(&insn.target),
            Flow::IndirectCall if holds_pointer => {
                code.operands[code.operands_of(insn.address)].iter().all(|op| self.forks.contains(&op.target))
            }
            _ => false,
        })
    }

    /// The instructions that could lead to a filter: by a call, or by the number of a system call.
    pub fn hazards_in<'c>(&'c self, program: &'c Program, code: &'c Code) -> impl Iterator<Item = &'c Insn> {
        self.filter_makers.iter().flat_map(move |makers| {
            code.insns.iter().filter(move |insn| {
                let names = |call| {
                    program.arch.names_syscall(
                        program.image.bytes_from(insn.address).get(..insn.len.into()).unwrap_or_default(),
                        call,
                    )
                };
                makers.contains(&insn.address)
                    || (insn.is_direct() && makers.contains(&insn.target))
                    || (insn.flow == Flow::Next && (names(Syscall::Prctl) || names(Syscall::Seccomp)))
            })
        })
    }

    /// Whether a hazard lies in old code that can still run, where nothing watches it.
    pub fn has_unwatched_hazard(
        &self,
        program: &Program,
        keeps_old_code: impl Fn(FunctionId) -> bool,
    ) -> bool {
        let kept = program.fragments().iter().filter(|fragment| keeps_old_code(fragment.function));
        let mut ranges = kept.map(|fragment| &fragment.range).chain(program.gaps());
        let mut code = Code::default();
        self.filter_makers.is_some()
            && ranges.any(|range| {
                code.clear();
                if !program.image.section_at(range.start).is_some_and(|section| section.is_plt()) {
                    program.decode(range, &mut code);
                }
                self.hazards_in(program, &code).next().is_some()
            })
    }
}

fn needs_only_plain_libraries(image: &Image) -> bool {
    image.dynamic_entries().filter(|entry| entry.1 == elf::DT_NEEDED).all(|(.., offset)| {
        let name = image.dynamic_symbols.strings.get(offset as usize..).unwrap_or_default();
        PLAIN_LIBRARIES.iter().any(|plain| name.starts_with(plain.as_bytes()))
    })
}

fn is_among(names: &[&[u8]], table: &SymbolTable, symbol: &Symbol) -> bool {
    symbol.index != 0 && names.contains(&table.unversioned_name(symbol))
}

/// Whether the program has a pointer to an import, through which it can be called from anywhere.
fn takes_address_of(image: &Image, names: &[&[u8]]) -> Result<bool> {
    let table = &image.dynamic_symbols;
    let is_for_plt = |record| image.section_at(record).is_some_and(|section| section.name == b".rela.plt");
    let has_slot = (image.dynamic_relocations()?.iter())
        .any(|(relocation, record)| is_among(names, table, &relocation.symbol) && !is_for_plt(*record));
    // Without a load address, the PLT entry stands in as the function's address.
    let has_stand_in =
        |symbol: Symbol| symbol.section.is_none() && symbol.address != 0 && is_among(names, table, &symbol);
    Ok(has_slot || table.iter().any(has_stand_in))
}

/// This needs no `-q` relocations, and no symbols but the loader's.
fn addresses_of(program: &Program, names: &[&[u8]]) -> Result<HashSet<u64>> {
    let image = program.image;
    let mut addresses: HashSet<u64> = (image.dynamic_relocations()?.iter())
        .filter(|(relocation, _)| is_among(names, &image.dynamic_symbols, &relocation.symbol))
        .map(|(relocation, _)| relocation.site)
        .collect();
    if !addresses.is_empty() {
        // Entries have many sizes. Reading from the middle of one finds an address that nothing calls.
        let plts = image.loaded_sections().filter(|section| section.is_plt());
        let entries = plts.flat_map(|section| section.range().step_by(8));
        let leads_there =
            |&entry: &u64| slot_behind(program, entry).is_some_and(|slot| addresses.contains(&slot));
        addresses.extend(entries.filter(leads_there).collect::<Vec<_>>());
    }
    for table in [&image.symbols, &image.dynamic_symbols] {
        let defined = table.iter().filter(|symbol| symbol.is_function() && is_among(names, table, symbol));
        addresses.extend(defined.map(|symbol| symbol.address));
    }
    Ok(addresses)
}

/// The GOT slot that a PLT entry jumps through.
fn slot_behind(program: &Program, entry: u64) -> Option<u64> {
    const LONGEST_LOAD: u64 = 16;
    let Program { image, arch, .. } = program;
    let mut code = Code::default();
    arch.decode(image, entry..image.section_at(entry)?.range().end.min(entry + LONGEST_LOAD), &mut code);
    let operand = code.operands.first()?;
    if operand.usage != Usage::Page {
        return Some(operand.target);
    }
    let next = operand.insn_range().end;
    match arch.describe(Some(image.bytes_from(next)).filter(|bytes| !bytes.is_empty())?, next).1.op {
        Op::Load { from, .. } => Some(operand.target.wrapping_add_signed(from.offset)),
        _ => None,
    }
}

/// A function that jumps to `fork` returns twice too.
fn add_wrappers(program: &Program, forks: &mut HashSet<u64>) {
    let jumps = program.scans.iter().flat_map(|scan| &scan.transfers).filter(|insn| !insn.is_call());
    let wrappers = jumps
        .filter(|jump| forks.contains(&jump.target))
        .filter_map(|jump| program.function_at(jump.address));
    forks.extend(wrappers.map(|id| program.function(id).address()).collect::<Vec<_>>());
}
