//! The form of the output file, and of its code on each ISA.

use std::fs;

use anyhow::{Context, Result};

use crate::Workshop;
use crate::support::{ARCHES, HOTLINK, Run, command, text};

fn readelf(shop: &Workshop, name: &str, option: &str) -> Result<String> {
    command("llvm-readelf-22").arg(option).arg(shop.path(name)).succeed()
}

#[test]
fn the_output_is_an_ordinary_file() -> Result<()> {
    for (arch, mode) in ARCHES.into_iter().flat_map(|arch| ["-pie", "-static"].map(|mode| (arch, mode))) {
        let shop = Workshop::new(&format!("ordinary{mode}"), arch, "clang")?;
        shop.link("counts.cpp", "plain", &[mode])?;
        shop.link("counts.cpp", "app", &[mode, "--shuffle=1", "--threads=1"])?;
        shop.link("counts.cpp", "again", &[mode, "--shuffle=1", "--threads=3"])?;
        assert!(fs::read(shop.path("app"))? == fs::read(shop.path("again"))?, "{arch} {mode}");

        let sections = readelf(&shop, "app", "-S")?;
        assert!(
            sections.matches(" .eh_frame ").count() == 1 && !sections.contains(".rela.text"),
            "{sections}"
        );
        let id = |name| {
            Ok::<_, anyhow::Error>(
                readelf(&shop, name, "-n")?
                    .lines()
                    .find(|line| line.contains("Build ID"))
                    .context("an ID")?
                    .to_owned(),
            )
        };
        assert!(id("app")? != id("plain")? && id("app")?.len() == id("plain")?.len());
        let lint = |name| {
            Ok::<_, anyhow::Error>(text(
                &command("eu-elflint").args(["--gnu-ld", "-q"]).arg(shop.path(name)).output()?.stdout,
            ))
        };
        assert!(
            lint("app")?.lines().count() <= lint("plain")?.lines().count(),
            "{arch} {mode}: {}",
            lint("app")?
        );

        let objcopy = |arguments: &[&str]| {
            command(format!("{arch}-linux-gnu-objcopy")).current_dir(&shop.folder).args(arguments).finish()
        };
        for arguments in [
            &["--only-keep-debug", "app", "app.debug"][..],
            &["--strip-all", "--add-gnu-debuglink=app.debug", "app", "small"],
        ] {
            assert_eq!(text(&objcopy(arguments)?.stderr), "", "{arch} {mode}");
        }
        shop.program("small").succeed()?;
    }
    Ok(())
}

#[test]
fn a_file_that_was_already_linked_stays_ordinary() -> Result<()> {
    let shop = Workshop::new("linked", "x86_64", "clang")?;
    shop.link("counts.cpp", "plain", &["-Wl,-q"])?;
    let run = |program: &str, arguments: &[&str]| {
        command(program).current_dir(&shop.folder).args(arguments).finish()
    };
    run(HOTLINK, &["rewrite", "plain", "-o", "app", "--shuffle=1"])?;
    for arguments in [["--only-keep-debug", "app", "app.debug"], ["--strip-all", "app", "small"]] {
        assert_eq!(text(&run("objcopy", &arguments)?.stderr), "");
    }
    shop.program("small").succeed().map(drop)
}

#[test]
fn valgrind_runs_and_names_moved_code() -> Result<()> {
    let shop = Workshop::new("valgrind", "x86_64", "gcc")?;
    shop.link("lives.c", "app", &["--shuffle=1"])?;
    command("valgrind")
        .current_dir(&shop.folder)
        .args(["--tool=callgrind", "--callgrind-out-file=calls", "./app"])
        .finish()?;
    assert!(
        fs::read_to_string(shop.path("calls"))?
            .lines()
            .any(|line| line.contains("fn=") && line.ends_with(" work"))
    );
    Ok(())
}

#[test]
fn valgrind_names_the_code_of_a_file_of_one_page() -> Result<()> {
    let shop = Workshop::new("valgrind-small", "x86_64", "gcc")?;
    fs::write(shop.path("small.c"), "int main(void) { int *p = __builtin_malloc(4); p[1] = 0; }")?;
    let app = shop.link("small.c", "app", &["-O0", "--shuffle=1"])?;
    let complaint = text(&command("valgrind").arg("-q").arg(app).finish()?.stderr);
    assert!(complaint.lines().nth(1).is_some_and(|line| line.contains(": main (")), "{complaint}");
    Ok(())
}

