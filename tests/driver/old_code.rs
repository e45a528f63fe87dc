//! New code takes the place of old code, so that a file hardly grows.

use std::fmt::Write;

use anyhow::{Context, Result};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol};
use serde_json::Value;

use crate::project::{Project, assert_mentions, section_names};
use crate::support::{self, Host, Run};

const RECLAIMED: &str = ".hotlink.reclaimed";

fn compile(project: &Project, name: &str, source: &str, flags: &[&str]) -> Result<()> {
    project.write(name, source)?;
    project.cc().args(["-O2", "-fno-inline", "-fPIC", "-c", name]).args(flags).finish().map(drop)
}

fn run(project: &Project, name: &str, arguments: &[&str]) -> Result<String> {
    support::target_program(project.arch, &project.path(name))
        .args(arguments)
        .current_dir(project.path(""))
        .succeed()
}

fn has_reclaimed(project: &Project) -> Result<bool> {
    Ok(section_names(&project.path("app"))?.iter().any(|name| name == RECLAIMED))
}

/// The bytes of code that the file has gained.
fn added_code(project: &Project) -> Result<u64> {
    let bytes = project.read("app")?;
    let file = object::File::parse(&*bytes)?;
    let section = file.section_by_name(".text.hotlink").context("not rewritten")?;
    let start = file.symbol_by_name("__hotlink_code").map_or(section.address(), |symbol| symbol.address());
    Ok(section.address() + section.size() - start
        + file.section_by_name(".text.hotlink.more").map_or(0, |more| more.size()))
}

/// One C file without a section for each function. Every other function runs, and a few of those do nearly all the work.
/// An argument makes the rest of the code run too.
fn scattered_program(name: &str, arch: &'static str) -> Result<Project> {
    let project = Project::for_arch(name, arch)?;
    let (mut source, mut calls) =
        (String::from("#include <stdio.h>\nvolatile unsigned seen[8], rare;\n"), String::new());
    for number in 100..260 {
        let work =
            |steps| (0..steps).map(|step| format!("seen[{}] += x ^ {number};", step % 8)).collect::<String>();
        writeln!(source, "unsigned cold{number}(unsigned x) {{ {} return x + 1; }}", work(1 + number % 5))?;
        let rare = format!("{} x = cold{number}(x);", work(1 + number % 7));
        let usual = work(2 + number % 3);
        writeln!(
            source,
            "unsigned hot{number}(unsigned x) {{ if (rare) {{ {rare} }} {usual} return x * {number} + 1; }}"
        )?;
        let times = if number % 16 == 0 { 20000 } else { 1 };
        writeln!(calls, "for (int i = 0; i < {times}; i++) x = hot{number}(x);")?;
    }
    write!(
        source,
        "int main(int n, char **v) {{ unsigned x = rare = n - 1; {calls} printf(\"%u\", x + seen[1]); }}"
    )?;
    compile(&project, "scattered.c", &source, &["-O1"]).map(|()| project)
}

fn link(project: &Project, host: Host, options: &str) -> Result<()> {
    let options = options.split(' ').map(|option| format!("-Wl,--hotlink-{option}"));
    let messages =
        project.cc().args(host.hosted()).args(["scattered.o", "-o", "app"]).args(options).finish()?.stderr;
    assert_eq!(support::text(&messages), "");
    Ok(())
}

/// Trains, and returns what the program prints with and without an argument.
fn train(project: &Project, host: Host) -> Result<[String; 2]> {
    link(project, host, &format!("instrument={}", host.name()))?;
    let usual = run(project, "app", &[])?;
    project.cc().args(["scattered.o", "-Wl,-q", "-o", "plain"]).finish()?;
    Ok([usual, run(project, "plain", &["rare"])?])
}

fn outputs(project: &Project) -> Result<[String; 2]> {
    Ok([run(project, "app", &[])?, run(project, "app", &["rare"])?])
}

