//! Compilers, linkers and emulators for the tests. Every program runs under a time limit.

#![allow(dead_code, reason = "each test program uses a part of this")]

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

pub const HOTLINK: &str = env!("CARGO_BIN_EXE_hotlink");
pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
pub const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
pub const ARCHES: [&str; 3] = ["x86_64", "aarch64", "riscv64"];
pub const COMPILERS: [&str; 2] = ["gcc", "clang"];

/// To follow `-Wl,--hotlink-shuffle=SEED`, which runs none of them by itself.
pub const EVERY_PASS: &str = ",--hotlink-inline-small-functions,--hotlink-plt,--hotlink-tail-duplication,\
    --hotlink-shrink-wrap,--hotlink-inline-fast-paths,--hotlink-keep-nops=false,--hotlink-simplify-conditional-tail-calls";

/// Likewise. It has an effect only on x86-64.
pub const NO_STUBS: &str = ",--hotlink-use-old-text";

const INSTALLED_LLD: &str = "/usr/bin/ld.lld-22";

pub static LINKER_DIR: LazyLock<String> = LazyLock::new(|| {
    let printed = command(HOTLINK).arg("linker-dir").env("XDG_CACHE_HOME", SCRATCH).succeed();
    printed.expect("hotlink linker-dir").trim_end().into()
});

/// gcc looks only for `ld.lld`, which Debian's `lld-22` lacks.
static PLAIN_LLD_DIR: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(SCRATCH).join("plain-lld");
    fs::create_dir_all(&folder).expect("a writable target folder");
    let linked = std::os::unix::fs::symlink(INSTALLED_LLD, folder.join("ld.lld"));
    assert!(folder.join("ld.lld").exists(), "{INSTALLED_LLD} is missing: {linked:?}");
    folder
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    Lld,
    Mold,
    Gnu,
    BuiltInLld,
}

impl Host {
    pub const ALL: &[Host] = if cfg!(feature = "lld") {
        &[Host::Lld, Host::Mold, Host::Gnu, Host::BuiltInLld]
    } else {
        &[Host::Lld, Host::Mold, Host::Gnu]
    };

    pub fn name(self) -> &'static str {
        ["lld", "mold", "ld", "built-in"][self as usize]
    }

    /// Compiler flags that choose this linker with no hotlink in between.
    pub fn plain(self) -> Vec<String> {
        let folder = format!("-B{}", PLAIN_LLD_DIR.display());
        // A cross gcc does not look for mold on PATH.
        let folder = if self == Host::Mold { "-B/usr/libexec/mold".into() } else { folder };
        [folder].into_iter().chain(self.choice().filter(|_| self != Host::Mold)).collect()
    }

    /// Compiler flags that choose this linker through hotlink.
    pub fn hosted(self) -> Vec<String> {
        let not_built_in = cfg!(feature = "lld") && self == Host::Lld;
        let linker = not_built_in.then(|| format!("-Wl,--hotlink-linker={INSTALLED_LLD}"));
        [format!("-B{}", *LINKER_DIR)].into_iter().chain(self.choice()).chain(linker).collect()
    }

    fn choice(self) -> Option<String> {
        match self {
            Host::Lld | Host::BuiltInLld => Some("-fuse-ld=lld".into()),
            Host::Mold => Some("-fuse-ld=mold".into()),
            Host::Gnu => None,
        }
    }
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    command_with_limit(program, 120)
}

pub fn command_with_limit(program: impl AsRef<OsStr>, seconds: u32) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--verbose", "--kill-after=5", &seconds.to_string()]).arg(program);
    command.env_remove("HOTLINK_FLAGS").env_remove("HOTLINK_PROFILE_DIR").env("LC_ALL", "C");
    command
}

pub fn compiler(name: &str, arch: &str, is_cxx: bool) -> Command {
    if name == "gcc" {
        return command(format!("{arch}-linux-gnu-{}", if is_cxx { "g++" } else { "gcc" }));
    }
    let mut clang = command(if is_cxx { "clang++-22" } else { "clang-22" });
    clang.arg(format!("--target={arch}-linux-gnu"));
    clang
}

/// Runs a linked program, under qemu if it is for another machine.
pub fn target_program(arch: &str, program: &Path) -> Command {
    if arch == std::env::consts::ARCH {
        return command_with_limit(program, 30);
    }
    let mut qemu = command_with_limit(format!("qemu-{arch}"), 60);
    if arch == "aarch64" {
        // The architected pointer authentication cipher is very slow to emulate.
        qemu.args(["-cpu", "max,pauth-impdef=on"]);
    } else if arch == "riscv64" {
        qemu.args(["-cpu", "rv64,v=true,vext_spec=v1.0"]);
    }
    qemu.args(["-L", &format!("/usr/{arch}-linux-gnu")]).arg(program);
    qemu
}

/// An empty folder that stays for inspection.
pub fn fresh_folder(name: &str) -> Result<PathBuf> {
    let folder = Path::new(SCRATCH).join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

pub fn read_report(path: &Path) -> Result<serde_json::Value> {
    Ok(serde_json::from_slice(&fs::read(path).with_context(|| format!("no report at {}", path.display()))?)?)
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub trait Run {
    /// Runs a command that must succeed.
    fn finish(&mut self) -> Result<Output>;

    /// Runs a command that must fail, and returns its standard error.
    fn fail(&mut self) -> Result<String>;

    /// Runs a command that must succeed, and returns its standard output.
    fn succeed(&mut self) -> Result<String> {
        Ok(text(&self.finish()?.stdout))
    }
}

impl Run for Command {
    fn finish(&mut self) -> Result<Output> {
        let ended = self.output()?;
        ensure!(
            ended.status.success(),
            "{self:?}\n{}\n{}{}",
            ended.status,
            text(&ended.stdout),
            text(&ended.stderr)
        );
        Ok(ended)
    }

    fn fail(&mut self) -> Result<String> {
        let ended = self.output()?;
        // From 124 up, the status tells of a time-out, a missing program or a signal; 101 is a panic.
        ensure!(
            matches!(ended.status.code(), Some(1..=100)),
            "{self:?}\n{}\n{}",
            ended.status,
            text(&ended.stderr)
        );
        Ok(text(&ended.stderr))
    }
}
