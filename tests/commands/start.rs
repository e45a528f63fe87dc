//! What makes a program start sooner: the order of its start-up code and of its data, and packed relocations.

use std::collections::HashMap;

use anyhow::Result;
use object::{Object, ObjectSymbol};
use serde_json::Value;

use crate::folder::Folder;
use crate::support::{self, ARCHES, Host, Run, read_report};

/// In which `start.c` calls its functions.
const ORDER: [u8; 8] = [5, 2, 7, 0, 3, 6, 1, 4];

struct App {
    folder: Folder,
    arch: &'static str,
    host: Host,
}

impl App {
    fn new(name: &str, arch: &'static str, host: Host) -> Result<App> {
        let folder = Folder::new(&format!("{name}-{arch}-{}", host.name()))?;
        let compile = r#"-O2 -fPIE -ffunction-sections -fdata-sections -fno-toplevel-reorder -c "$SOURCES/start.c" "$SOURCES/set.c""#;
        folder.shell(&format!("{arch}-linux-gnu-gcc {compile}; ar rc libset.a set.o")).finish()?;
        Ok(App { folder, arch, host })
    }

    /// Returns the addresses of the output's symbols.
    fn link(&self, options: &str) -> Result<HashMap<String, u64>> {
        let (arch, host) = (self.arch, self.host.hosted().join(" "));
        let options = format!("-Wl,--hotlink-verify,--hotlink-report=report.json,{options}");
        let ended = self
            .folder
            .shell(&format!("{arch}-linux-gnu-gcc {host} start.o -L. -lset -o app {options}"))
            .finish()?;
        assert_eq!(support::text(&ended.stderr), "");
        let bytes = self.folder.read("app")?;
        let file = object::File::parse(&*bytes)?;
        file.symbols().map(|symbol| Ok((symbol.name()?.into(), symbol.address()))).collect()
    }

    fn run(&self, profile: &str, arguments: &[&str]) -> Result<String> {
        let mut app = support::target_program(self.arch, &self.folder.path("app"));
        app.env("HOTLINK_PROFILE_DIR", self.folder.path(profile)).args(arguments).succeed()
    }

    /// Returns what the program prints.
    fn train(&self) -> Result<String> {
        self.link("--hotlink-instrument=prof")?;
        self.run("prof", &[])
    }

    fn report(&self) -> Result<Value> {
        read_report(&self.folder.path("report.json"))
    }
}

fn addresses(symbols: &HashMap<String, u64>, stem: &str) -> [u64; 8] {
    ORDER.map(|number| symbols[&format!("{stem}{number}")])
}

fn span(addresses: &[u64]) -> u64 {
    addresses.iter().max().zip(addresses.iter().min()).map_or(0, |(last, first)| last - first)
}

fn advice(report: &Value) -> Vec<&str> {
    report["advice"].as_array().into_iter().flatten().filter_map(|advice| advice["kind"].as_str()).collect()
}

#[test]
fn code_and_data_lie_in_the_order_of_their_first_use() -> Result<()> {
    let native = Host::ALL.iter().map(|&host| ("x86_64", host));
    for (arch, host) in native.chain([(ARCHES[1], Host::Gnu), (ARCHES[1], Host::Lld), (ARCHES[2], Host::Gnu)])
    {
        let app = App::new("first-use", arch, host)?;
        let expected = app.train()?;
        let (symbols, report) = (app.link("--hotlink-profile=prof")?, app.report()?);
        let at = |stem| addresses(&symbols, stem);
        let case = format!("{arch} with {host:?}");
        assert_eq!(app.run("unused", &[])?, expected, "{case}");
        assert!(expected.ends_with(" 3 123\n"), "{case}: {expected}");
        assert_eq!(report["profile"]["exact_percent"], 100.0, "{case}");
        assert!(at("start").is_sorted() && span(&at("start")) < 2048, "{case}: {:x?}", at("start"));
        assert!(symbols["busy"] < at("start")[0], "{case}");
        if host == Host::Mold {
            assert!(report["footprint"]["data_pages"].is_null());
            continue;
        }

        for stem in ["table", "behind", "pointers"] {
            assert!(at(stem).is_sorted() && span(&at(stem)) < 512, "{case}: {stem} at {:x?}", at(stem));
        }
        // With 8 jump tables, which have no symbols.
        assert!(arch != "x86_64" || report["start_up"]["data_objects"].as_u64() >= Some(55), "{case}");
        let pages = |side| report["footprint"]["data_pages"][side].as_u64().expect("a count");
        assert!(pages("after") <= 4 && pages("before") >= 16, "{case}: {}", report["footprint"]);
        if arch != "riscv64" {
            // `read0` has its address taken, and `zeroed5` has a namesake that must stay.
            let read = at("read").into_iter().filter(|&address| address != symbols["read0"]);
            assert!(read.max() < at("written").into_iter().min(), "{case}");
            assert!(
                span(&[at("read"), at("written")].concat()) < 512 && span(&at("zeroed")[1..]) < 512,
                "{case}"
            );
        }
    }
    Ok(())
}

