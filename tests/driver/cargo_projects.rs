//! `cargo hotlink` on a workspace with two programs and a cdylib.

use std::process::Command;

use anyhow::Result;

use crate::installed::user_command;
use crate::project::{ANSWER, ARCH, Project, assert_mentions, is_rewritten, section_names};
use crate::support::{self, Run, text};

const PROGRAM: &str = r#"
fn main() {
    const { assert!(cfg!(from_rustflags)) };
    let limit = std::env::args().nth(1).map_or(1000, |limit| limit.parse().unwrap());
    let best = (1..limit).rev().max_by_key(|&n| chains::steps(n)).unwrap();
    println!("{best} takes {} steps", chains::steps(best));
}"#;

const LIBRARY: &str = r#"
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn steps(n: u64) -> usize {
    core::iter::successors(Some(n), |&n| (n > 1).then(|| if n % 2 == 0 { n / 2 } else { 3 * n + 1 })).count() - 1
}"#;

fn workspace(name: &str, settings: &str, config: &str) -> Result<Project> {
    let project = Project::new(name)?;
    let package = |name| format!("[package]\nname = '{name}'\nedition = '2024'\n");
    project.write(
        "Cargo.toml",
        format!("[workspace]\nmembers = ['app', 'chains', 'plugin']\nresolver = '3'\n{settings}"),
    )?;
    project.write(
        ".cargo/config.toml",
        format!("build.rustflags = ['--cfg=from_rustflags', '-Awarnings']\n{config}"),
    )?;
    project.write(
        "app/Cargo.toml",
        package("app") + "default-run = 'app'\n[dependencies]\nchains.path = '../chains'",
    )?;
    project.write("app/src/main.rs", PROGRAM)?;
    project.write("chains/Cargo.toml", package("chains"))?;
    project.write("chains/src/lib.rs", LIBRARY)?;
    project.write("plugin/Cargo.toml", package("plugin") + "[lib]\ncrate-type = ['cdylib']")?;
    project.write("plugin/src/lib.rs", LIBRARY)?;
    Ok(project)
}

fn cargo(project: &Project, arguments: &str) -> Command {
    let mut cargo = user_command(project, "cargo");
    cargo.args(arguments.split(' ')).env_remove("RUSTFLAGS").env_remove("CARGO_TARGET_DIR");
    cargo
}

#[test]
fn the_three_steps_compile_once() -> Result<()> {
    let project = workspace("cargo-steps", "[profile.release]\nstrip = true", "")?;
    assert_mentions(&cargo(&project, "hotlink optimize").fail()?, &["cargo hotlink run"]);
    cargo(&project, "build --release").finish()?;
    let plain = project.read("target/release/app")?;
    assert!(
        !text(&cargo(&project, "hotlink instrument -p app").finish()?.stderr).contains("Compiling chains")
    );

    let mut outputs = Vec::new();
    for (limit, answer) in [("1", None), ("1000", Some(ANSWER))] {
        let ran = cargo(&project, &format!("hotlink run -- {limit}")).output()?;
        assert_eq!(
            ran.status.success().then(|| text(&ran.stdout)).as_deref(),
            answer,
            "{}",
            text(&ran.stderr)
        );
        let optimized = cargo(&project, "hotlink optimize --bin app").finish()?;
        assert!(!text(&[ran.stderr, optimized.stderr].concat()).contains("Compiling"));
        project.expect_rewritten("target/release/app")?;
        outputs.push(project.read("target/release/app")?);
    }
    assert!(outputs[0] != outputs[1], "more training changed nothing");
    assert!(!section_names(&project.path("target/release/app"))?.contains(&".symtab".into()));

    cargo(&project, "build --release").finish()?;
    assert!(project.read("target/release/app")? == plain);
    Ok(())
}

#[test]
fn a_cdylib_is_optimized_and_an_untrained_program_is_not() -> Result<()> {
    let project = workspace("cargo-cdylib", "[profile.release]\npanic = 'abort'", "")?;
    let library = project.path("target/release/libplugin.so");
    cargo(&project, "hotlink instrument --lib").finish()?;
    let preloaded =
        || project.command("env").arg(format!("LD_PRELOAD={}", library.display())).arg("./loader").succeed();
    project.cc().args(["-shared", "app.o", "-o", "libapp.so"]).finish()?;
    project.cc().args(["./libapp.so", "-o", "loader"]).finish()?;
    assert_eq!(preloaded()?, ANSWER);

    let messages = text(&cargo(&project, "hotlink optimize --hotlink-report=report.json").finish()?.stderr);
    assert_mentions(&messages, &["app is built as usual", "Optimized"]);
    assert!(support::read_report(&project.path("report.json"))?["profile"]["weight"].as_u64() > Some(1000));
    assert!(is_rewritten(&library)?);
    assert_eq!(preloaded()?, ANSWER);
    assert!(!is_rewritten(&project.path("target/release/app"))?);
    assert!(project.path("report.target-release-libplugin.so.json").exists());
    assert_mentions(&cargo(&project, "hotlink optimize --hotlink-expect=app").fail()?, &["expect=app"]);
    Ok(())
}

