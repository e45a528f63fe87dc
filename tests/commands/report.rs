use std::fmt::Write;

use anyhow::Result;
use serde_json::Value;

use crate::folder::Folder;
use crate::support::{Host, Run, read_report};

const FUNCTIONS: usize = 3600;

/// One function in three is hot, and they have 1.1 MiB together.
fn scattered(name: &str) -> Result<Folder> {
    let folder = Folder::new(name)?;
    let mut source = String::from(".section .note.GNU-stack,\"\"\n.text\n.globl main\nmain: jmp puts@PLT\n");
    for number in 0..FUNCTIONS {
        let (name, size) = (name_of(number), if number % 3 == 0 { 96 } else { 150 + number % 100 });
        writeln!(source, ".section .text.{name},\"ax\"\n.globl {name}\n.type {name},@function\n.p2align 4")?;
        let body = format!(".rept {size}\nmovabs $1, %rax\n.endr");
        writeln!(source, "{name}: .cfi_startproc\n{body}\nret\n.cfi_endproc\n.size {name}, . - {name}")?;
    }
    folder.write("app.s", &source)?;
    folder.shell("x86_64-linux-gnu-gcc -c app.s").finish()?;
    Ok(folder)
}

fn name_of(number: usize) -> String {
    format!("f{number}")
}

fn entered(name: &str, count: u64) -> String {
    format!("0 [unknown] 0 1 {name} 0 0 {count}\n")
}

fn link(folder: &Folder, host: Host, profile: &str, options: &str) -> Result<Value> {
    folder.write("app.fdata", profile)?;
    let (host, always) =
        (host.hosted().join(" "), "--hotlink-profile=app.fdata,--hotlink-report=report.json");
    folder.shell(&format!("x86_64-linux-gnu-gcc {host} app.o -o app -Wl,{always}{options}")).finish()?;
    read_report(&folder.path("report.json"))
}

fn advice(report: &Value) -> Vec<&str> {
    report["advice"].as_array().into_iter().flatten().filter_map(|advice| advice["kind"].as_str()).collect()
}

#[test]
fn describes_the_plain_link_and_says_what_to_do_next() -> Result<()> {
    let folder = scattered("report")?;
    let all: String = (0..FUNCTIONS).step_by(3).map(|number| entered(&name_of(number), 1000)).collect();
    for options in ["", ",--hotlink-use-old-text=false"] {
        let report = link(&folder, Host::Lld, &all, options)?;
        let pages = |side| report["footprint"]["pages"][side].as_u64().expect("a count");
        // The hot functions take 282 pages, and lie in nearly all of the 1,460 that the program has.
        assert!((1200..1460).contains(&pages("before")), "{}", report["footprint"]);
        assert!((282..310).contains(&pages("after")), "{}", report["footprint"]);
        assert_eq!(report["file"], "app");
        assert_eq!(advice(&report), ["hugify"]);
    }

    let one = entered(&name_of(0), 1_000_000);
    for (profile, options, expected) in [
        (all, ",--hotlink-hugify".into(), &[][..]),
        (one.clone(), String::new(), &["not-fetch-bound"]),
        (entered(&name_of(0), 10), String::new(), &["thin-profile"]),
        (one.clone() + &entered("gone", 200_000), String::new(), &["stale-profile", "not-fetch-bound"]),
        (one, format!(",--hotlink-skip={}", name_of(0)), &["hot-code-left"]),
    ] {
        assert_eq!(advice(&link(&folder, Host::Lld, &profile, &options)?), expected);
    }
    Ok(())
}

#[test]
fn leaves_out_the_plt() -> Result<()> {
    let folder = Folder::new("report-plt")?;
    let build = r#"gcc -O2 "$SOURCES/tool.c" "$SOURCES/library.c" -Wl,-q -o app
        hotlink rewrite app -o new --shuffle=1 --report=report.json"#;
    folder.shell(build).finish()?;
    let report = read_report(&folder.path("report.json"))?;
    let left: Vec<_> = report["left"].as_array().into_iter().flatten().map(|left| &left["name"]).collect();
    assert_eq!(left, ["_init", "_fini"]);
    Ok(())
}
