//! gdb tells the same story in a shuffled program as in the plain link.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use regex::Regex;

use crate::build::{Build, source};
use crate::support::{ARCHES, COMPILERS, Host, Run, command, command_with_limit};

pub fn run(build: &Build, program: &Path, script: &str) -> Result<String> {
    let (mut start, mut qemu) = ("starti".to_string(), None);
    if build.arch != std::env::consts::ARCH {
        let (root, socket) = (format!("/usr/{}-linux-gnu", build.arch), build.folder.join("socket"));
        let _ = fs::remove_file(&socket);
        let mut emulator = command_with_limit(format!("qemu-{}", build.arch), 60);
        emulator
            .current_dir(&build.folder)
            .env("QEMU_CPU", if build.arch == "aarch64" { "cortex-a72" } else { "any" });
        let child = qemu.insert(
            emulator
                .args(["-L", &root, "-g", "socket"])
                .arg(program)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?,
        );
        while !socket.exists() && child.try_wait()?.is_none() {
            std::thread::sleep(Duration::from_millis(20));
        }
        start = format!("set sysroot {root}\ntarget remote ./socket");
    }
    let settings =
        "set width 0\nset print frame-arguments all\nset print address off\nset auto-solib-add off";
    fs::write(build.folder.join("script"), format!("{settings}\n{start}\necho START\\n\n{script}\nkill\n"))?;
    let mut gdb = command("gdb-multiarch");
    let printed =
        gdb.current_dir(&build.folder).args(["-nx", "-batch", "-x", "script"]).arg(program).succeed();
    qemu.map(|mut qemu| qemu.wait()).transpose()?;
    Ok(printed?.split_once("START\n").unwrap_or_default().1.into())
}

/// Stops in `walk` by name and then at each marked line. Returns the frames and values, and each stop's symbol.
fn story(build: &Build, program: &Path) -> Result<(Vec<String>, Vec<String>)> {
    let text = fs::read_to_string(source("scopes.c"))?;
    let marked: Vec<_> = (1..).zip(text.lines()).filter(|(_, line)| line.ends_with("// stop")).collect();
    let mut script = String::from("tbreak walk\n");
    script.extend(marked.iter().map(|(number, _)| format!("tbreak scopes.c:{number}\n")));
    script += &"continue\necho stop\\n\ninfo symbol $pc\nbacktrace full\n".repeat(1 + marked.len());
    let printed = run(build, program, &script)?;
    let of_interest = Regex::new(r"^#|^ +\w+ = ")?;
    let frames = printed.lines().filter(|line| of_interest.is_match(line));
    let symbols = printed.lines().filter(|line| line.contains(" in section "));
    // A variable that is not set yet may hold a stale address.
    let stale = Regex::new(r"\d{9,}")?;
    Ok((
        frames.map(|line| stale.replace_all(line, "stale").into()).collect(),
        symbols.map(String::from).collect(),
    ))
}

/// Returns the symbols that the shuffled program stopped in.
pub fn check(build: &Build, plain: &Path, shuffled: &Path) -> Result<Vec<String>> {
    let ((expected, _), (found, symbols)) = (story(build, plain)?, story(build, shuffled)?);
    ensure!(
        expected.iter().any(|line| line.contains("classify (kind=")),
        "{}: {expected:#?}",
        plain.display()
    );
    let difference = expected.iter().zip(&found).find(|(expected, found)| expected != found);
    ensure!(found == expected, "{}: {difference:#?}", shuffled.display());
    Ok(symbols)
}

#[test]
fn stops_and_values_in_hot_and_cold_code() -> Result<()> {
    for arch in ARCHES {
        let mut symbols = Vec::new();
        for (compiler, flags) in COMPILERS.into_iter().zip(["-Og", "-O0 -gdwarf-4"]) {
            let build = Build::new(arch, Host::Lld, &format!("{compiler} scopes.c {flags}"))?;
            symbols.extend(check(&build, &build.plain, &build.shuffle(&[])?)?);
        }
        let is_cold = |symbol: &String| symbol.contains("[cold]");
        assert!(symbols.iter().any(is_cold), "{arch}: {symbols:?}");
        assert!(
            symbols.iter().any(|symbol| symbol.contains(".text.hotlink") && !is_cold(symbol)),
            "{arch}: {symbols:?}"
        );
    }
    Ok(())
}