#[test]
fn the_target_keeps_its_linker_and_its_runner() -> Result<()> {
    let triple = format!("{ARCH}-unknown-linux-gnu");
    let project = workspace(
        "cargo-runner",
        "",
        &format!("[target.{triple}]\nlinker = './cc'\nrunner = ['./runner', 'via']"),
    )?;
    project.write_script("cc", r#"touch "$0.ran"; exec cc "$@" -fuse-ld=mold"#)?;
    project.write_script("runner", r#"echo "$1"; shift; exec "$@""#)?;
    assert_eq!(
        cargo(&project, &format!("hotlink run --target {triple}")).succeed()?,
        format!("via\n{ANSWER}")
    );
    assert!(project.path("cc.ran").exists());
    cargo(&project, &format!("hotlink optimize -p app --target {triple}")).finish()?;
    project.expect_rewritten(&format!("target/{triple}/release/app"))
}

#[test]
fn tests_and_benchmarks_train_with_cargos_options() -> Result<()> {
    let project = workspace("cargo-tests", "", "")?;
    let test = r#"#[test] fn runs() {
        assert!(std::process::Command::new(env!("CARGO_BIN_EXE_app")).arg("50").status().unwrap().success());
    }"#;
    project.write("app/tests/runs.rs", test)?;
    let manifest = [project.read("chains/Cargo.toml")?, b"[[bench]]\nname = 'long'\nharness = false".into()];
    project.write("chains/Cargo.toml", manifest.concat())?;
    project.write(
        "chains/benches/long.rs",
        "fn main() { for n in 1..9000 { println!(\"{}\", chains::steps(n)) } }",
    )?;
    project.write("plugin/src/lib.rs", "compile_error!(\"this one is excluded\");")?;
    cargo(&project, "generate-lockfile --offline").finish()?;
    let options =
        "--workspace --exclude plugin -j1 --frozen --config profile.release.opt-level=1 --target-dir out";
    let weight = || -> Result<Option<u64>> {
        cargo(&project, &format!("hotlink optimize {options} --hotlink-report=report.json")).finish()?;
        project.expect_rewritten("out/release/app")?;
        let report = support::read_report(&project.path("report.json"))?;
        let steps = report["moved"].as_array().into_iter().flatten().find(|moved| moved["name"] == "steps");
        Ok(steps.and_then(|steps| steps["weight"].as_u64()))
    };

    // This test counts only through the program that it starts, and the benchmark only through its library.
    assert_mentions(
        &cargo(&project, &format!("hotlink test {options} --test runs")).succeed()?,
        &["1 passed"],
    );
    let tested = weight()?.unwrap_or_default();
    cargo(&project, &format!("hotlink bench {options} --bench long")).finish()?;
    assert!(tested > 0 && weight()? > Some(100 * tested));
    Ok(())
}

#[test]
fn pgo_comes_first_and_hotlink_trains_on_its_code() -> Result<()> {
    let project = workspace("cargo-pgo", "[profile.release]\ndebug = false", "")?;
    assert_mentions(&cargo(&project, "hotlink optimize --pgo").fail()?, &["cargo hotlink run --pgo"]);
    let mut notes = Vec::new();
    for has_rustcs_counters in [true, false] {
        assert_eq!(cargo(&project, "hotlink run --pgo").succeed()?, ANSWER);
        let sections = section_names(&project.path("target/release/app"))?;
        assert_eq!(sections.contains(&"__llvm_prf_cnts".into()), has_rustcs_counters);
        let optimize = "hotlink optimize --pgo -v -p app --hotlink-report=report.json";
        notes.push(text(&cargo(&project, optimize).finish()?.stderr));
        project.expect_rewritten("target/release/app")?;
    }
    assert_mentions(&notes[0], &["-Cprofile-use=", "once more"]);
    assert!(!notes[1].contains("once more") && !notes[1].contains("Compiling"), "{}", notes[1]);
    assert!(
        support::read_report(&project.path("report.json"))?["profile"]["exact_percent"].as_f64() > Some(99.0)
    );
    Ok(())
}