/// The address and size of the hot and of the cold part of each function that ran.
fn parts(report: &Value) -> Vec<[Option<(u64, u64)>; 2]> {
    let ran = report["moved"].as_array().into_iter().flatten().filter(|moved| moved["weight"] != 0);
    let extent = |part: &Value| part["address"].as_u64().zip(part["size"].as_u64());
    ran.map(|moved| [extent(&moved["hot"]), extent(&moved["cold"])]).collect()
}

#[test]
fn hot_code_takes_the_place_of_old_code_with_every_linker() -> Result<()> {
    let others = [Host::Lld, Host::Gnu];
    for (arch, hosts) in [("x86_64", Host::ALL), ("aarch64", &others), ("riscv64", &others)] {
        let project = scattered_program("old-code", arch)?;
        for &host in hosts {
            let expected = train(&project, host)?;
            link(&project, host, &format!("profile={} report=report.json verify", host.name()))?;
            assert_eq!(outputs(&project)?, expected, "{arch} {host:?}");

            // The two links had rooms of different sizes.
            let report = support::read_report(&project.path("report.json"))?;
            assert_eq!(report["profile"]["exact_percent"], 100.0, "{arch} {host:?}");
            let parts = parts(&report);
            let hot = || parts.iter().filter_map(|[hot, _]| *hot);
            let size: u64 = hot().map(|(_, size)| size).sum();
            assert!(added_code(&project)? < size / 3, "{arch} {host:?}: {} of {size}", added_code(&project)?);
            // Of the row, only `main` is large enough to lie apart.
            let mut starts: Vec<u64> =
                hot().filter(|&(_, size)| size < 1000).map(|(start, _)| start).collect();
            starts.sort_unstable();
            assert!(
                starts.len() > 160 && starts[starts.len() - 10] - starts[0] < size + size / 4,
                "{arch} {host:?}"
            );
            let split: Vec<_> = parts.iter().filter_map(|&[hot, cold]| hot.zip(cold)).collect();
            assert!(split.len() > 150 && split.iter().all(|(hot, cold)| hot < cold), "{arch} {host:?}");
        }
    }
    Ok(())
}

#[test]
fn a_large_aarch64_program_saves_unwind_entries_and_padding() -> Result<()> {
    let project = Project::for_arch("savings", "aarch64")?;
    let source = r#"
        #include <stdio.h>
        volatile unsigned seen, rare;
        #define WORK(count) __asm__ volatile(".rept " #count "\nadd %w0, %w0, 1\n.endr" : "+r"(x))
        unsigned bulk(unsigned x) { WORK(17000); return x; }
        unsigned slight(unsigned x) { if (rare) { WORK(4); seen = x; } return x + 1; }
        unsigned ample(unsigned x) { if (rare) { WORK(100); seen = x; } return x + 2; }
        int main(int n, char **v) { rare = n - 1; printf("%u", ample(slight(bulk(n)))); }"#;
    compile(&project, "scattered.c", source, &["-O1"])?;
    let expected = train(&project, Host::Lld)?;
    link(&project, Host::Lld, &format!("profile={} verify", Host::Lld.name()))?;

    let bytes = project.read("app")?;
    let file = object::File::parse(&*bytes)?;
    assert!(file.symbol_by_name("ample.cold").is_some() && file.symbol_by_name("slight.cold").is_none());
    let address = |name| file.section_by_name(name).map(|section| section.address()).context(name);
    assert!(address(".eh_frame_hdr")? < address(".text")? && address(".text")? < address(".eh_frame")?);
    assert_eq!(project.command("aarch64-linux-gnu-strip").arg("app").finish()?.stderr, b"");
    assert_eq!(outputs(&project)?, expected);
    Ok(())
}

