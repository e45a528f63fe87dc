//! Properties of the rewriter's output that running a small program does not show.

#[path = "../support/mod.rs"]
mod support;

mod alignment;
mod far;
mod fast_paths;
mod instrumentation;
mod output;
mod passes;
mod sframe;
mod stripped;

use std::path::{Path, PathBuf};

use anyhow::Result;
use support::{Host, PROJECT, Run, command, compiler, fresh_folder, read_report, target_program};

/// A folder in which programs for one machine are built with one compiler and lld.
struct Workshop {
    folder: PathBuf,
    arch: &'static str,
    cc: &'static str,
}

impl Workshop {
    fn new(name: &str, arch: &'static str, cc: &'static str) -> Result<Workshop> {
        Ok(Workshop { folder: fresh_folder(&format!("engine/{name}-{arch}-{cc}"))?, arch, cc })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Builds a file of `programs/` or of the folder. A flag that starts with `--` is hotlink's.
    fn link(&self, source: &str, output: &str, flags: &[&str]) -> Result<PathBuf> {
        let shipped = Path::new(PROJECT).join("tests/engine/programs").join(source);
        let mut cc = compiler(self.cc, self.arch, source.ends_with(".cpp"));
        cc.current_dir(&self.folder).args(Host::Lld.hosted()).args(["-O2", "-o", output]);
        cc.arg(if shipped.exists() { shipped } else { self.path(source) });
        cc.args(flags.iter().map(|flag| {
            flag.strip_prefix("--").map_or(flag.to_string(), |own| format!("-Wl,--hotlink-{own}"))
        }));
        cc.succeed()?;
        Ok(self.path(output))
    }

    fn program(&self, name: &str) -> std::process::Command {
        let mut program = target_program(self.arch, &self.path(name));
        program.current_dir(&self.folder);
        program
    }

    fn report(&self) -> Result<serde_json::Value> {
        read_report(&self.path("report.json"))
    }

    /// The address, length and text of each instruction in a section.
    fn disassemble(&self, name: &str, section: &str) -> Result<Vec<(u64, usize, String)>> {
        // The room has usually become the end of `.text`, but it counts as the section of new code here.
        let symbols = command("llvm-nm-22").arg(self.path(name)).succeed()?;
        let room = symbols.lines().find_map(|line| line.strip_suffix(" t __hotlink_code"));
        let choice = match (section, room) {
            (".text.hotlink", Some(start)) => format!("--start-address=0x{start}"),
            (".text", Some(start)) => format!("--stop-address=0x{start}"),
            _ => format!("--section={section}"),
        };
        let listing = command("llvm-objdump-22").args(["-d", &choice]).arg(self.path(name)).succeed()?;
        let parse = |line: &str| {
            let (address, rest) = line.split_once(": ")?;
            let (bytes, text) = rest.split_once('\t')?;
            let len = bytes.bytes().filter(u8::is_ascii_hexdigit).count() / 2;
            Some((u64::from_str_radix(address.trim(), 16).ok()?, len, text.replace('\t', " ")))
        };
        Ok(listing.lines().filter_map(parse).collect())
    }
}
