//! Code that hotlink has inlined is the callee's to debuggers and symbolizers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use object::{Object, ObjectSymbol};
use regex::Regex;

use crate::build::{Build, llvm, source};
use crate::support::{ARCHES, Run, command};
use crate::{compare, gdb};

const EVERY_PASS: [&str; 5] = [
    "--inline-small-functions",
    "--plt",
    "--tail-duplication",
    "--keep-nops=false",
    "--simplify-conditional-tail-calls",
];

fn inline(arch: &'static str, callers: &str, leaves: &str) -> Result<(Build, PathBuf)> {
    let [callers, leaves] = [(callers, " callers.c"), (leaves, " leaves.c")].map(|(line, name)| {
        let (compiler, flags) = line.split_at(line.find(' ').unwrap_or(line.len()));
        [compiler, name, flags].concat()
    });
    let build = Build::of_sources(arch, [&callers, &leaves])?;
    let output = build.shuffle(&EVERY_PASS)?;
    compare::check_entries(&build.plain, &output)?;
    Ok((build, output))
}

/// The number of the line that has some text.
pub fn line_of(file: &str, text: &str) -> String {
    let lines = fs::read_to_string(source(file)).expect("a source of these tests");
    format!("{file}:{}", 1 + lines.lines().position(|line| line.contains(text)).expect("the text is there"))
}

/// The inline stacks of the bytes of `work`, each as `inner file:line < outer file:line`.
pub fn stacks(program: &Path, mut symbolizer: std::process::Command) -> Result<BTreeSet<String>> {
    let bytes = fs::read(program)?;
    let file = object::File::parse(&*bytes)?;
    let parts = file.symbols().filter(|symbol| matches!(symbol.name(), Ok("work" | "work.cold")));
    let addresses = parts.flat_map(|part| part.address()..part.address() + part.size());
    let questions = program.with_extension("addresses");
    fs::write(&questions, addresses.map(|address| format!("{address:#x}\n")).collect::<String>())?;
    let answers = symbolizer.args(["-fip", "-e"]).arg(program).stdin(File::open(questions)?).succeed()?;
    let noise = Regex::new(r" at (\S*/)?| \(discriminator \d+\)|\.cold")?;
    let answers = answers.replace("\n (inlined by)", " <").replace(":?", ":0");
    Ok(answers
        .lines()
        .map(|line| noise.replace_all(line, " ").split_whitespace().collect::<Vec<_>>().join(" "))
        .collect())
}

/// Through a function that the compiler inlined into the caller, a tail call, and one that it inlined into the callee.
pub fn deepest_stack() -> String {
    let frames = [
        ("twice", "leaves.c", "half + 7"),
        ("scale", "leaves.c", "twice(excess)"),
        ("forward", "leaves.c", "return scale("),
        ("relay", "callers.c", "= forward("),
        ("work", "callers.c", "+= relay("),
    ];
    frames.map(|(function, file, text)| format!("{function} {}", line_of(file, text))).join(" < ")
}

fn expect_stack(program: &Path, symbolizer: std::process::Command, expected: &str) -> Result<()> {
    let found = stacks(program, symbolizer)?;
    ensure!(found.contains(expected), "{}: no {expected} in {found:#?}", program.display());
    Ok(())
}

/// Stops at each function and marked line, three times over. Returns the frames and values.
fn story(build: &Build, program: &Path) -> Result<Vec<String>> {
    let places = ["scale".into(), "forward".into(), line_of("leaves.c", "half + 7"), "report".into()];
    let mut script = String::from("set print entry-values no\nset filename-display basename\n");
    script.extend(places.iter().map(|place| format!("break {place}\n")));
    script += &"continue\nbacktrace full\n".repeat(14);
    let (of_interest, outer) = (Regex::new(r"^#|^ +\w+ = ")?, Regex::new(r"^#[1-9] +")?);
    Ok(gdb::run(build, program, &script)?
        .lines()
        .filter(|line| of_interest.is_match(line))
        .map(|line| outer.replace(line, "# ").into())
        .collect())
}

/// The frames must be those of the plain link, and each value too, unless one of the two does not know it.
/// Returns the lines with a value that only the plain link knows.
fn check_story(build: &Build, plain: &Path, inlined: &Path) -> Result<Vec<String>> {
    let (expected, mut found) = (story(build, plain)?, story(build, inlined)?);
    // gdb cannot make out the frames of clang's tail calls, until those are inlined.
    let of_tail_call = |line: &String| line.starts_with("# forward (") || line.starts_with("# announce (");
    found.retain(|line| !of_tail_call(line) || expected.iter().any(of_tail_call));
    ensure!(
        expected.iter().any(|line| line.contains("twice (half=16)")),
        "{}: {expected:#?}",
        plain.display()
    );
    let (value, mut lost) = (Regex::new(r"= ?(<optimized out>|-?\d+)")?, Vec::new());
    for (expected, found) in expected.iter().zip(&found) {
        let mut agree = value.replace_all(expected, "") == value.replace_all(found, "");
        for (old, new) in value.find_iter(expected).zip(value.find_iter(found)) {
            let [old_is_known, new_is_known] = [old, new].map(|value| !value.as_str().ends_with('>'));
            agree &= !(old_is_known && new_is_known) || old.as_str() == new.as_str();
            lost.extend((old_is_known && !new_is_known).then(|| expected.clone()));
        }
        ensure!(agree, "{}: {found} for {expected}", inlined.display());
    }
    ensure!(found.len() == expected.len(), "{}: {found:#?}", inlined.display());
    Ok(lost)
}

