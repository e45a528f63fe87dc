use anyhow::Result;

use crate::folder::{Folder, assert_mentions};
use crate::support::{HOTLINK, PROJECT, Run, command};

#[test]
fn tells_how_each_file_was_made_even_after_strip() -> Result<()> {
    let folder = Folder::new("info")?;
    let build = format!(
        "gcc -O2 '{PROJECT}/examples/app.c' -Wl,-q -o a
        hotlink rewrite a -o b --instrument=counts; ./b
        hotlink rewrite a -o c --profile=counts
        hotlink rewrite a -o d --shuffle=1
        strip a b c d
        llvm-objcopy-22 --strip-sections c e
        objcopy --remove-section=.hotlink.info b old-b; objcopy --remove-section=.hotlink.info c old-c"
    );
    folder.shell(&build).finish()?;
    let states = ["plain", "instrumented", "optimized", "shuffled", "optimized", "instrumented", "optimized"];
    let info = "hotlink info a b c d e old-b old-c";
    let (lines, json) = (folder.shell(info).succeed()?, folder.json(&format!("{info} --json"))?);
    assert_eq!(lines.lines().count(), states.len());
    for (index, line) in lines.lines().enumerate() {
        assert!(states.iter().all(|state| line.contains(state) == (*state == states[index])), "{line}");
        assert_eq!(json[index]["state"], states[index]);
    }
    assert_mentions(
        &lines,
        &[concat!("c: optimized by hotlink ", env!("CARGO_PKG_VERSION"), " with counts; ")],
    );
    assert!(
        json[2]["moved_functions"].as_u64() > Some(0) && json[2]["optimized_percent"].as_f64() > Some(90.0)
    );

    folder.shell("hotlink info --expect=optimized c e").finish()?;
    assert_mentions(
        &folder.shell("hotlink info --expect=optimized c a").fail()?,
        &["a is plain, not optimized"],
    );
    let faults =
        folder.shell("echo >text; head -c 100 c >cut; hotlink info text missing cut c >&2").fail()?;
    assert_mentions(
        &faults,
        &["text is not an ELF file", "cannot read missing", "cut is damaged", "c: optimized"],
    );
    Ok(())
}

#[test]
fn a_reader_that_has_stopped_is_no_fault() -> Result<()> {
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let ended = command(HOTLINK).args(["info", HOTLINK]).stdout(writer).output()?;
    assert_eq!((ended.status.code(), &ended.stderr[..]), (Some(0), &b""[..]));
    Ok(())
}
