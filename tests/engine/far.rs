//! More code than a call or a jump can span.

use std::fmt::Write;
use std::fs;

use anyhow::{Context, Result};

use crate::Workshop;
use crate::support::Run;

const STAGES: usize = 8;
/// Functions of 1 MiB after each stage.
const FILLERS: usize = 39;

/// For AArch64 under BTI. Stages lie 39 MiB apart. Each calls the next and a skipped function at the other end,
/// has a rare block that calls a cold function there, and may leave by a conditional tail call.
fn source() -> Result<String> {
    let mut text = String::new();
    let mut function = |name: &str, body: &str| {
        writeln!(text, ".section .text.{name}, \"ax\"; .p2align 2; .globl {name}; .type {name}, %function")?;
        writeln!(text, "{name}: .cfi_startproc\n{body}\n.cfi_endproc; .size {name}, . - {name}")
    };
    // The argument count makes a run with arguments take the rare paths too.
    function(
        "_start",
        ".cfi_undefined x30; bti c; ldr x21, [sp]; mov x19, #0; mov x20, #0
         1: mov x0, x19; bl stage0; eor x20, x0, x20, ror #7; add x19, x19, #1; cmp x19, #200; b.ne 1b
         str x20, [sp]; mov x0, #1; mov x1, sp; mov x2, #8; mov x8, #64; svc #0; mov x0, #0; mov x8, #93; svc #0; brk #0",
    )?;
    function("skipped_first", "add x0, x0, #3; ret")?;
    function("cold_first", "eor x0, x0, #0x5555555555555555; ret")?;
    for stage in 0..STAGES {
        let (next, end) = (stage + 1, if stage < STAGES / 2 { "last" } else { "first" });
        let body = format!(
            "tbnz x0, #3, tail{stage}
             stp x29, x30, [sp, #-16]!; .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8
             cmp x21, #1; b.ne 2f
             1: bl skipped_{end}; bl stage{next}; bl skipped_{end}
             .cfi_remember_state; ldp x29, x30, [sp], #16; .cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30; ret
             2: .cfi_restore_state; bl cold_{end}; tbz x0, #0, 1b; add x0, x0, #{stage}; b 1b"
        );
        function(&format!("stage{stage}"), &body)?;
        function(&format!("tail{stage}"), &format!("add x0, x0, #8; b stage{next}"))?;
        for filler in 0..FILLERS {
            function(&format!("filler{stage}_{filler}"), "add x0, x0, #1; .p2alignl 20, 0x91000400; ret")?;
        }
    }
    function(&format!("stage{STAGES}"), "add x0, x0, x0, lsl #2; ret")?;
    function("skipped_last", "sub x0, x0, #1; ret")?;
    function("cold_last", "mvn x0, x0; ret")?;
    Ok(text)
}

#[test]
fn thunks_are_shared_and_hot_calls_need_none() -> Result<()> {
    let shop = Workshop::new("far", "aarch64", "clang")?;
    fs::write(shop.path("far.s"), source()?)?;
    shop.link("far.s", "far.o", &["-c", "-w"])?;
    let outputs = |flags: &[&str]| -> Result<_> {
        shop.link("far.o", "app", &[&["-nostdlib", "-static", "-Wl,-z,force-bti"], flags].concat())?;
        Ok((
            shop.program("app").finish()?.stdout,
            shop.program("app").arg("rare").env("HOTLINK_PROFILE_DIR", "other").finish()?.stdout,
        ))
    };
    let plain = outputs(&[])?;
    assert!(fs::metadata(shop.path("app"))?.len() > 300 << 20 && plain.0 != plain.1);
    assert_eq!(outputs(&["--instrument=prof", "--skip=^filler"])?, plain);

    assert_eq!(
        outputs(&[
            "--profile=prof",
            "--skip=^skipped",
            "--inline-small-functions=false",
            "--report=report.json"
        ])?,
        plain
    );
    let report = shop.report()?;
    let split = report["moved"].as_array().context("a list")?.iter().filter(|moved| !moved["cold"].is_null());
    assert_eq!(split.count(), STAGES);
    // Only what stays at the low end is out of reach: twelve calls, to two functions.
    assert_eq!(report["functions"]["thunks"], 2);
    let code = shop.disassemble("app", ".text.hotlink")?;
    let calls_to =
        |name: &str| code.iter().filter(|(.., text)| text.starts_with("bl ") && text.contains(name)).count();
    assert_eq!((calls_to("<stage"), calls_to("<__hotlink_thunks")), (STAGES + 1, 12));

    // More than 128 MiB moves, so the new code has several clusters.
    assert_eq!(outputs(&["--shuffle=1", "--skip=^(filler[4-7]|skipped)", "--report=report.json"])?, plain);
    assert!(shop.report()?["functions"]["thunks"].as_u64() > Some(2));
    Ok(fs::remove_dir_all(&shop.folder)?)
}

#[test]
fn a_function_that_outgrows_its_jumps_stays_and_the_rest_moves() -> Result<()> {
    let shop = Workshop::new("huge", "riscv64", "clang")?;
    // No register is written but the sum, so none is known to be free.
    let source = r#"
        __attribute__((naked)) long huge(long sum) {
          __asm__(".rept 12\n .rept 100000\n addi a0, a0, 1\n .endr\n bnez a0, 1f\n ret\n 1:\n .endr\n ret");
        }
        int main(void) { return huge(0) != 1200000; }"#;
    fs::write(shop.path("huge.c"), source)?;
    shop.link("huge.c", "app", &["--shuffle=1", "--verify", "--report=report.json"])?;
    shop.program("app").finish()?;
    assert_only_stays(&shop, "huge")
}

#[test]
fn a_function_that_would_lose_its_operand_stays_and_the_rest_moves() -> Result<()> {
    let shop = Workshop::new("remote", "x86_64", "clang")?;
    let source = r#"
        __attribute__((naked)) long remote(void) { __asm__("lea -0x7ffffff0(%rip), %rax; ret"); }
        int main(void) { return !remote(); }"#;
    fs::write(shop.path("remote.c"), source)?;
    shop.link("remote.c", "app", &["--shuffle=1", "--verify", "--report=report.json"])?;
    shop.program("app").finish()?;
    assert_only_stays(&shop, "remote")
}

fn assert_only_stays(shop: &Workshop, function: &str) -> Result<()> {
    let report = shop.report()?;
    let find =
        |list: &str, name: &str| report[list].as_array()?.iter().find(|function| function["name"] == name);
    assert_eq!(find("left", function).context("it moved")?["reason"], "no-scratch-register");
    assert!(find("moved", "main").is_some());
    Ok(())
}
