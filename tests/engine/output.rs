//! The form of the output file, and of its code on each ISA.

use std::fs;

use anyhow::{Context, Result};

use crate::Workshop;
use crate::support::{ARCHES, HOTLINK, Host, Run, command, compiler, text};

fn readelf(shop: &Workshop, name: &str, option: &str) -> Result<String> {
    command("llvm-readelf-22").arg(option).arg(shop.path(name)).succeed()
}

impl Workshop {
    /// Makes `app` from `plain`.
    fn rewrite(&self, options: &[&str]) -> Result<()> {
        command(HOTLINK)
            .current_dir(&self.folder)
            .args(["rewrite", "plain", "-o", "app"])
            .args(options)
            .finish()
            .map(drop)
    }

    /// Runs a tool in the folder. It must have nothing to complain of.
    fn tool(&self, line: &str) -> Result<String> {
        let mut words = line.split(' ');
        let ended =
            command(words.next().unwrap_or_default()).current_dir(&self.folder).args(words).finish()?;
        assert_eq!(text(&ended.stderr), "", "{line}");
        Ok(text(&ended.stdout))
    }
}

/// How many segments hold code.
fn code_segments(shop: &Workshop, name: &str) -> Result<usize> {
    Ok(readelf(shop, name, "-l")?.lines().filter(|line| line.contains(" .text")).count())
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
    shop.rewrite(&["--shuffle=1"])?;
    shop.tool("objcopy --only-keep-debug app app.debug")?;
    shop.tool("objcopy --strip-all app small")?;
    shop.program("small").succeed().map(drop)
}

#[test]
fn new_code_lies_in_the_text_segment_and_survives_packaging() -> Result<()> {
    let shop = Workshop::new("one-segment", "x86_64", "gcc")?;
    let source = r#"
        extern char __executable_start[], etext[];
        int main(void) {
          volatile char sum = 0;
          for (char *byte = (char *)main; MEASURES && byte < etext; byte += 1024) sum += *byte;
          return MEASURES && ((char *)main < __executable_start || (char *)main >= etext);
        }"#;
    fs::write(shop.path("main.c"), source)?;
    for (&host, measures) in Host::ALL.iter().flat_map(|host| [(host, 0), (host, 1)]) {
        let mut cc = compiler("gcc", "x86_64", false);
        cc.current_dir(&shop.folder).args(host.hosted()).arg(format!("-DMEASURES={measures}"));
        cc.args(["-O1", "main.c", "-o", "app", "-Wl,--hotlink-shuffle=1,--hotlink-verify"]).finish()?;
        let symbols = shop.tool("nm app")?;
        assert!(symbols.contains(" main.stub") && !symbols.contains("room"), "{host:?}");
        // The rest of the room leaves the file, unless the program may read it.
        assert_eq!(fs::metadata(shop.path("app"))?.len() > 100 << 10, measures == 1, "{host:?}");
        for line in [
            "strip app -o 1",
            "eu-strip app -f debug -o 2",
            "patchelf app --set-rpath /some/where --output 3",
        ] {
            shop.tool(line)?;
        }
        for name in ["app", "1", "2", "3"] {
            assert_eq!(code_segments(&shop, name)?, 1, "{host:?} {name}");
            shop.program(name).finish()?;
        }
    }
    Ok(())
}

#[test]
fn what_does_not_fit_the_room_gets_a_second_segment() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("overflow", arch, "clang")?;
        let source = r#"
            __attribute__((noinline)) int small(int x) { return x + 1; }
            int large(int x) { __asm__ volatile(".rept 40000; FILLER; .endr" :::); return small(x) + 1; }
            int main(int n, char **v) { return large(n) + small(n) != 5; }"#;
        let filler = match arch {
            "x86_64" => "movabs $1, %%r11",
            "aarch64" => "movk x9, #1",
            _ => "xori t3, t3, 1",
        };
        fs::write(shop.path("main.c"), source.replace("FILLER", filler))?;
        // This format does not tell how large a function is.
        let calls = ["main", "large", "small"].map(|name| format!("0 [unknown] 0 1 {name} 0 0 1\n"));
        fs::write(shop.path("app.fdata"), calls.concat())?;
        let keep_apart = ["--inline-small-functions=false", "--use-old-text=false"];
        shop.link("main.c", "app", &[&["-w", "--profile=app.fdata", "--verify"], &keep_apart[..]].concat())?;
        assert_eq!(code_segments(&shop, "app")?, 2, "{arch}");
        shop.tool(&format!("{arch}-linux-gnu-strip app"))?;
        shop.program("app").finish()?;
    }
    Ok(())
}

#[test]
fn a_program_whose_data_must_be_near_its_code_does_without_room() -> Result<()> {
    let shop = Workshop::new("tiny", "aarch64", "clang")?;
    fs::write(
        shop.path("main.c"),
        "volatile int zero; char filler[300000] = {1}; int main(void) { return zero; }",
    )?;
    shop.link("main.c", "app", &["-mcmodel=tiny", "-fno-pic", "-no-pie", "--shuffle=1"])?;
    assert_eq!(code_segments(&shop, "app")?, 2);
    shop.program("app").finish().map(drop)
}

