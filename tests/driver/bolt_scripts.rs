//! BOLT's command lines, with nothing changed but PATH.

use std::process::Command;

use anyhow::Result;

use crate::project::{Project, assert_mentions};
use crate::support::{self, ARCHES, Host, Run, text};

const TRAIN: &str =
    "llvm-bolt app -instrument -instrumentation-file=prof.fdata -instrumentation-file-append-pid -o app.inst
                     $RUN ./app.inst; $RUN ./app.inst 5000
                     merge-fdata prof.fdata.* > app.fdata";

fn linked(name: &str, arch: &'static str, host: Host) -> Result<Project> {
    let project = Project::for_arch(&format!("bolt-{name}-{arch}-{}", host.name()), arch)?;
    project.link_plainly(host).arg("-Wl,-q").finish()?;
    Ok(project)
}

fn native(name: &str) -> Result<Project> {
    linked(name, std::env::consts::ARCH, Host::Lld)
}

fn script(project: &Project, lines: &str) -> Command {
    let arch = project.arch;
    let emulator = if arch == std::env::consts::ARCH {
        String::new()
    } else {
        format!("qemu-{arch} -L /usr/{arch}-linux-gnu")
    };
    let mut shell = project.command("sh");
    shell.args(["-ec", lines]).env("PATH", format!("{}:/usr/bin", *support::LINKER_DIR));
    shell.env("RUN", emulator).env("HOTLINK", support::HOTLINK);
    shell
}

#[test]
fn common_lines_run_on_each_machine_and_linker() -> Result<()> {
    let pairs =
        ARCHES.into_iter().flat_map(|arch| [Host::Lld, Host::Mold, Host::Gnu].map(|host| (arch, host)));
    // mold's RISC-V relocations are wrong.
    for (arch, host) in pairs.filter(|&pair| pair != ("riscv64", Host::Mold)) {
        let project = linked("common", arch, host)?;
        script(&project, TRAIN).finish()?;
        script(&project, "$HOTLINK profile convert app.fdata --binary app -o app.yaml").finish()?;
        for line in [
            "llvm-bolt app -o out -data=app.fdata -reorder-blocks=ext-tsp -reorder-functions=hfsort -split-functions \
             -split-all-cold -split-eh -dyno-stats",
            "$HOTLINK bolt app --relocs --split-functions --split-all-cold --split-eh --lite=0 --data app.fdata \
             --reorder-blocks=ext-tsp --reorder-functions=hfsort --dyno-stats '--skip-funcs=^(a|b)(/[0-9]+)?$' --relax-exp -o out",
            "llvm-bolt app -o out -data=app.yaml -infer-stale-profile -enable-bat",
        ] {
            let ended = script(&project, &format!("rm -f out; {line}")).finish()?;
            assert_eq!(text(&ended.stdout).contains("taken branches"), line.contains("dyno-stats"));
            assert_eq!(text(&ended.stderr), "");
            project.expect_rewritten("out")?;
        }
        script(&project, "llvm-bolt app -o copy --update-debug-sections -v=1").finish()?;
        project.expect_answer("copy")?;
    }
    Ok(())
}

#[test]
fn the_steps_of_cpython_rustc_and_clang() -> Result<()> {
    let project = native("builds")?;
    let cpython = r#"
        common="-update-debug-sections -skip-funcs=_PyEval_EvalFrameDefault,main/1"
        llvm-bolt app -instrument -instrumentation-file-append-pid -instrumentation-file="$PWD/app.bolt" -o app.inst $common
        ./app.inst
        merge-fdata app.*.fdata > app.fdata
        rm -f app.*.fdata
        llvm-bolt app -o out -data=app.fdata $common -reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions \
          -icf=1 -inline-all -split-eh -reorder-functions-use-hot-size -peepholes=none -jump-tables=aggressive -inline-ap \
          -indirect-call-promotion=all -dyno-stats -use-gnu-stack -frame-opt=hot"#;
    let note = text(&script(&project, cpython).finish()?.stderr);
    assert_mentions(&note, &["note", "-icf", "-jump-tables"]);
    project.expect_rewritten("out")?;
    let address = |file, name| script(&project, &format!("nm {file} | grep ' {name}$'")).succeed();
    assert_eq!(address("app", "main")?, address("out", "main")?);
    assert_ne!(address("app", "steps")?, address("out", "steps")?);

    let rustc_and_clang = r#"
        llvm-bolt -instrument app --instrumentation-file="$PWD/counts/prof.fdata" --instrumentation-file-append-pid -o app.inst
        ./app.inst
        merge-fdata -o all.fdata $(find counts -type f -name '*.fdata')
        llvm-bolt app -data all.fdata -o rustc -reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions \
          -split-strategy=cdsplit -split-all-cold -jump-tables=move -icf=all -update-debug-sections -dyno-stats
        llvm-bolt app -o clang -data all.fdata -reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions \
          -split-all-cold -split-eh -dyno-stats -use-gnu-stack -update-debug-sections ''"#;
    script(&project, &format!("mkdir counts {rustc_and_clang}")).finish()?;
    project.expect_rewritten("rustc")?;
    project.expect_rewritten("clang")
}

#[test]
fn perf2bolt_writes_both_formats() -> Result<()> {
    let project = native("perf")?;
    script(&project, "perf record -q -N -e cpu-clock:u -o perf.data ./app 300000").finish()?;
    script(
        &project,
        "perf2bolt app -p perf.data -nl -o samples -w app.yaml; merge-fdata app.yaml app.yaml >sum",
    )
    .finish()?;
    assert_mentions(&text(&project.read("samples")?), &["no_lbr", " steps "]);
    assert_mentions(&text(&project.read("sum")?), &["header:", "steps"]);
    for profile in ["-data=samples", "-data=sum", "-p perf.data -nl"] {
        script(&project, &format!("llvm-bolt app -o out -reorder-blocks=ext-tsp {profile}")).finish()?;
        project.expect_rewritten("out")?;
    }
    Ok(())
}

#[test]
fn an_unknown_flag_gets_a_suggestion() -> Result<()> {
    let project = native("unknown")?;
    assert_mentions(
        &script(&project, "llvm-bolt app -o out -split-function").fail()?,
        &["'--split-functions'"],
    );
    assert!(!project.path("out").exists());
    Ok(())
}
