//! Start-up code that puts the hot code on transparent huge pages.
//!
//! It first asks the kernel to collapse the file's own pages, which all processes then share. Where the kernel or
//! the file system cannot, it moves a private copy over them. `mremap` tells profilers nothing, so they go on
//! naming the code by its file. Whatever fails leaves the mapping as it was.

use super::assembler::{Assembler, Frame};
use super::hook::{Hook, Startup};
use super::{MAP_PRIVATE_ANONYMOUS, PROT_READ_WRITE};
use crate::Result;
use crate::arch::micro::Micro::{
    self, Add, AddImmediate, Constant, Copy, Load, ShiftLeft, ShiftRight, Store, Subtract,
};
use crate::arch::micro::Relation::{Equal, Less, NotEqual, NotLess};
use crate::arch::micro::{Size::Word, Syscall};
use crate::arch::{Arch, Register, Registers};
use crate::elf::HUGE_PAGE;
use crate::ir::{NewCode, RuntimeSymbol};
use crate::program::Program;

const PAGE_BITS: u8 = HUGE_PAGE.ilog2() as u8;
const MADV_HUGEPAGE: i32 = 14;
const MADV_COLLAPSE: i32 = 25;
const PROT_READ_EXEC: i32 = 5;
const PROT_BTI: i32 = 0x10;
const MREMAP_MAYMOVE_FIXED: i32 = 3;

/// `None` for a library that has no constructor to start from.
pub fn hugify(program: &Program) -> Result<Option<Startup>> {
    let Some(hook) = Hook::find(program)? else { return Ok(None) };
    let machine = program.arch.machine();
    let [start, end, ..] = machine.variables;
    let used: Registers = machine.arguments.into_iter().chain(machine.variables).collect();
    let frame = Frame::new(program.arch, used | machine.syscall_clobbers);
    let bounds = [(start, RuntimeSymbol::HotStart), (end, RuntimeSymbol::HotEnd)];
    let loads = bounds.map(|(register, place)| NewCode::Micro(Micro::Address(register), Some(place)));
    let snippets = vec![frame.saving_code(program.arch), remap(program.arch, frame)];
    let [save, remap] =
        [0, 1].map(|index| NewCode::Snippet { index, size: snippets[usize::from(index)].len() as u16 });
    let code = frame.around(0, [save].into_iter().chain(loads).chain([remap]));
    Ok(Some(Startup { hook, code, snippets, claims_huge_pages: true }))
}

fn round_down(register: Register) -> [Micro; 2] {
    [ShiftRight(register, PAGE_BITS), ShiftLeft(register, PAGE_BITS)]
}

/// Takes the bounds of the code in the first two variables, and restores the registers.
fn remap(arch: &dyn Arch, frame: Frame) -> Vec<u8> {
    let [start, len, copy, zero, spare] = arch.machine().variables;
    let args @ [result, first, second, ..] = arch.machine().arguments;
    let mut asm = Assembler::new(arch);
    let [unmap, done] = [(); 2].map(|()| asm.label());
    let call = |asm: &mut Assembler, call, values: &[Argument]| {
        asm.emit(args.into_iter().zip(values).map(|(to, &value)| match value {
            Number(number) => Constant(to, number),
            In(from) => Copy { to, from },
        }));
        asm.emit([Micro::Syscall(call)]);
    };

    // An old loader ignores the segment's alignment, which leaves only the whole pages within it.
    asm.emit([Constant(zero, 0), Constant(spare, HUGE_PAGE as i32 - 1), Add(start, spare)]);
    asm.emit(round_down(start).into_iter().chain(round_down(len)).chain([Subtract(len, start)]));
    asm.jump_if(zero, NotLess, len, done);
    call(&mut asm, Syscall::Madvise, &[In(start), In(len), Number(MADV_HUGEPAGE)]);
    asm.jump_if(result, NotEqual, zero, done);
    call(&mut asm, Syscall::Madvise, &[In(start), In(len), Number(MADV_COLLAPSE)]);
    asm.jump_if(result, Equal, zero, done);

    // Maps a page too many, and gives back what lies before and after the aligned part.
    asm.emit([Constant(spare, HUGE_PAGE as i32), Add(spare, len)]);
    let anonymous = [Number(PROT_READ_WRITE), Number(MAP_PRIVATE_ANONYMOUS), Number(-1), Number(0)];
    call(&mut asm, Syscall::Mmap, &[&[Number(0), In(spare)][..], &anonymous].concat());
    asm.jump_if(result, Less, zero, done);
    asm.emit([Add(spare, result), Constant(copy, HUGE_PAGE as i32 - 1), Add(copy, result)]);
    asm.emit(round_down(copy).into_iter().chain([Copy { to: first, from: copy }, Subtract(first, result)]));
    asm.emit([Micro::Syscall(Syscall::Munmap), Copy { to: result, from: copy }, Add(result, len)]);
    asm.emit([Copy { to: first, from: spare }, Subtract(first, result), Micro::Syscall(Syscall::Munmap)]);
    call(&mut asm, Syscall::Madvise, &[In(copy), In(len), Number(MADV_HUGEPAGE)]);

    let (from, to, word) = (result, first, second);
    asm.emit([
        Copy { to: from, from: start },
        Copy { to, from: copy },
        Copy { to: spare, from: start },
        Add(spare, len),
    ]);
    let again = asm.label();
    for offset in (0..64).step_by(8) {
        asm.emit([
            Load { to: word, base: from, offset, size: Word },
            Store { from: word, base: to, offset, size: Word },
        ]);
    }
    asm.emit([AddImmediate(from, 64), AddImmediate(to, 64)]);
    asm.jump_if(from, NotEqual, spare, again);

    let guard = if arch.facts().entry_mark.is_empty() { 0 } else { PROT_BTI };
    call(&mut asm, Syscall::Mprotect, &[In(copy), In(len), Number(PROT_READ_EXEC | guard)]);
    asm.jump_if(result, NotEqual, zero, unmap);
    call(&mut asm, Syscall::Mremap, &[In(copy), In(len), In(len), Number(MREMAP_MAYMOVE_FIXED), In(start)]);
    asm.jump_if(result, Equal, start, done);
    asm.bind(unmap);
    call(&mut asm, Syscall::Munmap, &[In(copy), In(len)]);
    asm.bind(done);
    asm.emit(frame.restore());
    asm.finish()
}

#[derive(Clone, Copy)]
enum Argument {
    Number(i32),
    In(Register),
}

use Argument::{In, Number};
