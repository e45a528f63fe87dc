//! The report's page, as Chromium shows it.

use anyhow::Result;

use crate::project::{Project, assert_mentions};
use crate::support::{Host, Run, text};

const MARKUP: &str = "</script><img src onerror onload><!--";

/// The page's body after its scripts have run, without them.
fn shown(project: &Project, query: &str) -> Result<String> {
    let mut chromium = project.command("chromium");
    chromium.args(["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]);
    chromium.args(["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]);
    // Chromium will not start as root with its sandbox on.
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", project.path("chromium").display()));
    let page =
        chromium.arg(format!("file://{}?q={query}", project.path("report.html").display())).succeed()?;
    Ok(page.split("<script").next().unwrap_or_default().into())
}

#[test]
fn names_are_demangled_searchable_and_never_markup() -> Result<()> {
    let project = Project::new("html")?;
    project.write("odd.c", "int odd(int n) { return n * n; }")?;
    project.cc().args(["-c", "odd.c"]).finish()?;
    project.command("objcopy").args(["--redefine-sym", &format!("odd={MARKUP}"), "odd.o"]).finish()?;
    project.command("objcopy").args(["--redefine-sym=steps=_Z5stepsIiEvT_", "app.o"]).finish()?;
    let entered = |name: &str| format!("0 [unknown] 0 1 {} 0 0 5\n", name.replace(' ', "\\ "));
    project.write("app.fdata", ["main", "_Z5stepsIiEvT_", MARKUP].map(entered).concat())?;
    let options = "-Wl,--hotlink-profile=app.fdata,--hotlink-skip=^main$,--hotlink-report=report.html";
    project.link(Host::Lld).args(["odd.o", options]).finish()?;
    assert!(!text(&project.read("report.html")?).contains("http"), "the page is not self-contained");

    let page = shown(&project, "")?;
    let as_text = MARKUP.replace('<', "&lt;").replace('>', "&gt;");
    assert_mentions(&page, &["of the profile optimized", "Pages of code", "<td>main</td>", "skip", &as_text]);
    assert!(!page.contains("<img"));
    let found = shown(&project, "STEPS")?;
    assert_mentions(&found, &["<td>void steps&lt;int&gt;(int)</td>"]);
    assert!(!found.contains(&as_text) && !found.contains("<td>main</td>"));
    Ok(())
}