/// mold 2 leaves such relocations for merged constants.
#[test]
fn a_relocation_without_a_symbol_does_not_hold_the_unwind_tables_in_place() -> Result<()> {
    let project = Project::for_arch("nameless", "x86_64")?;
    project.link_plainly(Host::Lld).arg("-Wl,-q").finish()?;
    let mut bytes = project.read("app")?;
    let table =
        object::File::parse(&*bytes)?.section_by_name(".rela.text").and_then(|table| table.file_range());
    let (start, size) = table.context("no relocations")?;
    let records = bytes[start as usize..][..size as usize].chunks_mut(24);
    let relative = records.filter(|record| u32::from(record[8]) == object::elf::R_X86_64_PC32.0);
    assert!(relative.map(|record| record[12..].fill(0)).count() > 0);
    project.write("app", bytes)?;

    project.hotlink().args(["rewrite", "app", "-o", "app", "--profile=app.fdata", "--verify"]).succeed()?;
    assert!(!section_names(&project.path("app"))?.contains(&".hotlink.old.eh_frame".into()));
    project.expect_rewritten("app")
}

#[test]
fn where_stubs_must_stay_only_the_hottest_code_is_new() -> Result<()> {
    let project = scattered_program("old-code-holes", "x86_64")?;
    let expected = train(&project, Host::Gnu)?;
    let options = ["--profile=ld", "--report=report.json", "--verify"];
    project.hotlink().args(["rewrite", "plain", "-o", "app"]).args(options).finish()?;
    assert_eq!(outputs(&project)?, expected);
    let parts = parts(&support::read_report(&project.path("report.json"))?);
    let size: u64 = parts.iter().flatten().flatten().map(|(_, size)| size).sum();
    assert!(
        !has_reclaimed(&project)? && added_code(&project)? < size / 2,
        "{} of {size}",
        added_code(&project)?
    );
    assert!(parts.iter().all(|&[hot, cold]| cold.is_none() || hot < cold));

    project.write("script", "SECTIONS { .stored : { QUAD(hot150) } } INSERT AFTER .rodata;")?;
    for wish in ["script", "-Wl,--hotlink-use-old-text=false", "-Wl,-T,script,--hotlink-use-old-text"] {
        let line = ["scattered.o", "-o", "app", "-Wl,--hotlink-profile=ld", wish];
        project.cc().args(Host::Lld.hosted()).args(line).finish()?;
        assert!(!has_reclaimed(&project)?, "{wish}");
    }
    Ok(())
}

#[test]
fn hot_code_on_huge_pages_stays_in_the_text_segment() -> Result<()> {
    const HUGE_PAGE: u64 = 2 << 20;
    let project = scattered_program("old-code-huge", "x86_64")?;
    let expected = train(&project, Host::Lld)?;
    // With these, the program's own code lies on a whole huge page of the text.
    let filler = |name: &str, size| {
        format!(".type {name}, @function; {name}: ret; .size {name}, 1; .skip {size}, 0xcc")
    };
    let stack = "\n.section .note.GNU-stack\n";
    compile(&project, "before.s", &(filler("before", HUGE_PAGE) + stack), &[])?;
    compile(&project, "after.s", &(filler("after", HUGE_PAGE) + stack), &[])?;
    let options = "-Wl,--hotlink-profile=lld,--hotlink-hugify,--hotlink-verify,--hotlink-report=report.json";
    for (objects, is_in_old_code) in
        [(&["before.o", "scattered.o", "after.o"][..], true), (&["scattered.o"], false)]
    {
        project.cc().args(Host::Lld.hosted()).args(objects).args(["-o", "app", options]).finish()?;
        assert_eq!(outputs(&project)?, expected);
        assert_eq!(added_code(&project)? < 16 << 10, is_in_old_code);

        // Lukewarm functions may lie in holes elsewhere.
        let bytes = project.read("app")?;
        let file = object::File::parse(&*bytes)?;
        let page = file.symbol_by_name("main").context("no hot function")?.address() / HUGE_PAGE * HUGE_PAGE;
        let holds_page = |load: &object::Segment| {
            load.address() <= page && page + HUGE_PAGE <= load.address() + load.size()
        };
        let load = file.segments().find(holds_page).context("the page is not mapped whole")?;
        assert_eq!((load.align(), (load.address() - load.file_range().0) % HUGE_PAGE), (HUGE_PAGE, 0));
        assert!(file.section_by_name(".text.hotlink.more").is_none());
    }
    Ok(())
}

