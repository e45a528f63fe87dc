use anyhow::Result;

use crate::folder::{Folder, assert_mentions};
use crate::support::{Run, read_report};

const LIBRARY: &str = "usr/lib/libsteps.so";

/// Holds a program and its library, stripped as they would be installed.
fn installed(name: &str) -> Result<Folder> {
    let folder = Folder::new(name)?;
    folder.write("usr/share/limit", "1000")?;
    let build = r#"mkdir usr/bin usr/lib
        gcc -O2 -shared -fPIC "$SOURCES/library.c" -o usr/lib/libsteps.so -s
        gcc -O2 "$SOURCES/tool.c" -o usr/bin/tool -Lusr/lib -lsteps -Wl,-rpath,'$ORIGIN/../lib' -s"#;
    folder.shell(build).finish()?;
    Ok(folder)
}

#[test]
fn serves_a_program_and_a_library_where_they_are_installed() -> Result<()> {
    let folder = installed("tune-installed")?;
    let answer = folder.shell("usr/bin/tool").succeed()?;
    for (file, command) in [("usr/bin/tool", "{}"), (LIBRARY, "usr/bin/tool")] {
        let before = folder.read(file)?;
        let line = format!("hotlink tune {file} -o new --budget 0 --report report.json -- {command}");
        assert_mentions(
            &folder.shell(&line).succeed()?,
            &["output agree", "on the training input", "Wrote new"],
        );
        assert_eq!(folder.read(file)?, before);
        assert!(
            read_report(&folder.path("report.json"))?["profile"]["optimized_percent"].as_f64() > Some(50.0)
        );
        assert_ne!(folder.read("new")?, before);
        assert_eq!(folder.shell(&format!("mv new {file}; usr/bin/tool")).succeed()?, answer);
    }
    folder.assert_no_litter();
    Ok(())
}

#[test]
fn measures_with_another_command_and_keeps_the_counts() -> Result<()> {
    let folder = installed("tune-measure")?;
    let options = "--budget 0 --json --instrument counts --measure '{} | tee -a measured'";
    let result = folder.json(&format!("hotlink tune usr/bin/tool -o new {options} -- {{}}"))?;
    assert_eq!(result["measured_on_training_input"], false);
    assert_eq!(folder.shell("wc -l <measured").succeed()?, "15\n");
    assert_mentions(&folder.shell("hotlink profile show counts").succeed()?, &["function."]);
    Ok(())
}

#[test]
fn names_the_function_that_behaves_differently_and_writes_nothing() -> Result<()> {
    let folder = installed("tune-blame")?;
    let tune = |options: &str| {
        folder
            .shell(&format!("hotlink tune {LIBRARY} -o new --budget 0 {options} -- usr/bin/tool introspect"))
    };
    let message = tune("").fail()?;
    assert_mentions(&message, &["nothing was written", "leaves function."]);
    assert!(!folder.path("new").exists());
    let skip = message.split_once("Try again with --").map_or("", |(_, rest)| rest);
    tune(&format!("--{}", skip.trim_end())).finish()?;
    assert!(folder.path("new").exists());

    let test = "sh -c '[ $(usr/bin/tool introspect) = $0 ]' $(usr/bin/tool introspect)";
    let advice =
        folder.shell(&format!("hotlink bisect {LIBRARY} --in-place --shuffle=1 -- {test}")).succeed()?;
    assert_eq!(advice, format!("--hotlink-{skip}"));
    Ok(())
}

#[test]
fn mistakes_are_explained_and_cost_nothing() -> Result<()> {
    let folder = installed("tune-mistakes")?;
    let before = folder.read("usr/bin/tool")?;
    folder.shell("ln -s usr/bin/tool link").finish()?;
    for (rest, words) in [
        ("-o usr/bin/tool -- {}", "never changes"),
        ("-o link -- {}", "never changes"),
        ("-o missing/new -- {}", "cannot write missing/new"),
        ("-o new -- true", "never opens"),
        ("-o new -- sh -c '{}; echo why >&2; exit 4'", "exit status: 4\n  | why"),
        ("-o new -- head -c4 {}", "runs none of its code"),
    ] {
        assert_mentions(&folder.shell(&format!("hotlink tune usr/bin/tool {rest}")).fail()?, &[words]);
    }
    assert!(!folder.path("new").exists() && folder.read("usr/bin/tool")? == before);
    Ok(())
}