#[test]
fn data_stays_where_the_user_may_rely_on_its_order() -> Result<()> {
    let app = App::new("data-stays", "x86_64", Host::Lld)?;
    let expected = app.train()?;
    app.folder.write("own-order", "unused_table3\n")?;
    app.folder.write("script", "SECTIONS { .extra : { BYTE(1) } } INSERT AFTER .rodata;")?;
    app.folder.write("mark.c", "const long table_end[0] = {};")?;
    app.folder.write("later.c", "int later(void) { return 1; }")?;
    app.folder.shell("gcc -fdata-sections -c mark.c; clang-22 -flto -c later.c").finish()?;
    for option in
        ["--hotlink-reorder-data=false", "--symbol-ordering-file=own-order", "-T,script", "mark.o", "later.o"]
    {
        let symbols = app.link(&format!("--hotlink-profile=prof,{option}"))?;
        assert!(span(&addresses(&symbols, "table")) > 6 * 8192, "{option}");
        assert_eq!(app.run("unused", &[])?, expected, "{option}");
    }
    Ok(())
}

#[test]
fn the_order_of_runs_and_of_merging_leaves_no_trace() -> Result<()> {
    let app = App::new("ranks", "x86_64", Host::Lld)?;
    app.link("--hotlink-instrument=prof")?;
    let (one, other) = (&[][..], &["backwards"][..]);
    for (profile, runs) in [("a", &[one][..]), ("b", &[other]), ("ab", &[one, other]), ("ba", &[other, one])]
    {
        runs.iter().try_for_each(|arguments| app.run(profile, arguments).map(drop))?;
    }
    let merged = |inputs: &str| {
        app.folder.shell(&format!("hotlink profile convert {inputs} -o all.hlprof")).finish()?;
        app.folder.read("all.hlprof")
    };
    let all = merged("ab")?;
    for inputs in ["ba", "a b", "b a"] {
        assert!(merged(inputs)? == all, "{inputs}");
    }
    // Each function has the earlier of its two places.
    let starts = addresses(&app.link("--hotlink-profile=all.hlprof")?, "start");
    let pairs = [0, 1, 2, 3].map(|place| [starts[place], starts[7 - place]]);
    assert!(pairs.is_sorted_by(|early, late| early.iter().max() < late.iter().min()), "{starts:x?}");
    Ok(())
}

#[test]
fn relocations_are_packed_only_for_a_program_that_needs_a_new_glibc_anyway() -> Result<()> {
    let folder = Folder::new("packing")?;
    let source = "#include <stdlib.h>
        char text[] = \"x\", *pointers[2000] = {[0 ... 1999] = text};
        unsigned draw(void) { return arc4random(); }
        int main(int argc, char **argv) { return *pointers[argc + 1000] != 'x'; }";
    folder.write("app.c", source)?;
    folder.write("app.fdata", "0 [unknown] 0 1 main 0 0 1\n")?;
    folder.shell("gcc -O2 -fPIE -ffunction-sections -c app.c").finish()?;
    for &host in Host::ALL {
        // Collecting garbage drops the only call of a function from glibc 2.36.
        for (option, may_pack) in
            [("-pie", true), ("--gc-sections", false), ("--hotlink-pack-relocations=false", false)]
        {
            let (flags, always) =
                (host.hosted().join(" "), "--hotlink-profile=app.fdata,--hotlink-report=report.json");
            let line = format!(
                "gcc {flags} app.o -o app -Wl,{always},--hotlink-verify,{option}; strip app; ./app; readelf -dV app"
            );
            let (listing, report) =
                (folder.shell(&line).succeed()?, read_report(&folder.path("report.json"))?);
            let (is_packed, case) = (may_pack && host != Host::Mold, format!("{option} with {host:?}"));
            assert_eq!(listing.contains("RELR"), is_packed, "{case}");
            assert_eq!(advice(&report).contains(&"pack-relative-relocs"), !is_packed, "{case}");
            let pages = &report["start_up"]["loader"]["table_pages"];
            assert_eq!([&pages["before"], &pages["after"]], [12, if is_packed { 1 } else { 12 }], "{case}");
        }
    }
    Ok(())
}

#[test]
fn the_report_names_the_flags_that_would_spare_a_start_some_work() -> Result<()> {
    let folder = Folder::new("start-advice")?;
    let functions: String =
        (0..120).map(|number| format!("void f{number}(void) {{}} void *p{number} = f{number};\n")).collect();
    let rest = "const char big[300000] = {1}; static void *pages[300][512] = {[0 ... 299] = {pages}};
        int main(int argc, char **argv) { return big[argc] + !pages[argc][0]; }";
    folder.write("app.c", &(functions + rest))?;
    folder.write("app.fdata", "0 [unknown] 0 1 main 0 0 1\n")?;
    for (flags, expected) in [
        ("-shared -Wl,--hash-style=sysv", &["data-sections", "symbol-lookup", "hash-style"][..]),
        ("-shared -fdata-sections -Wl,-Bsymbolic-functions", &[]),
        ("-fdata-sections -pie", &["no-pie"]),
        ("-fdata-sections -no-pie", &[]),
    ] {
        let (host, options) =
            (Host::Lld.hosted().join(" "), "--hotlink-profile=app.fdata,--hotlink-report=report.json");
        folder.shell(&format!("gcc -fPIC {host} {flags} app.c -o app -Wl,{options}")).finish()?;
        assert_eq!(
            advice(&read_report(&folder.path("report.json"))?),
            [&["thin-profile"], expected].concat(),
            "{flags}"
        );
    }
    Ok(())
}