#[test]
fn a_folder_tells_programs_with_the_same_names_apart() -> Result<()> {
    let project = Project::for_arch("old-code-folder", "x86_64")?;
    for (name, count) in [("few", 1000), ("many", 9000)] {
        let source =
            format!("volatile int sink; int main(void) {{ for (int i = 0; i < {count}; i++) sink++; }}");
        compile(&project, &format!("{name}.c"), &source, &[])?;
        let line = [&format!("{name}.o"), "-o", name, "-Wl,--hotlink-instrument=prof"];
        project.cc().args(Host::Lld.hosted()).args(line).finish()?;
        run(&project, name, &[])?;
    }
    for (name, count) in [("few", 1000), ("many", 9000)] {
        let line =
            [&format!("{name}.o"), "-o", name, "-Wl,--hotlink-profile=prof,--hotlink-report=report.json"];
        project.cc().args(Host::Lld.hosted()).args(line).finish()?;
        let weight = support::read_report(&project.path("report.json"))?["profile"]["weight"].as_u64();
        assert!(weight.is_some_and(|weight| (count..count + 100).contains(&weight)), "{name}: {weight:?}");
    }
    Ok(())
}

#[test]
fn a_function_whose_place_a_script_stored_keeps_its_stub() -> Result<()> {
    let project = Project::for_arch("old-code-script", "x86_64")?;
    let source = r#"
        int spacer(void) { return 0; }
        int stored(void) { return 1; }
        int measured(void) { return 2; }
        int unnamed(void) { return 4; }
        extern struct __attribute__((packed)) { char tag; int (*address)(void); int distance; } table;
        int main(void) {
          int (*other)(void) = (void *)((char *)&table.distance + table.distance);
          return table.address() + other() + unnamed() != 7;
        }"#;
    compile(&project, "main.c", source, &["-fno-ipa-pure-const", "-w"])?;
    let words = "table = .; BYTE(1) QUAD(stored) LONG(ABSOLUTE(measured) - ABSOLUTE(.))";
    project.write("script", format!("SECTIONS {{ .stored : {{ {words} }} }} INSERT AFTER .rodata;"))?;
    project.cc().args(["main.o", "-no-pie", "-Wl,-q,-T,script", "-o", "plain"]).finish()?;
    project.hotlink().args(["rewrite", "plain", "-o", "app", "--shuffle=1", "--use-old-text"]).finish()?;
    run(&project, "app", &[])?;
    let bytes = project.read("app")?;
    let file = object::File::parse(&*bytes)?;
    let has_stub = |name| file.symbol_by_name(&format!("{name}.stub")).is_some();
    assert_eq!(["stored", "measured", "unnamed"].map(has_stub), [true, true, false]);
    Ok(())
}

