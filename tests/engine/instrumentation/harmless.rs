//! The runtime does nothing that its program could trip over, however that starts and whatever it does to itself.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::{Counts, folder_size, under};
use crate::Workshop;
use crate::support::{ARCHES, HOTLINK, Run, command, text};

/// How many slabs a fresh profile has after a run of `confined.c`.
fn slabs_after(shop: &Workshop, run: &mut Command) -> Result<u64> {
    _ = fs::remove_dir_all(shop.path("prof"));
    run.succeed()?;
    let file = fs::read(fs::read_dir(shop.path("prof"))?.next().context("a file")??.path())?;
    let [first, size] = [24, 32].map(|at| u64::from_le_bytes(file[at..at + 8].try_into().unwrap()));
    Ok((folder_size(shop)? - first) / size)
}

fn without_new_privileges(shop: &Workshop) -> Command {
    under(&["setpriv", "--no-new-privs"], shop, "app")
}

#[test]
fn a_child_gets_a_slab_until_the_program_may_have_a_filter() -> Result<()> {
    let links: [(_, &[_]); _] = [
        ("x86_64", &[]),
        ("x86_64", &["-static", "-DSTATIC"]),
        ("x86_64", &["--skip=^by_"]),
        ("aarch64", &[]),
        ("riscv64", &[]),
    ];
    for (arch, flags) in links {
        let shop = Workshop::new("filters", arch, "gcc")?;
        shop.link("confined.c", "app", &[flags, &["--instrument=prof"]].concat())?;
        let is_watched = flags != ["--skip=^by_"];
        assert_eq!(
            slabs_after(&shop, shop.program("app").arg("fork"))?,
            1 + u64::from(is_watched),
            "{arch} {flags:?}"
        );
        for way in ["prctl", "syscall", "instruction"] {
            let slabs = slabs_after(&shop, without_new_privileges(&shop).args([way, "fork"]))?;
            assert_eq!(slabs, 1, "{arch} {flags:?} {way}");
        }
        assert_eq!(Counts::of(&shop, "prof")?.entries("in_child"), 1, "{arch} {flags:?}");
    }
    Ok(())
}

#[test]
fn children_share_where_a_filter_cannot_be_watched_for_unless_none_is_promised() -> Result<()> {
    let shop = Workshop::new("unwatched", "x86_64", "clang")?;
    shop.link("plugin.c", "libplugin.so", &["-shared", "-fPIC"])?;
    for flags in [&["-fno-plt", "-fno-optimize-sibling-calls"][..], &["./libplugin.so"]] {
        for (promise, slabs) in [(&[][..], 1), (&["--instrument-no-seccomp"], 2)] {
            shop.link("confined.c", "app", &[flags, promise, &["--instrument=prof"]].concat())?;
            assert_eq!(slabs_after(&shop, shop.program("app").arg("fork"))?, slabs, "{flags:?} {promise:?}");
        }
    }
    Ok(())
}

#[test]
fn a_library_that_is_loaded_late_respects_filters_and_files() -> Result<()> {
    let shop = Workshop::new("late", "x86_64", "gcc")?;
    shop.link("plugin.c", "libplugin.so", &["-shared", "-fPIC", "--instrument=prof"])?;
    shop.link("confined.c", "app", &[])?;
    shop.program("app").args(["prctl", "dlopen"]).succeed()?;
    assert!(!shop.path("prof").exists());

    shop.program("app").env("HOTLINK_PROFILE_DIR", "app/prof").args(["reuse-2", "dlopen"]).succeed()?;
    assert_eq!(fs::read(shop.path("data"))?, b"");

    shop.program("app").args(["dlopen", "check-descriptors"]).succeed()?;
    assert_eq!(Counts::of(&shop, "prof")?.entries("step"), 70);
    Ok(())
}

#[test]
fn a_failure_reaches_no_data_file_and_raises_no_signal() -> Result<()> {
    let shop = Workshop::new("complaints", "x86_64", "gcc")?;
    shop.link("confined.c", "app", &["--instrument=prof"])?;
    shop.program("app").arg("check-descriptors").succeed()?;
    shop.program("app").args(["reuse-2", "no-descriptors", "fork"]).succeed()?;
    assert_eq!(fs::read(shop.path("data"))?, b"");
    assert_eq!(Counts::of(&shop, "prof")?.entries("in_child"), 1);

    let (_, unread) = std::io::pipe()?;
    shop.program("app").env("HOTLINK_PROFILE_DIR", "app/prof").stderr(unread).succeed()?;
    let mut limited = under(&["prlimit", "--fsize=0"], &shop, "app");
    limited.env("HOTLINK_PROFILE_DIR", "fresh").stderr(fs::File::create(shop.path("log"))?).succeed()?;
    Ok(())
}

/// Mounting an overlay takes privileges. This shows the lock that lasts there, and that it ends with its process.
#[test]
fn a_running_process_holds_a_lock_outside_the_profile_s_file_system() -> Result<()> {
    let shop = Workshop::new("locks", "x86_64", "gcc")?;
    shop.link("lives.c", "app", &["--instrument=prof"])?;
    let mut server = shop.program("app").arg("serve").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(server.stdout.take().context("a pipe")?);
    output.read_line(&mut String::new())?;
    let file = fs::read_dir(shop.path("prof"))?.next().context("a file")??.metadata()?;
    let byte = (file.dev().wrapping_mul(i32::MAX as u64).wrapping_add(file.ino())) << 7 >> 1;
    let lock = format!(":{} {byte} {byte}", fs::metadata("/dev/zero")?.ino());
    assert!(fs::read_to_string("/proc/locks")?.contains(&lock));
    assert!(server.wait()?.success());
    assert!(!fs::read_to_string("/proc/locks")?.contains(&lock));
    Ok(())
}

