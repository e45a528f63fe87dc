use anyhow::Result;

use crate::project::{Project, assert_mentions};
use crate::support::{Host, Run};

/// Holds `app`, and a test that fails, or hangs, once either of the named functions has moved.
fn project_with_test(name: &str, functions: &str, failure: &str) -> Result<Project> {
    let project = Project::new(name)?;
    project.link_plainly(Host::Lld).arg("-Wl,-q").finish()?;
    let addresses = format!(r#"addresses() {{ nm "$1" | grep -E ' ({functions})$'; }}"#);
    project.write_script(
        "test",
        &format!("{addresses}\n[ \"$(addresses \"$1\")\" = \"$(addresses app)\" ] || {failure}"),
    )?;
    Ok(project)
}

#[test]
fn finds_every_culprit_and_its_advice_works() -> Result<()> {
    let project = project_with_test("bisect", "main|steps", "exit 1")?;
    let before = project.files()?;
    for test in [&["./test"][..], &["./test", "app"], &["sh", "-c", "./test {}"]] {
        let advice = project.hotlink().args(["bisect", "app", "--shuffle=1", "--"]).args(test).succeed()?;
        assert_eq!(advice, "--hotlink-skip='^(main|steps)$'\n");
        assert_eq!(project.files()?, before);
    }
    project
        .hotlink()
        .args(["rewrite", "app", "-o", "new", "--shuffle=1", "--skip=^(main|steps)$"])
        .finish()?;
    project.command("./test").arg("new").finish().map(drop)
}

#[test]
fn a_hang_counts_as_a_failure() -> Result<()> {
    let project = project_with_test("bisect-hang", "steps", "sleep 100")?;
    let advice =
        project.hotlink().args(["bisect", "app", "--profile=app.fdata", "--", "./test"]).succeed()?;
    assert_mentions(&advice, &["(steps)"]);
    Ok(())
}

#[test]
fn says_when_there_is_nothing_to_find() -> Result<()> {
    let project = project_with_test("bisect-nothing", "main", "exit 1")?;
    for (test, words) in [("true", "passes after the rewrite"), ("false", "fails for app as it is")] {
        assert_mentions(
            &project.hotlink().args(["bisect", "app", "--shuffle=1", "--", test]).fail()?,
            &[words],
        );
    }
    Ok(())
}