/// Most of these have a user that cannot follow them.
const NEEDS_STUBS: &str = r"
    .macro function name
    .balign 16, 0xcc
    .globl \name
    .type \name, @function
    .size \name, 6
    \name: mov $1, %eax
    ret
    .endm
    .balign 16, 0xcc
    .type in_table, @function
    .size in_table, 3
    in_table: xor %eax, %eax
    ret
    function spacer
    function as_seen_from_the_entry
    .skip 70000, 0xcc
    function far_from_the_table
    function in_distance
    function after_short_jump
    .type short_jump, @function
    .size short_jump, 2
    short_jump: jmp .Lnear
    .set .Lnear, after_short_jump
    function from_no_function
    function before_padding
    padding: nop
    .type after_padding, @function
    .size after_padding, 6
    after_padding: mov $1, %eax
    ret
    .type short_of_return, @function
    .size short_of_return, 5
    short_of_return: call spacer
    .type after_call, @function
    .size after_call, 6
    after_call: mov $1, %eax
    ret
    function before_hidden
    .balign 16, 0xcc
    .Lhidden: function hidden
    .type misread, @function
    .size misread, 15
    misread: lea table(%rip), %rax
    .byte 0xb0
    call .Lhidden
    .byte 0x06, 0xc3
    .type short_of_patience, @function
    .size short_of_patience, 5
    short_of_patience: call abort@PLT
    .type split.cold, @function
    .size split.cold, 7
    split.cold: xor %eax, %eax
    {disp32} jmp .Lback
    .globl split
    .type split, @function
    .size split, 9
    split: test %edi, %edi
    {disp32} jz split.cold
    .Lback: ret
    function separator
    function unbound
    function last
    .section .text.bare
    .globl bare
    bare: jmp from_no_function
    .section .rodata
    .globl distance
    distance: .long in_distance - .
    table: .rept 8
    .long spacer - table
    .endr
    .long in_table - table
    .data
    .quad padding
    .section .note.GNU-stack
";

#[test]
fn an_entry_that_is_still_needed_keeps_its_stub() -> Result<()> {
    let project = Project::for_arch("old-code-stubs", "x86_64")?;
    compile(&project, "users.s", NEEDS_STUBS, &[])?;
    compile(&project, "main.c", "int main(void) {}", &[])?;
    project.cc().args(["main.o", "users.o", "-Wl,-q", "-o", "plain"]).finish()?;
    project
        .hotlink()
        .args(["rewrite", "plain", "-o", "app", "--shuffle=1", "--use-old-text", "--skip=^short", "--verify"])
        .finish()?;

    let (plain, output) = (project.read("plain")?, project.read("app")?);
    let (plain, output) = (object::File::parse(&*plain)?, object::File::parse(&*output)?);
    assert!(output.symbol_by_name("unbound.stub").is_none());
    let listed = output.section_by_name(RECLAIMED).context("nothing was reclaimed")?.data()?;
    assert!(output.symbol_by_name("hidden.stub").is_some());
    // A cold fragment has no stub, but what may run on into it meets a trap.
    let fragment = plain.symbol_by_name("split.cold").context("no fragment")?.address();
    assert!(listed.as_chunks::<8>().0.iter().any(|&bound| u64::from_le_bytes(bound) == fragment + 1));
    for name in
        ["in_distance", "in_table", "after_short_jump", "from_no_function", "after_padding", "after_call"]
    {
        let stub =
            output.symbol_by_name(&format!("{name}.stub")).with_context(|| format!("{name} has no stub"))?;
        assert_eq!(Some(stub.address()), plain.symbol_by_name(name).map(|symbol| symbol.address()));

        // The verifier knows of these users too, whatever the output says that it has reclaimed.
        let (text, mut damaged) = (output.section_by_name(".text").context("no code")?, project.read("app")?);
        damaged[(text.file_range().context("no bytes")?.0 + stub.address() - text.address()) as usize] = 0xcc;
        project.write("damaged", damaged)?;
        let mut stretches: Vec<_> =
            listed.as_chunks::<8>().0.iter().map(|&bound| u64::from_le_bytes(bound)).collect();
        stretches.extend([stub.address(), stub.address() + 6]);
        stretches.sort_unstable();
        project.write("all", stretches.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>())?;
        project
            .command("llvm-objcopy-22")
            .args([&format!("--update-section={RECLAIMED}=all"), "damaged"])
            .finish()?;
        assert_mentions(&project.hotlink().args(["verify", "plain", "damaged"]).fail()?, &[name]);
    }
    Ok(())
}