#[test]
fn a_program_without_a_search_table_gains_none_and_still_throws() -> Result<()> {
    for arch in ["x86_64", "aarch64"] {
        let shop = Workshop::new("registered", arch, "gcc")?;
        fs::write(shop.path("main.cpp"), "int main() { try { throw 1; } catch (int) {} }")?;
        let flags = ["-static", "-Wl,--no-eh-frame-hdr", "--shuffle=1", "--skip=^[^m]", "--verify"];
        shop.link("main.cpp", "app", &flags)?;
        assert!(
            !readelf(&shop, "app", "-S")?.contains("eh_frame_hdr")
                && shop.tool("nm app")?.contains("main.stub")
        );
        shop.program("app").finish()?;
    }
    Ok(())
}

#[test]
fn sections_at_chosen_addresses_are_no_obstacle() -> Result<()> {
    let shop = Workshop::new("section-start", "aarch64", "clang")?;
    fs::write(shop.path("main.c"), "int main(void) {}")?;
    for start in [".text=0x10000000", ".interp=0x400000", ".note.gnu.build-id=0x600000"] {
        let option = format!("-Wl,--section-start={start}");
        shop.link("main.c", "app", &["-no-pie", &option, "--shuffle=1", "--verify"])?;
        assert!(shop.tool("nm app")?.contains("main.stub"), "{start}");
        shop.program("app").finish()?;
    }
    Ok(())
}

#[test]
fn a_file_with_no_place_for_program_headers_is_rewritten_all_the_same() -> Result<()> {
    let shop = Workshop::new("few-headers", "x86_64", "gcc")?;
    fs::write(shop.path("main.cpp"), "int main() { try { throw 1; } catch (int) {} }")?;
    let exits = r#"void _start(void) { __asm__("syscall" :: "a"(60), "D"(0)); __builtin_trap(); }"#;
    fs::write(shop.path("bare.c"), exits)?;
    // The first has notes to give up. The second has none, so its table moves.
    for (line, table_moves) in [
        ("g++ -static main.cpp", false),
        ("gcc -static -nostdlib -Wl,--build-id=none,-z,noseparate-code bare.c", true),
    ] {
        shop.tool(&format!("{line} -O1 -s -o plain"))?;
        shop.rewrite(&["--shuffle=1", "--verify"])?;
        assert_eq!(!readelf(&shop, "app", "-l")?.contains("starting at offset 64"), table_moves, "{line}");
        assert!(readelf(&shop, "app", "-S")?.contains(".symtab"), "{line}");
        shop.program("app").finish()?;
    }
    Ok(())
}

#[test]
fn a_pointer_to_the_unwind_tables_keeps_them_in_place() -> Result<()> {
    let shop = Workshop::new("held-frames", "x86_64", "gcc")?;
    let source = r#"
        extern const char __GNU_EH_FRAME_HDR[];
        const char *volatile header = __GNU_EH_FRAME_HDR;
        int main() { try { throw 1; } catch (int) {} return header[0] != 1; }"#;
    fs::write(shop.path("main.cpp"), source)?;
    let mut cc = compiler("gcc", "x86_64", true);
    cc.current_dir(&shop.folder).args(Host::Gnu.hosted());
    let ended =
        cc.args(["-O1", "main.cpp", "-o", "app", "-Wl,--hotlink-shuffle=1,--hotlink-verify"]).finish()?;
    assert_eq!(text(&ended.stderr), "");
    assert!(readelf(&shop, "app", "-SW")?.contains(".hotlink.old.eh_frame_hdr"));
    shop.program("app").finish().map(drop)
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
fn new_code_is_part_of_the_text_section() -> Result<()> {
    let shop = Workshop::new("text-section", "x86_64", "gcc")?;
    fs::write(shop.path("main.c"), "int main(void) {}")?;
    for host in Host::ALL {
        let mut cc = compiler("gcc", "x86_64", false);
        cc.current_dir(&shop.folder)
            .args(host.hosted())
            .args(["main.c", "-o", "app", "-Wl,--hotlink-shuffle=1"])
            .finish()?;
        let symbols = shop.tool("objdump -t app")?;
        let is_in_text =
            |name: &str| symbols.lines().any(|line| line.ends_with(name) && line.contains(" .text\t"));
        assert!(is_in_text(" main") && is_in_text(" main.stub"), "{host:?}: {symbols}");
    }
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
    let flags = ["-static", "-Xclang=-target-feature", "-Xclang=-relax", "-include", "large.h", "-Wl,-q"];
    shop.link("counts.cpp", "plain", &flags)?;
    // A file that is already linked gets its new code above the large variable.
    for goal in ["--instrument=prof", "--profile=prof"] {
        shop.rewrite(&[goal, "--report=report.json"])?;
        shop.program("app").succeed()?;
    }

    let report = shop.report()?;
    let is_far = |moved: &&serde_json::Value| moved["hot"]["address"].as_u64() > Some(8 << 20);
    let moved = report["moved"].as_array().context("a list")?;
    assert!(
        moved.iter().filter(is_far).filter(|moved| !moved["cold"].is_null()).count() > 5,
        "{}",
        report["functions"]
    );
    assert!(moved.iter().any(|moved| !is_far(&moved)));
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