#[test]
fn a_library_counts_however_it_starts() -> Result<()> {
    let loaders =
        ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1", "/lib/ld-linux-riscv64-lp64d.so.1"];
    for (arch, loader) in ARCHES.into_iter().zip(loaders) {
        let shop = Workshop::new("starts", arch, "gcc")?;
        let loader = format!("-DLOADER=\"{loader}\"");
        let kinds: [(&[&str], _, _); _] = [
            (&["-nostartfiles"], "", 70),
            (&["-DEXPORTED"], "interposed\nsecond\n", 71),
            (&[&loader, "-Wl,-e,run"], "", 140),
        ];
        for (flags, printed, steps) in kinds {
            _ = fs::remove_dir_all(shop.path("prof"));
            shop.link(
                "starts.c",
                "lib.so",
                &[flags, &["-shared", "-fPIC", "--instrument=prof", "--verify"]].concat(),
            )?;
            if !shop.path("app").exists() {
                shop.link("starts.c", "app", &["-DUSER", "-rdynamic", "./lib.so"])?;
            }
            command(format!("{arch}-linux-gnu-strip")).arg(shop.path("lib.so")).succeed()?;
            assert_eq!(shop.program("app").succeed()?, printed, "{arch} {flags:?}");
            if flags[0] == loader {
                shop.program("lib.so").succeed()?;
            }
            assert_eq!(Counts::of(&shop, "prof")?.entries("step"), steps, "{arch} {flags:?}");
        }
    }
    Ok(())
}

#[test]
fn a_stripped_program_is_counted_with_its_children() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("stripped", arch, "gcc")?;
        shop.link("confined.c", "plain", &["-s", "-rdynamic"])?;
        let rewrite = ["rewrite", "plain", "-o", "app", "--instrument=prof", "--instrument-no-seccomp"];
        command(HOTLINK).current_dir(&shop.folder).args(rewrite).succeed()?;
        assert_eq!(slabs_after(&shop, shop.program("app").arg("fork"))?, 2, "{arch}");
        assert_eq!(Counts::of(&shop, "prof")?.calls("run_child", "in_child"), 1, "{arch}");
    }
    Ok(())
}

/// The stack pointer moves twice, and no register that a function must preserve is touched. So three rules are all
/// that an unwinder needs.
#[test]
fn start_up_code_unwinds_at_every_instruction() -> Result<()> {
    let shop = Workshop::new("start-unwinding", "x86_64", "gcc")?;
    for options in [&["--instrument=prof"][..], &["--shuffle=1", "--hugify"]] {
        for (kind, return_address) in [(&["-shared", "-fPIC"][..], "c-8"), (&[], "u")] {
            shop.link("lives.c", "file", &[options, kind].concat())?;
            let run = |tool, flag| command(tool).arg(flag).arg(shop.path("file")).succeed();
            let code = run("llvm-objdump-22", "--disassemble-symbols=__hotlink_start")?;
            assert!(["%rbx", "%rbp", "%r12", "%r13", "%r14", "%r15"].iter().all(|name| !code.contains(name)));

            let address = |line: &str| u64::from_str_radix(line.split_once(':')?.0.trim(), 16).ok();
            let lines: Vec<_> = code.lines().filter(|line| address(line).is_some()).collect();
            let after_moves = lines.windows(2).filter(|pair| pair[0].ends_with(", %rsp")).map(|pair| pair[1]);
            let expected = ([lines[0]].into_iter().chain(after_moves).filter_map(address))
                .zip([8, 392, 8])
                .map(|(address, depth)| format!("{address:016x} rsp+{depth} {return_address}"));
            let rules = run("readelf", "-wF")?.split_whitespace().collect::<Vec<_>>().join(" ");
            assert!(rules.contains(&expected.collect::<Vec<_>>().join(" ")), "{options:?} {kind:?}");
        }
    }
    Ok(())
}

#[test]
fn hugify_moves_marked_code_on_a_core_without_bti() -> Result<()> {
    let shop = Workshop::new("no-bti", "aarch64", "gcc")?;
    let flags = ["-mbranch-protection=standard", "-Wl,-z,force-bti", "--shuffle=1", "--hugify"];
    let mut bytes = fs::read(shop.link("lives.c", "app", &flags)?)?;
    // qemu claims to collapse the pages, so that call's `svc` becomes `mov x0, #-1`.
    let collapse = [0xd280_0322, 0xd280_1d28, 0xd400_0001].map(u32::to_le_bytes);
    let at = bytes.windows(12).position(|code| code == collapse.as_flattened()).context("MADV_COLLAPSE")?;
    bytes[at + 8..at + 12].copy_from_slice(&0x9280_0000_u32.to_le_bytes());
    fs::write(shop.path("app"), bytes)?;

    let qemu = ["-cpu", "neoverse-n1", "-strace", "-L", "/usr/aarch64-linux-gnu"];
    let calls = text(&command("qemu-aarch64").args(qemu).arg(shop.path("app")).finish()?.stderr);
    assert!(calls.contains("PROT_READ|0x10) = -1") && calls.contains("mremap("), "{calls}");
    Ok(())
}

#[test]
fn hugify_starts_in_a_library_without_a_constructor() -> Result<()> {
    let shop = Workshop::new("huge-library", "riscv64", "gcc")?;
    shop.link("plugin.c", "lib.so", &["-shared", "-fPIC", "-nostartfiles", "--shuffle=1", "--hugify"])?;
    shop.link("starts.c", "app", &["-DUSER", "./lib.so"])?;
    let calls = text(&shop.program("app").env("QEMU_STRACE", "1").finish()?.stderr);
    assert!(calls.contains("MADV_HUGEPAGE"), "{calls}");
    Ok(())
}