#[test]
fn perf_names_moved_code_and_not_variables() -> Result<()> {
    let shop = Workshop::new("perf", "x86_64", "gcc")?;
    let variables: String = (0..200).map(|number| format!("char zeroed{number}[512];\n")).collect();
    fs::write(
        shop.path("spin.c"),
        variables + "int main(void) { for (volatile int i = 0; i < 200000000; i++); }",
    )?;
    shop.link("spin.c", "app", &["--shuffle=1"])?;
    let perf = |line: &str| command("perf").current_dir(&shop.folder).args(line.split(' ')).succeed();
    perf("record -q -N -e cpu-clock:u -o perf.data ./app")?;
    let samples = perf("script -i perf.data -F ip,sym")?;
    assert!(samples.contains(" main") && !samples.contains("zeroed"), "{samples}");
    assert!(shop.disassemble("app", ".text.hotlink")?.iter().any(|(.., text)| text.contains("0xbebc1ff")));
    Ok(())
}

#[test]
fn the_old_unwind_tables_leave_the_file() -> Result<()> {
    let shop = Workshop::new("growth", "x86_64", "clang")?;
    let plain = shop.link("counts.cpp", "plain", &["-static", "-s"])?;
    let rewritten = shop.link("counts.cpp", "app", &["-static", "-s", "--shuffle=1", "--skip=^[^m]"])?;
    let tables = readelf(&shop, "plain", "-S")?
        .lines()
        .find(|line| line.contains(" .eh_frame "))
        .context("a section")?
        .to_owned();
    let size = u64::from_str_radix(tables.split_whitespace().rev().nth(5).context("a size")?, 16)?;
    assert!(fs::metadata(rewritten)?.len() < fs::metadata(plain)?.len() + size / 2);
    shop.program("app").succeed().map(drop)
}

#[test]
fn aarch64_code_avoids_erratum_843419_with_any_page_size() -> Result<()> {
    let shop = Workshop::new("erratum", "aarch64", "gcc")?;
    for page_size in [4096, 16384, 65536] {
        shop.link(
            "counts.cpp",
            "app",
            &["-static", &format!("-Wl,-z,max-page-size={page_size}"), &format!("--shuffle={page_size}")],
        )?;
        shop.program("app").succeed()?;
        let code = [shop.disassemble("app", ".text.hotlink")?, shop.disassemble("app", ".text")?].concat();
        let pages: Vec<_> =
            code.iter().filter(|(.., text)| text.starts_with("adrp")).map(|insn| insn.0).collect();
        let starts_sequence = |pair: &[(u64, usize, String)]| {
            pair[0].0 & 0xff8 == 0xff8 && pair[0].2.starts_with("adrp") && pair[1].2.contains('[')
        };
        assert!(pages.len() > 2000 && !code.windows(2).any(starts_sequence));
    }
    Ok(())
}

#[test]
fn riscv_code_is_split_far_from_its_old_place_and_calls_shrink() -> Result<()> {
    let shop = Workshop::new("split", "riscv64", "clang")?;
    fs::write(shop.path("large.h"), "char large[8 << 20];")?;
    // The program's own calls stay `auipc; jalr` in the plain link.
    let flags = ["-static", "-Xclang=-target-feature", "-Xclang=-relax", "-include", "large.h"];
    shop.link("counts.cpp", "app", &[&flags[..], &["--instrument=prof"]].concat())?;
    shop.program("app").succeed()?;
    shop.link("counts.cpp", "app", &[&flags[..], &["--profile=prof", "--report=report.json"]].concat())?;
    shop.program("app").succeed()?;

    let report = shop.report()?;
    let distance = |moved: &serde_json::Value| {
        Some(
            moved["hot"]["address"].as_u64()?
                - moved["cold"]["address"].as_u64().filter(|&cold| cold < 0x80_0000)?,
        )
    };
    let far = report["moved"]
        .as_array()
        .context("a list")?
        .iter()
        .filter(|moved| distance(moved) > Some(1 << 20))
        .count();
    assert!(far > 30, "{far} of {}", report["functions"]);
    let code = shop.disassemble("app", ".text.hotlink")?;
    let call = code.iter().position(|(.., text)| text.ends_with("<branches>")).context("a call")?;
    assert!(
        code[call].2.starts_with("jal ")
            && code[call - 1..=call + 1]
                .iter()
                .all(|(.., text)| text != "nop" && !text.starts_with("auipc ra"))
    );
    Ok(())
}

#[test]
fn riscv_code_is_not_compressed_for_a_target_without_c() -> Result<()> {
    let shop = Workshop::new("uncompressed", "riscv64", "clang")?;
    let flags = ["-march=rv64g", "-shared", "-fPIC", "-nostdlib", "--shuffle=3"];
    shop.link("counts.cpp", "library", &flags)?;
    let code =
        [shop.disassemble("library", ".text.hotlink")?, shop.disassemble("library", ".text")?].concat();
    assert!(code.len() > 100 && code.iter().all(|&(address, len, _)| len == 4 && address % 4 == 0));
    Ok(())
}
