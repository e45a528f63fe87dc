//! Each pass does what it is for, and the program still passes the verifier and prints the same.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::Workshop;
use crate::support::{ARCHES, HOTLINK, Run, command};

/// A trained program.
struct Trained {
    shop: Workshop,
    flags: &'static [&'static str],
    expected: String,
}

impl Trained {
    fn new(name: &str, arch: &'static str, flags: &'static [&'static str]) -> Result<Trained> {
        let shop = Workshop::new(name, arch, "clang")?;
        shop.link("passes.c", "app", &[flags, &["--instrument=profile"]].concat())?;
        let expected = shop.program("app").succeed()?;
        Ok(Trained { shop, flags, expected })
    }

    /// Returns the report.
    fn optimize(&self, options: &[&str]) -> Result<Value> {
        let usual = ["--profile=profile", "--verify", "--report=report.json"];
        self.shop.link("passes.c", "app", &[self.flags, &usual, options].concat())?;
        assert_eq!(self.shop.program("app").succeed()?, self.expected);
        self.shop.report()
    }

    fn hot_code(&self) -> Result<Vec<String>> {
        Ok(self.shop.disassemble("app", ".text.hotlink")?.into_iter().map(|(.., text)| text).collect())
    }

    fn mentions(&self, name: &str) -> Result<bool> {
        Ok(self.hot_code()?.iter().any(|line| line.contains(&format!("<{name}>"))))
    }
}

fn after(report: &Value, key: &str) -> Result<u64> {
    report["stats"]["after"][key].as_u64().context("a count")
}

#[test]
fn each_pass_saves_what_it_should() -> Result<()> {
    for arch in ARCHES {
        let trained = Trained::new("passes", arch, &[])?;
        let all = trained.optimize(&[])?;
        assert!(!trained.mentions("leaf")? && trained.mentions("joins")?, "{arch}");
        // On RISC-V the resolver finds the slot by the address of the entry.
        assert_eq!(trained.mentions("strcspn@plt")?, arch == "riscv64");
        for (option, key, least) in [
            ("--inline-small-functions=false", "calls", 10_000),
            ("--tail-duplication=false", "executed_unconditional_branches", 4_000),
            ("--keep-nops", "executed_instructions", 30_000),
        ] {
            let without = trained.optimize(&[option])?;
            assert!(after(&without, key)? >= after(&all, key)? + least, "{arch} {option}");
        }
    }
    Ok(())
}

#[test]
fn only_a_skip_pattern_keeps_a_leaf_from_being_inlined() -> Result<()> {
    let trained = Trained::new("watched", "x86_64", &["-g"])?;
    for (option, is_called) in [("--bat", false), ("--skip=^leaf$", true)] {
        trained.optimize(&[option])?;
        assert_eq!(trained.mentions("leaf")?, is_called, "{option}");
    }
    Ok(())
}

#[test]
fn the_verifier_sees_into_an_inlined_call() -> Result<()> {
    let Trained { shop, .. } = Trained::new("inlined-damage", "x86_64", &[])?;
    shop.link("passes.c", "plain", &["-Wl,-q"])?;
    let hotlink = |words: &str| {
        let mut hotlink = command(HOTLINK);
        hotlink.current_dir(&shop.folder).args(words.split(' '));
        hotlink
    };
    hotlink("rewrite plain -o app --profile=profile --verify").succeed()?;
    let bytes = fs::read(shop.path("app"))?;
    let constants: Vec<usize> = memchr::memmem::find_iter(&bytes, &0x123u32.to_le_bytes()).collect();
    let is_caught = |&at: &usize| {
        fs::write(shop.path("damaged"), [&bytes[..at], &[0x24], &bytes[at + 1..]].concat())
            .expect("a writable folder");
        hotlink("verify plain damaged").fail().is_ok_and(|message| message.contains("leaf"))
    };
    // The function itself, and the copy in `main`.
    assert_eq!(constants.iter().filter(|at| is_caught(at)).count(), 2);
    Ok(())
}

#[test]
fn a_branch_goes_straight_to_a_tail_call() -> Result<()> {
    let shop = Workshop::new("conditional-tail-call", "x86_64", "gcc")?;
    let source = "__attribute__((noipa)) int callee(int x) { return x + 1; }
        __attribute__((noipa)) int caller(int x) { return x > 1 ? callee(x) : 0; }
        int main(int count) { return caller(count) + caller(count + 1) - 3; }";
    fs::write(shop.path("tail.c"), source)?;
    for (option, expected) in [("true", true), ("false", false)] {
        shop.link(
            "tail.c",
            "app",
            &["--shuffle=4", "--verify", &format!("--simplify-conditional-tail-calls={option}")],
        )?;
        shop.program("app").succeed()?;
        let code = [shop.disassemble("app", ".text.hotlink")?, shop.disassemble("app", ".text")?].concat();
        let is_branch =
            |text: &str| text.starts_with('j') && !text.starts_with("jmp") && text.contains("<callee>");
        assert_eq!(code.iter().any(|(.., text)| is_branch(text)), expected);
    }
    Ok(())
}

#[test]
fn a_multiply_accumulate_never_comes_to_follow_a_load() -> Result<()> {
    let shop = Workshop::new("erratum-835769", "aarch64", "clang")?;
    let source = r#"long f(long *); __asm__(".globl f; .type f, %function; f: ldr x1, [x0]; b 1f; brk 1;"
        "1: madd x0, x1, x1, x1; ldr x2, [sp]; nop; smaddl x0, w0, w0, x0; ret; .size f, . - f");
        int main() { long two = 2; return f(&two) - 42; }"#;
    fs::write(shop.path("madd.c"), source)?;
    for option in ["--instrument=profile", "--profile=profile"] {
        shop.link("madd.c", "app", &[option, "--verify"])?;
        shop.program("app").succeed()?;
        let code = shop.disassemble("app", ".text.hotlink")?;
        let before: Vec<_> =
            code.windows(2).filter(|pair| pair[1].2.contains("madd")).map(|pair| &pair[0].2).collect();
        assert!(before.len() == 2 && before.iter().all(|text| !text.starts_with(['l', 's'])), "{before:?}");
    }
    Ok(())
}

#[test]
fn hugify_asks_for_huge_pages_and_survives_strip() -> Result<()> {
    let modes: [(_, &[_]); 5] = [
        ("x86_64", &["-pie"]),
        ("x86_64", &["-static"]),
        ("aarch64", &["-pie"]),
        ("aarch64", &["-static"]),
        ("riscv64", &["-pie"]),
    ];
    for (arch, flags) in modes {
        let trained = Trained::new("hugify", arch, flags)?;
        trained.optimize(&["--hugify"])?;
        command(format!("{arch}-linux-gnu-strip")).arg(trained.shop.path("app")).succeed()?;
        assert_eq!(trained.shop.program("app").succeed()?, trained.expected);
        if arch == "x86_64" {
            let mapping = trained.shop.program("app").arg("mapping").succeed()?;
            let has_huge_pages = fs::exists("/sys/kernel/mm/transparent_hugepage")?;
            assert!(mapping.contains(" r-xp ") && mapping.contains(" hg") == has_huge_pages, "{mapping}");
        }
    }
    Ok(())
}
