//! Start-up code that puts the hot code on transparent huge pages.
//!
//! It first asks the kernel to collapse the file's own pages, which all processes then share. Where the kernel or
//! the file system cannot, it moves a private copy over them. `mremap` tells profilers nothing, so they go on
//! naming the code by its file. Whatever fails leaves the mapping as it was.

use super::assembler::Label;
use super::hook::{Hook, Startup};
use super::linux::{
    EINVAL, MADV_COLLAPSE, MADV_HUGEPAGE, MAP_PRIVATE_ANONYMOUS, MREMAP_MAYMOVE_FIXED, PROT_BTI,
    PROT_READ_EXEC, PROT_READ_WRITE,
};
use super::script::Value::WordAt;
use super::script::{self, Script, Variable, syscall};
use crate::Result;
use crate::arch::Arch;
use crate::arch::micro::Micro::{Add, Multiply, Subtract};
use crate::arch::micro::Relation::{Equal, Less, NotEqual, NotLess};
use crate::elf::HUGE_PAGE;
use crate::ir::{NewCode, RuntimeSymbol};
use crate::program::Program;

const PAGE: i32 = HUGE_PAGE as i32;

pub fn hugify(program: &Program) -> Result<Startup> {
    let arch = program.arch;
    let snippets = vec![script::frame(arch).saving_code(arch), remap(arch)];
    let [save, remap] =
        [0, 1].map(|index| NewCode::Snippet { index, size: snippets[usize::from(index)].len() as u16 });
    let code = script::invoke(arch, 0, save, &[RuntimeSymbol::HotStart, RuntimeSymbol::HotEnd], remap);
    let hooks = Hook::find_all(program)?.into_iter().map(|hook| (hook, code.clone())).collect();
    Ok(Startup { hooks, snippets, claims_huge_pages: true })
}

fn remap(arch: &dyn Arch) -> Vec<u8> {
    let (mut whole, [start, end]) = Script::new(arch);
    let script = &mut whole;
    let done = script.label();

    // An old loader ignores the segment's alignment, which leaves only the whole pages within it.
    round_up(script, start);
    round_down(script, end);
    script.jump_if(start, NotLess, end, done);
    let length = script.variable(end);
    script.update(length, Subtract, start);
    let outcome = syscall!(script, Madvise, start, length, MADV_HUGEPAGE);
    script.jump_if(outcome, NotEqual, 0, done);
    let outcome = syscall!(script, Madvise, start, length, MADV_COLLAPSE);
    script.jump_if(outcome, Equal, 0, done);

    let copy = map_aligned(script, length, done);
    syscall!(script, Madvise, copy, length, MADV_HUGEPAGE);
    copy_bytes(script, start, end, copy);
    let outcome = make_executable(script, arch, copy, length);
    script.when(outcome, Equal, 0, |script| {
        let moved = syscall!(script, Mremap, copy, length, length, MREMAP_MAYMOVE_FIXED, start);
        script.jump_if(moved, Equal, start, done);
    });
    syscall!(script, Munmap, copy, length);
    script.bind(done);
    whole.finish()
}

fn round_down(script: &mut Script, address: Variable) {
    script.shift(address, 0, HUGE_PAGE.ilog2() as u8);
    script.update(address, Multiply, PAGE);
}

fn round_up(script: &mut Script, address: Variable) {
    script.update(address, Add, PAGE - 1);
    round_down(script, address);
}

/// Maps a page too many, and gives back what lies before and after the aligned part.
fn map_aligned(script: &mut Script, length: Variable, failed: Label) -> Variable {
    let size = script.variable(length);
    script.update(size, Add, PAGE);
    let mapped = syscall!(script, Mmap, 0, size, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0);
    script.jump_if(mapped, Less, 0, failed);
    let (aligned, spare) = (script.variable(mapped), script.variable(mapped));
    round_up(script, aligned);

    let before = script.variable(aligned);
    script.update(before, Subtract, spare);
    syscall!(script, Munmap, spare, before);
    script.set(spare, aligned);
    script.update(spare, Add, length);
    script.set(size, PAGE);
    script.update(size, Subtract, before);
    syscall!(script, Munmap, spare, size);
    aligned
}

fn copy_bytes(script: &mut Script, start: Variable, end: Variable, copy: Variable) {
    const STRIDE: u8 = 64;
    let (from, to) = (script.variable(start), script.variable(copy));
    script.repeat_while(from, NotEqual, end, |script| {
        (0..STRIDE).step_by(8).for_each(|offset| script.store_word(to, offset, WordAt(from, offset)));
        script.step(from, STRIDE.into());
        script.step(to, STRIDE.into());
    });
}

/// A core without BTI refuses to guard the pages. The loader has then not guarded the file's either.
fn make_executable(script: &mut Script, arch: &dyn Arch, copy: Variable, length: Variable) -> Variable {
    let protect = |script: &mut Script, flags: i32| syscall!(script, Mprotect, copy, length, flags);
    if arch.facts().entry_mark.is_empty() {
        return protect(script, PROT_READ_EXEC);
    }
    let outcome = protect(script, PROT_READ_EXEC | PROT_BTI);
    script.when(outcome, Equal, -EINVAL, |script| _ = protect(script, PROT_READ_EXEC));
    outcome
}