/// gcc leaves `given` in a register that its tail call overwrites. Every other value must be kept.
pub fn expect_values(build: &Build, inlined: &Path) -> Result<()> {
    let lost = check_story(build, &build.plain, inlined)?;
    ensure!(lost.iter().all(|line| line.contains("forward (given=")), "{}: {lost:#?}", inlined.display());
    Ok(())
}

#[test]
fn frames_and_values_are_those_of_the_plain_link() -> Result<()> {
    for arch in ARCHES {
        let (build, output) = inline(arch, "gcc", "gcc")?;
        expect_stack(&output, llvm("addr2line"), &deepest_stack())?;
        expect_values(&build, &output)?;
    }
    Ok(())
}

#[test]
fn gdb_can_still_call_the_callee() -> Result<()> {
    let (build, output) = inline("x86_64", "gcc", "gcc")?;
    let script = format!("break {}\ncontinue\nprint scale(3, 5)", line_of("callers.c", "sink == -77"));
    let printed = gdb::run(&build, &output, &script)?;
    assert!(printed.contains("$1 = 15\n"), "{printed}");
    Ok(())
}

#[test]
fn callee_of_another_compiler_or_version() -> Result<()> {
    for (callers, leaves) in
        [("gcc -gdwarf-4", "clang -gdwarf-5"), ("clang -gdwarf-5", "gcc -gdwarf-3"), ("gcc -gdwarf64", "gcc")]
    {
        let (build, output) = inline("x86_64", callers, leaves)?;
        expect_stack(&output, llvm("addr2line"), &deepest_stack())?;
        check_story(&build, &build.plain, &output)?;
    }
    Ok(())
}

#[test]
fn split_units_have_the_frames() -> Result<()> {
    let lines = [
        ("gcc -gsplit-dwarf -gdwarf-4", "clang -gsplit-dwarf"),
        ("clang -gsplit-dwarf", "gcc"),
        ("gcc", "gcc -gsplit-dwarf"),
    ];
    for (callers, leaves) in lines {
        expect_stack(&inline("x86_64", callers, leaves)?.1, llvm("addr2line"), &deepest_stack())?;
    }
    Ok(())
}

#[test]
fn only_one_side_has_dwarf() -> Result<()> {
    let frames = Regex::new(r"#0 +scale \(.*\n#1 +work \(.*\n#2 +main \(")?;
    let (in_work, in_scale) = (line_of("callers.c", "+= scale("), line_of("leaves.c", "sink = scaled"));
    for (callers, leaves, expected) in [
        ("gcc", "gcc -g0", format!("scale ??:0 < work {in_work}")),
        ("gcc -g0", "gcc", format!("scale {in_scale} < work <unknown>:0")),
        (
            "clang -gline-tables-only -fno-inline",
            "clang -gline-tables-only",
            format!("scale {in_scale} < work {in_work}"),
        ),
    ] {
        let (build, output) = inline("x86_64", callers, leaves)?;
        expect_stack(&output, llvm("addr2line"), &expected)?;
        let printed = gdb::run(&build, &output, "break scale\ncontinue\nbacktrace")?;
        assert!(frames.is_match(&printed), "{printed}");
    }
    Ok(())
}

#[test]
fn indexes_of_names_lead_to_the_copies() -> Result<()> {
    let offsets = Regex::new(r"unit_offset = 0x(\w+)|(?m)^0x(\w+) ")?;
    for line in ["gcc -ggnu-pubnames -Wl,--gdb-index", "clang -gpubnames -gdwarf-aranges"] {
        let (build, output) = inline("x86_64", line, line)?;
        let printed = command("gdb-multiarch")
            .args(["-nx", "-batch", "-ex", "break announce"])
            .arg(&output)
            .succeed()?;
        assert!(printed.contains(" locations)"), "{line}: {printed}");
        // Of gcc's tables of public names, each entry must have the name that it is listed under.
        let names = |file: &Path| -> Result<Vec<String>> {
            let listing = llvm("dwarfdump").arg("--debug-gnu-pubnames").arg(file).succeed()?;
            let entries = llvm("dwarfdump").arg("--debug-info").arg(file).succeed()?;
            let (mut unit, mut found) = (0, Vec::new());
            for part in offsets.captures_iter(&listing) {
                let number = |group| {
                    part.get(group).map(|digits| u64::from_str_radix(digits.as_str(), 16)).transpose()
                };
                unit = number(1)?.unwrap_or(unit);
                let Some(offset) = number(2)? else { continue };
                let entry = entries.split_once(&format!("{:#010x}:", unit + offset)).unwrap_or_default().1;
                found.push(entry.split_whitespace().next().unwrap_or_default().into());
            }
            Ok(found)
        };
        assert_eq!(names(&output)?, names(&build.plain)?);
    }
    Ok(())
}

#[test]
fn a_branch_that_makes_a_tail_call_has_its_call_site() -> Result<()> {
    let build = Build::of_sources("x86_64", ["gcc branches.c", "gcc branches.c -DOTHER_UNIT"])?;
    let output = build.shuffle(&["--simplify-conditional-tail-calls"])?;
    let code = llvm("objdump").arg("--disassemble-symbols=choose,choose.cold").arg(&output).succeed()?;
    assert!(Regex::new(r"\tj[^m]\w*\t\w+ <other>")?.is_match(&code), "{code}");
    let printed = gdb::run(&build, &output, "break other\ncontinue\nbacktrace")?;
    assert!(
        Regex::new(r"#0 +other \(value=(value@entry=)?42\).*\n#1 +choose \(.*\n#2 +main \(")?
            .is_match(&printed),
        "{printed}"
    );
    Ok(())
}
