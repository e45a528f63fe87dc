//! lld puts the hot functions side by side, and their new code takes their place.

use std::fmt::Write;
use std::process::Command;

use anyhow::{Context, Result};
use object::{Object, ObjectSection, ObjectSymbol};

use crate::project::{Project, assert_mentions, section_names};
use crate::support::{self, Host, Run};

const RECLAIMED: &str = ".hotlink.reclaimed";

fn compile(project: &Project, name: &str, source: &str, flags: &[&str]) -> Result<()> {
    project.write(name, source)?;
    project.cc().args(["-O2", "-fno-inline", "-fPIC", "-c", name]).args(flags).finish().map(drop)
}

fn link(project: &Project, host: Host, objects: &[&str]) -> Command {
    let mut cc = project.cc();
    cc.args(host.hosted()).args(objects).args([
        "-o",
        "app",
        "-Wl,--hotlink-profile=app.fdata,--hotlink-verify",
    ]);
    cc
}

fn run(project: &Project) -> Result<String> {
    support::target_program(project.arch, &project.path("app")).succeed()
}

fn has_reclaimed(project: &Project) -> Result<bool> {
    Ok(section_names(&project.path("app"))?.iter().any(|name| name == RECLAIMED))
}

fn new_code_size(project: &Project) -> Result<u64> {
    let bytes = project.read("app")?;
    Ok(object::File::parse(&*bytes)?.section_by_name(".text.hotlink").context("not rewritten")?.size())
}

/// Every other function runs.
fn large_project(name: &str) -> Result<Project> {
    let project = Project::for_arch(name, "x86_64")?;
    let (mut source, mut calls, mut profile) =
        (String::from("#include <stdio.h>\n"), String::new(), String::new());
    for number in 1000..2100 {
        writeln!(source, "unsigned hot{number}(unsigned x) {{ return x * {number} ^ x >> 7; }}")?;
        writeln!(source, "unsigned cold{number}(unsigned x) {{ return x + {number}; }}")?;
        writeln!(calls, "x = hot{number}(x);")?;
        writeln!(profile, "0 [unknown] 0 1 _Z7hot{number}j 0 0 1")?;
    }
    write!(source, "int main(int count, char **) {{ unsigned x = count; {calls} printf(\"%u\", x); }}")?;
    project.write("app.fdata", profile)?;
    compile(&project, "large.cpp", &source, &["-ffunction-sections"]).map(|()| project)
}

#[test]
fn a_large_program_hardly_grows() -> Result<()> {
    let project = large_project("gathered")?;
    for &host in Host::ALL {
        link(&project, host, &["large.o"]).arg("-Wl,--hotlink-use-old-text=false").finish()?;
        let (expected, all) = (run(&project)?, new_code_size(&project)?);
        assert!(!has_reclaimed(&project)?);

        let messages = link(&project, host, &["large.o"]).arg("-Wl,--dependency-file=app.d").finish()?.stderr;
        assert_eq!((run(&project)?, support::text(&messages)), (expected, String::new()));
        let is_lld = matches!(host, Host::Lld | Host::BuiltInLld);
        assert_eq!(new_code_size(&project)? < all / 10, is_lld, "{host:?}");
        project.write("Makefile", "include app.d\napp:\n\t@echo relink\n")?;
        assert_mentions(&project.command("make").arg("app").succeed()?, &["up to date"]);
        assert!(!support::text(&project.read("app.d")?).contains("hotlink-order"));
    }

    project.write("order", "_Z8cold2000j\n")?;
    project.write("script", "SECTIONS { .stored : { QUAD(_Z7hot1500j) } } INSERT AFTER .rodata;")?;
    let scripts = ["script", "-Wl,--default-script=script", "-Wl,-T,script,--hotlink-use-old-text"];
    for other_wish in ["-Wl,--symbol-ordering-file=order", "-Wl,--hotlink-hugify"].iter().chain(&scripts) {
        link(&project, Host::Lld, &["large.o"]).arg(other_wish).finish()?;
        assert!(!has_reclaimed(&project)?, "{other_wish}");
    }

    let mut piped = project.command("bash");
    let line = r#"x86_64-linux-gnu-gcc "$@" large.o -o app -Wl,--hotlink-profile=<(cat app.fdata)"#;
    piped.args(["-c", line, "-"]).args(Host::Lld.hosted()).finish()?;
    assert!(new_code_size(&project)? > 0 && !has_reclaimed(&project)?);
    Ok(())
}

#[test]
fn namesakes_keep_their_numbers() -> Result<()> {
    let project = Project::for_arch("gathered-namesakes", "x86_64")?;
    let first = "static int step(int x) { return x - 1; } int busy(int); int main(int n, char **) { return busy(step(n)); }";
    let second =
        "static int step(int x) { return x * x * x * x / (x + 3) % 99; } int busy(int x) { return step(x); }";
    compile(&project, "first.cpp", first, &[])?;
    compile(&project, "second.cpp", second, &[])?;
    // `busy` takes the second file's code to the front.
    project.write("app.fdata", "0 [unknown] 0 1 _Z4busyi 0 0 1\n0 [unknown] 0 1 _ZL4stepi/2 0 0 1\n")?;
    let options = "-Wl,--hotlink-use-old-text,--hotlink-report=report.json";
    link(&project, Host::Lld, &["first.o", "second.o"]).arg(options).finish()?;
    run(&project)?;

    let object = project.read("second.o")?;
    let size = object::File::parse(&*object)?.symbol_by_name("_ZL4stepi").context("no step")?.size();
    let report = support::read_report(&project.path("report.json"))?;
    let moved = report["moved"].as_array().context("no list")?;
    assert_eq!(
        moved.iter().find(|function| function["name"] == "_ZL4stepi").context("no step")?["size"],
        size
    );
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
    let project = Project::for_arch("gathered-stubs", "x86_64")?;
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
