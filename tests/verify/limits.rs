//! Input that is damaged or past a limit gets an error quickly, and in little memory.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::generated::Program;
use crate::generator::Random;
use crate::support::{self, ARCHES, HOTLINK, Host, PROJECT, Run, text};

/// hotlink with 1 GiB of address space and 20 seconds.
fn capped(folder: &Path, words: &str) -> Command {
    let mut command = support::command_with_limit("prlimit", 20);
    command.args(["--as=1073741824", HOTLINK]).args(words.split(' ')).current_dir(folder);
    command.env("RAYON_NUM_THREADS", "2");
    command
}

fn sample(name: &str, arch: &'static str, more: &str) -> Result<Program> {
    let source = fs::read_to_string(format!("{PROJECT}/tests/verify/sample.cpp"))? + more;
    let program = Program::compile(name, arch, "clang", "-O2", &source)?;
    program.link("input", Host::Lld.plain(), &["-Wl,-q,--build-id"])?;
    Ok(program)
}

#[test]
fn damaged_images_never_crash() -> Result<()> {
    for arch in ARCHES {
        let folder = sample("damaged", arch, "")?.folder;
        capped(&folder, "rewrite input -o output --shuffle=1").finish()?;
        let mut random = Random(1);
        for (name, words) in
            [("input", "rewrite damaged -o unused --shuffle=1 --verify"), ("output", "verify input damaged")]
        {
            let (sound, mut refusals) = (fs::read(folder.join(name))?, 0);
            // Most of an output may be padding.
            let used: Vec<usize> = (0..sound.len())
                .filter(|&index| sound[index / 8 * 8..=index].iter().any(|&byte| byte != 0))
                .collect();
            for _ in 0..25 {
                let mut image = sound.clone();
                (0..8).for_each(|_| image[random.pick(&used)] = random.pick(&[0, 0x7f, 0x80, 0xff]));
                fs::write(folder.join("damaged"), image)?;
                let ended = capped(&folder, words).output()?;
                ensure!(
                    matches!(ended.status.code(), Some(0 | 1)),
                    "{}: {}",
                    folder.display(),
                    text(&ended.stderr)
                );
                refusals += usize::from(!ended.status.success());
            }
            ensure!(refusals > 0, "no damage to the {name} was noticed");
        }
    }
    Ok(())
}

#[test]
fn refusals() -> Result<()> {
    let folder = sample("limits", "x86_64", "")?.folder;
    let nested = format!("---\nunknown: {}", "[".repeat(200_000));
    fs::write(folder.join("nested.yaml"), nested)?;
    let indented: String = (0..4000).map(|depth| format!("{:depth$}a:\n", "")).collect();
    fs::write(folder.join("indented.yaml"), format!("---\n{indented}"))?;
    fs::write(folder.join("text"), "not a program")?;
    for table in ["dynamic", "dynsym"] {
        let mut objcopy = support::command("llvm-objcopy-22");
        objcopy.arg(format!("--set-section-flags=.{table}=readonly")).args(["input", table]);
        objcopy.current_dir(&folder).finish()?;
    }
    capped(&folder, "rewrite input -o output --shuffle=1").finish()?;
    let mut bolt = support::command("/usr/lib/llvm-22/bin/llvm-bolt");
    bolt.args(["input", "-o", "bolted"]).current_dir(&folder).finish()?;
    for (words, cause) in [
        ("rewrite input -o unused --profile=nested.yaml", "nested.yaml"),
        ("rewrite input -o unused --profile=indented.yaml", "indented.yaml"),
        ("rewrite input -o unused --skip=((a{999}){999}){999}", "size limit"),
        ("rewrite output -o unused --shuffle=1", "hotlink has already rewritten"),
        ("rewrite bolted -o unused --shuffle=1", "BOLT has already rewritten"),
        ("rewrite dynamic -o unused --shuffle=1", "is for the loader"),
        ("rewrite dynsym -o unused --shuffle=1", "is for the loader"),
        ("verify input text", "the output is malformed"),
        ("verify output input", "verification failed"),
    ] {
        let message = capped(&folder, words).fail()?;
        ensure!(message.contains(cause), "{words}: {message}");
    }

    let far = r#"extern "C" void far() { asm("lea -0x7ffffff0(%%rip), %%rax" ::: "rax"); }"#;
    let folder = sample("too-far", "x86_64", far)?.folder;
    capped(&folder, "rewrite input -o output --shuffle=1 --verify --report=report.json").finish()?;
    let report: serde_json::Value = serde_json::from_slice(&fs::read(folder.join("report.json"))?)?;
    let stays = |left: &serde_json::Value| left["name"] == "far" && left["reason"] == "no-scratch-register";
    ensure!(report["left"].as_array().is_some_and(|left| left.iter().any(stays)), "{report}");

    let folder = sample("too-large", "x86_64", "char gap[(2ul << 30) - (1 << 16)];")?.folder;
    let message = capped(&folder, "rewrite input -o unused --instrument=unused").fail()?;
    ensure!(message.contains("2 GiB"), "{message}");
    Ok(())
}
