//! `-Map` describes the rewritten file.

use anyhow::Result;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::project::{Project, SHUFFLE, is_rewritten, with_each_host};
use crate::support::{self, Host, Run, text};

/// The address and size on each row that has this name, which GNU ld puts first and the others last.
fn rows(map: &str, host: Host, name: &str) -> Vec<(u64, u64)> {
    let hex = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok();
    let row = |line: &str| match (host, &line.split_whitespace().collect::<Vec<_>>()[..]) {
        (Host::Gnu, &[address, last]) if last == name => Some((hex(address)?, 0)),
        (Host::Gnu, &[first, address, size]) if first == name => Some((hex(address)?, hex(size)?)),
        (Host::Mold, &[address, size, _, last]) if last == name => Some((hex(address)?, size.parse().ok()?)),
        (Host::Lld | Host::BuiltInLld, &[address, _, size, _, last]) if last == name => {
            Some((hex(address)?, hex(size)?))
        }
        _ => None,
    };
    map.replace(&format!("\n{name}\n"), &format!("\n{name}")).lines().filter_map(row).collect()
}

fn check(project: &Project, host: Host, map: &str) -> Result<()> {
    let bytes = project.read("app")?;
    let file = object::File::parse(&*bytes)?;
    for section in file.sections().filter(|section| section.size() > 0) {
        let (name, listed) = (section.name()?, rows(map, host, section.name()?));
        let may_be_absent = host == Host::Gnu && name.ends_with("tab") && listed.is_empty();
        assert!(may_be_absent || listed == [(section.address(), section.size())], "{name}: {listed:x?}");
    }
    let mut checked = 0;
    for symbol in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let name = symbol.name()?;
        if name.starts_with("steps") || name.starts_with("main") {
            let size = if host == Host::Gnu { 0 } else { symbol.size() };
            assert_eq!(rows(map, host, name), [(symbol.address(), size)], "{name}");
            checked += 1;
        }
    }
    assert!(checked >= 2 && is_rewritten(&project.path("app"))?);
    assert!(!map.contains(".rela.text\n") && !map.contains("/hotlink-"));
    Ok(())
}

#[test]
fn sections_and_functions_are_where_the_map_says() -> Result<()> {
    with_each_host("map-file", |project, host| {
        project.cc().args(["-O2", "-g", "-c", "app.c"]).finish()?;
        let no_stubs = format!("{SHUFFLE}{}", support::NO_STUBS);
        for options in [SHUFFLE, "-Wl,--hotlink-instrument=profile", &no_stubs] {
            project.link(host).args([options, "-Wl,-Map=app.map"]).finish()?;
            check(project, host, &text(&project.read("app.map")?))?;
        }
        let printed = project.link(host).args([SHUFFLE, "-Wl,-M"]).succeed()?;
        check(project, host, &printed)?;
        let stripped = project.link(host).args([SHUFFLE, "-Wl,-M,-x"]).succeed()?;
        assert_eq!(rows(&stripped, host, "steps.stub"), rows(&printed, host, "steps.stub"));
        Ok(())
    })
}

#[test]
fn a_link_that_fails_still_has_a_map() -> Result<()> {
    let project = Project::new("map-of-failure")?;
    project.write("limit.ld", "ASSERT(SIZEOF(.text) < 8, \"too much code\");")?;
    project.link(Host::Gnu).args(["limit.ld", SHUFFLE, "-Wl,-Map=app.map"]).fail()?;
    assert_eq!(rows(&text(&project.read("app.map")?), Host::Gnu, "steps").len(), 1);
    Ok(())
}
