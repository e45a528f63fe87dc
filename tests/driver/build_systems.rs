//! Builds each recipe in `examples/`, natively and for other machines.

use std::process::Command;

use anyhow::Result;

use crate::installed::user_command;
use crate::project::{ARCH, Project, assert_mentions, is_rewritten};
use crate::support::{PROJECT, Run};

fn copy_example(name: &str, variant: &str, arch: &'static str) -> Result<Project> {
    let project = Project::for_arch(&format!("{name}-{variant}"), arch)?;
    std::fs::remove_file(project.path("app.o"))?;
    project.command("cp").args(["-rL", &format!("{PROJECT}/examples/{name}/."), "."]).finish()?;
    Ok(project)
}

fn shell(project: &Project, script: &str) -> Command {
    let mut shell = user_command(project, "sh");
    shell.args(["-ec", script]);
    shell
}

#[test]
fn cmake_trains_once_and_again_after_a_change() -> Result<()> {
    for generator in ["Ninja", "Unix Makefiles"] {
        let project = copy_example("cmake", generator, ARCH)?;
        user_command(&project, "cmake")
            .args(["-B", "build", "-G", generator, "-DCMAKE_BUILD_TYPE=Release"])
            .finish()?;
        let build = || shell(&project, "cmake --build build").succeed();
        assert_mentions(&build()?, &["Training app"]);
        project.expect_rewritten("build/app")?;
        assert!(!build()?.contains("Linking"));
        project.command("touch").arg("app.c").finish()?;
        assert_mentions(&build()?, &["Training app", "Linking C executable app\n"]);
    }
    Ok(())
}

#[test]
fn cmake_trains_through_the_cross_emulator() -> Result<()> {
    let project = copy_example("cmake", "cross", "riscv64")?;
    let script = "cmake -B build -G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_C_COMPILER=riscv64-linux-gnu-gcc \
                  '-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-riscv64;-L;/usr/riscv64-linux-gnu'; cmake --build build";
    shell(&project, script).finish()?;
    project.expect_rewritten("build/app")
}

#[test]
fn cmake_links_again_for_a_new_profile() -> Result<()> {
    let project = copy_example("cmake", "profile", ARCH)?;
    shell(&project, "sed -i 's/TRAIN 20000/PROFILE app.fdata/' CMakeLists.txt; cmake -B build -G Ninja")
        .finish()?;
    shell(&project, "cmake --build build").finish()?;
    project.expect_rewritten("build/app")?;
    assert_mentions(&shell(&project, "touch app.fdata; cmake --build build").succeed()?, &["[1/1] Linking"]);
    Ok(())
}

#[test]
fn meson() -> Result<()> {
    let project = copy_example("meson", "native", ARCH)?;
    shell(&project, "meson setup build; meson compile -C build").finish()?;
    project.expect_rewritten("build/app")
}

#[test]
fn make_with_cross_gcc_and_clang() -> Result<()> {
    for (arch, cc, ldflags) in [
        (ARCH, "cc", ""),
        ("aarch64", "aarch64-linux-gnu-gcc", ""),
        ("riscv64", "clang-22 --target=riscv64-linux-gnu --sysroot=/", "-fuse-ld=lld"),
    ] {
        let project = copy_example("make", arch, arch)?;
        let emulator =
            if arch == ARCH { String::new() } else { format!("qemu-{arch} -L /usr/{arch}-linux-gnu") };
        shell(&project, &format!("make CC='{cc}' LDFLAGS='{ldflags}' EMULATOR='{emulator}'")).finish()?;
        project.expect_rewritten("app")?;
    }
    Ok(())
}

#[test]
fn autoconf_and_its_checks_under_the_variable() -> Result<()> {
    let project = copy_example("autoconf", "native", ARCH)?;
    shell(&project, "./build").finish()?;
    project.expect_rewritten("app")?;

    project.write("other.c", "int main(void) { return 0; }")?;
    let script = r#"export HOTLINK_FLAGS="--hotlink-profile=$PWD/profile" LDFLAGS="-B$(hotlink linker-dir)"
                    ./configure; cc $LDFLAGS other.c -o other"#;
    assert_eq!(shell(&project, script).finish()?.stderr, b"");
    assert!(!String::from_utf8_lossy(&project.read("config.log")?).contains("hotlink: "));
    assert!(!is_rewritten(&project.path("other"))?);
    Ok(())
}

#[test]
fn bazel() -> Result<()> {
    let project = copy_example("bazel", "native", ARCH)?;
    // Bazel would download rules_cc, and Debian's is too new for Debian's Bazel. It only wraps built-in rules.
    let rules = ["cc_binary", "cc_library", "cc_toolchain", "cc_toolchain_suite"];
    project.write(
        "rules_cc/cc/defs.bzl",
        rules.map(|rule| format!("def {rule}(**a): native.{rule}(**a)\n")).concat(),
    )?;
    project.write("rules_cc/cc/BUILD", "")?;
    project.write("rules_cc/WORKSPACE", "")?;
    let script = r#"root=$(mktemp -d); trap 'chmod -R u+w "$root"; rm -rf "$root"' EXIT
        bazel --batch --output_user_root="$root" build -c opt :optimize --action_env=PATH \
          --experimental_repository_disable_download --override_repository=rules_cc="$PWD/rules_cc" \
          --override_repository=rules_java=/usr/share/bazel/rules/java
        cp bazel-bin/app ."#;
    shell(&project, script).finish()?;
    project.expect_rewritten("app")
}

#[test]
fn pgo_and_lto_with_gcc_and_clang() -> Result<()> {
    for (cc, must_use_profile) in [
        ("gcc", "-Werror=missing-profile"),
        ("clang-22", "-mllvm -pgo-warn-missing-function -Werror=backend-plugin"),
    ] {
        let project = copy_example("pgo", cc, ARCH)?;
        let flags = format!("'CFLAGS=-O2 {must_use_profile}' LDFLAGS=-Wl,--hotlink-report=report.json");
        shell(&project, &format!("make CC={cc} PROFDATA=llvm-profdata-22 {flags}")).finish()?;
        project.expect_rewritten("app")?;
        let report = crate::support::read_report(&project.path("report.json"))?;
        assert!(report["profile"]["exact_percent"].as_f64() > Some(99.0), "{cc}: {}", report["profile"]);
    }
    Ok(())
}