#[test]
fn optimized_code() -> Result<()> {
    for line in ["gcc scopes.c -gdwarf-4", "clang scopes.c -gdwarf-5"] {
        let build = Build::new("x86_64", Host::Lld, line)?;
        check(&build, &build.plain, &build.shuffle(&[])?)?;
    }
    Ok(())
}

#[test]
fn code_that_takes_the_place_of_other_code() -> Result<()> {
    for line in ["gcc scopes.c -Og", "clang scopes.c -ffunction-sections"] {
        let build = Build::new("x86_64", Host::Lld, line)?;
        let shuffled = build.shuffle(&["--use-old-text"])?;
        crate::compare::check(&build.plain, &shuffled)?;
        let symbols = check(&build, &build.plain, &shuffled)?;
        assert!(
            symbols.iter().any(|symbol| symbol.contains(" .text of ") && !symbol.contains("cold")),
            "{symbols:?}"
        );
    }
    Ok(())
}

#[test]
fn backtrace_from_a_stub() -> Result<()> {
    for arch in ARCHES {
        let build = Build::new(arch, Host::Lld, "clang scopes.c")?;
        let script = "break *classify\ncontinue\nset $pc = &'classify.stub'\ninfo symbol $pc\nbacktrace\n";
        let printed = run(&build, &build.shuffle(&[])?, script)?;
        let frames = r"classify.stub.? in .*\n#0 +classify \(.*scopes.c:\d+\n#1 +walk \(.*\n#2 +main \(";
        assert!(Regex::new(frames)?.is_match(&printed), "{arch}: {printed}");
    }
    Ok(())
}

#[test]
fn unwinds_with_debug_frame_alone() -> Result<()> {
    for (arch, compiler) in ARCHES.into_iter().zip(["clang", "gcc", "gcc"]) {
        let flags = "-Og -fomit-frame-pointer -fno-asynchronous-unwind-tables -fno-unwind-tables";
        let build = Build::new(arch, Host::Lld, &format!("{compiler} scopes.c {flags}"))?;
        assert!(command("readelf").arg("-S").arg(&build.plain).succeed()?.contains(".debug_frame"));
        check(&build, &build.plain, &build.shuffle(&[])?)?;
    }
    Ok(())
}

#[test]
fn indexes_and_macros() -> Result<()> {
    for line in [
        "gcc scopes.c -Og -g3 -ggnu-pubnames -Wl,--gdb-index",
        "clang scopes.c -O0 -fdebug-macro -gdwarf-aranges",
    ] {
        let build = Build::new("x86_64", Host::Lld, line)?;
        let shuffled = build.shuffle(&[])?;
        check(&build, &build.plain, &shuffled)?;
        // Nothing has made gdb read the unit, so it must find that by address.
        let symbols = command("nm").arg(&shuffled).succeed()?;
        let address = symbols.lines().find_map(|line| line.strip_suffix(" T other")).unwrap();
        let questions = ["-ex", &format!("list *0x{address}"), "-ex", "info macro LIMIT"];
        let printed =
            command("gdb-multiarch").args(["-nx", "-batch"]).args(questions).arg(&shuffled).succeed()?;
        assert!(
            printed.contains("is in other (") && printed.contains("other.c:2\n#define LIMIT 17"),
            "{printed}"
        );
    }
    Ok(())
}

#[test]
fn separate_debug_file() -> Result<()> {
    let build = Build::new("x86_64", Host::Lld, "gcc scopes.c -Og")?;
    let (mut link, shuffled) = (build.compile("gcc scopes.c -Og")?, build.folder.join("shuffled"));
    link.args(Host::Lld.hosted()).args(["-Wl,--hotlink-shuffle=1", "-o", "shuffled"]).finish()?;
    for line in [
        "objcopy --only-keep-debug shuffled kept",
        "strip shuffled",
        "objcopy --add-gnu-debuglink=kept shuffled",
    ] {
        let words: Vec<_> = line.split(' ').collect();
        assert_eq!(command(words[0]).args(&words[1..]).current_dir(&build.folder).finish()?.stderr, b"");
    }
    check(&build, &build.plain, &shuffled).map(drop)
}
