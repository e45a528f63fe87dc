//! What hotlink needs to know about the linker's own arguments. All else passes through unread.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::name::{Flavor, MACHINES};
use super::option::{self, Argument, NAME_INPUTS};
use super::script::Scripts;
use crate::capi::arguments::PREFIX;
use crate::driver::files::{self, STANDARD_OUTPUT};

/// Options with which the user has taken the order of sections in hand.
const ORDER_SECTIONS: &str = "symbol-ordering-file call-graph-ordering-file section-ordering-file sort-section \
    shuffle-sections randomize-section-padding bp-startup-sort bp-compression-sort section-start unique";

/// Something that the line has the linker take code and data from.
pub enum Linked {
    Path(PathBuf),
    Library { name: OsString, is_static: bool },
}

#[derive(Default)]
pub struct LinkLine {
    /// The arguments without those that strip or ask for a map.
    pub kept: Vec<OsString>,
    /// The linker's own options that the library acts on, as the library spells them.
    pub delegated: Vec<OsString>,
    pub output: PathBuf,
    /// The objects, libraries and scripts that are named by their paths.
    pub inputs: Vec<PathBuf>,
    pub linked: Vec<Linked>,
    pub library_folders: Vec<PathBuf>,
    pub sysroot: Option<PathBuf>,
    pub map: Option<PathBuf>,
    pub dependency_file: Option<PathBuf>,
    pub import_library: Option<PathBuf>,
    pub emulation: Option<String>,
    pub emits_relocations: bool,
    pub omits_section_headers: bool,
    pub keeps_names_mangled: bool,
    pub is_position_independent: bool,
    pub orders_sections: bool,
    /// The line says whether to pack relocations.
    pub chooses_packing: bool,
    /// `-O2` or `--branch-to-branch`.
    pub may_shortcut_branches: bool,
    pub merges_debug_names: bool,
    /// A linker script lays out sections, or may do so.
    pub has_script: bool,
    /// The linker names something after its output, in the image or beside it.
    pub uses_output_name: bool,
    /// The linker prints something once the image is written.
    pub prints_afterwards: bool,
    /// `--version` or `--help`: nothing will be linked.
    pub only_asks: bool,
    /// Why this link makes nothing that hotlink can rewrite.
    pub unserved: Option<String>,
    /// Whether `-l` takes only archives at this point of the line. The others are those of `--push-state`.
    wants_archives: (bool, Vec<bool>),
}

impl LinkLine {
    pub fn parse(words: &[OsString], flavor: Flavor) -> Self {
        let mut line = Self { delegated: vec!["--build-id=none".into()], ..Self::default() };
        option::arguments(words, flavor).for_each(|argument| line.take(&argument, flavor));
        line.delegated.extend(line.omits_section_headers.then(|| "--strip-all".into()));
        if let (Some(emulation), None) = (&line.emulation, line.triple()) {
            line.unserved = Some(format!("hotlink does not serve the machine {emulation}"));
        }
        line
    }

    /// Adds what only the files and the environment can tell. A link without hotlink's options is spared that.
    pub fn complete(&mut self, flavor: Flavor) {
        let scripts = Scripts::read(&self.inputs, &self.library_folders);
        self.has_script |= scripts.lay_out_sections;
        if self.output.as_os_str().is_empty() {
            self.output = scripts.output.unwrap_or("a.out".into());
        }
        if self.output == OsStr::new("-") || files::is_special(&self.output) {
            self.unserved = Some("it is not a regular file".into());
        }
        if flavor == Flavor::Gnu {
            self.map = self.map.take().map(|map| gnu_map_path(map, &self.output));
        }
        let variable = |name| std::env::var(name).unwrap_or_default();
        self.uses_output_name |= variable("COLLECT_GCC_OPTIONS").contains("-save-temps")
            || ["LLD_REPRODUCE", "MOLD_REPRO"].iter().any(|name| !variable(name).is_empty());
    }

    pub fn triple(&self) -> Option<&'static str> {
        let emulation = self.emulation.as_deref()?;
        MACHINES.iter().find(|(_, emulations)| emulations.contains(&emulation)).map(|(triple, _)| *triple)
    }

    fn take(&mut self, &Argument { name, value, words }: &Argument, flavor: Flavor) {
        let text = value.and_then(OsStr::to_str).unwrap_or_default();
        let path = || PathBuf::from(value.unwrap_or_default());
        match (name, text) {
            // These would hide what the rewrite needs, so they are applied after it.
            ("s" | "strip-all", _) => return self.delegated.push("--strip-all".into()),
            ("S" | "strip-debug", _) => return self.delegated.push("--strip-debug".into()),
            ("x" | "discard-all", _) => return self.delegated.push("--discard-all".into()),
            ("z", "nosectionheader" | "sectionheader") => {
                self.omits_section_headers = text == "nosectionheader";
                return;
            }

            ("o" | "output", _) => self.output = path(),
            ("L" | "library-path", _) => self.library_folders.push(path()),
            ("sysroot", _) => self.sysroot = Some(path()),
            ("", _) => self.linked.push(Linked::Path(path())),
            ("l" | "library", _) => {
                self.linked.push(Linked::Library { name: path().into(), is_static: self.wants_archives.0 });
            }
            ("static" | "Bstatic" | "dn" | "non_shared", _) => self.wants_archives.0 = true,
            ("Bdynamic" | "dy" | "call_shared", _) => self.wants_archives.0 = false,
            ("push-state", _) => self.wants_archives.1.push(self.wants_archives.0),
            ("pop-state", _) => self.wants_archives.0 = self.wants_archives.1.pop().unwrap_or_default(),
            ("Map" | "M" | "print-map", _) => return self.ask_for_map(value.filter(|_| text != "-"), flavor),
            ("dependency-file", "-") if flavor == Flavor::Lld => {
                self.dependency_file = Some(STANDARD_OUTPUT.into());
            }
            ("dependency-file", _) => self.dependency_file = Some(path()),
            ("out-implib", _) if flavor == Flavor::Gnu => self.import_library = Some(path()),

            ("m", _) => self.emulation = Some(text.into()),
            ("q" | "emit-relocs", _) => self.emits_relocations = true,
            ("demangle" | "no-demangle", _) => self.keeps_names_mangled = name == "no-demangle",
            ("O", _) => self.may_shortcut_branches |= text.parse().is_ok_and(|level: u32| level >= 2),
            ("branch-to-branch", _) => self.may_shortcut_branches = true,
            ("debug-names" | "no-debug-names", _) => self.merges_debug_names = name == "debug-names",
            ("T" | "script" | "default-script" | "dT", _) => self.has_script = true,
            ("pie" | "pic-executable" | "shared" | "Bshareable", _) => self.is_position_independent = true,
            ("no-pie", _) => self.is_position_independent = false,
            ("pack-dyn-relocs", _) | ("z", "pack-relative-relocs" | "nopack-relative-relocs") => {
                self.chooses_packing = true;
            }
            _ if option::is_among(ORDER_SECTIONS, name) => self.orders_sections = true,
            ("stats" | "perf", _) => self.prints_afterwards = true,
            ("version" | "help", _) => self.only_asks = true,

            ("build-id", _) if value.is_none() => self.delegated.push("--build-id=sha1".into()),
            ("build-id", _) => self.delegated.push(format!("--build-id={text}").into()),
            ("no-build-id", _) => self.delegated.push("--build-id=none".into()),
            ("threads" | "thread-count", _) if text.parse::<usize>().is_ok() => {
                self.delegated.push(format!("{PREFIX}threads={text}").into());
            }

            _ if uses_output_name(name, text, flavor) => self.uses_output_name = true,
            _ if makes_no_program(name, text) => {
                self.unserved = Some(format!("{} was given", words[0].display()));
            }
            _ => {}
        }
        if name.is_empty() || option::is_among(NAME_INPUTS, name) {
            self.inputs.push(path());
        }
        self.kept.extend_from_slice(words);
    }

    /// Asked for both, lld prints the map, mold writes the file, and GNU ld does what came last.
    fn ask_for_map(&mut self, file: Option<&OsStr>, flavor: Flavor) {
        let is_settled = match flavor {
            Flavor::Gnu => false,
            Flavor::Lld => self.map.as_ref().is_some_and(|map| map == STANDARD_OUTPUT),
            Flavor::Mold => self.map.is_some() && file.is_none(),
        };
        if !is_settled {
            self.map = Some(file.map_or(STANDARD_OUTPUT.into(), PathBuf::from));
        }
    }
}

fn uses_output_name(option: &str, value: &str, flavor: Flavor) -> bool {
    match option {
        "save-temps" | "repro" | "reproduce" => true,
        "time-trace" => value.is_empty(),
        "plugin-opt" => value.ends_with("save-temps"),
        // GNU ld takes only the last component, which its temporary output shares.
        "default-symver" => flavor != Flavor::Gnu,
        _ => false,
    }
}

/// Whether the option makes the output something other than one whole executable or shared object.
fn makes_no_program(option: &str, value: &str) -> bool {
    match option {
        "r" | "i" | "Ur" | "relocatable" | "separate-debug-file" | "force-exe-suffix" => true,
        "lto-emit-asm" | "lto-emit-llvm" | "thinlto-index-only" => true,
        "plugin-opt" => value.starts_with("emit-") || value.starts_with("thinlto-index-only"),
        "oformat" => !value.starts_with("elf"),
        _ => false,
    }
}

/// To GNU ld, `%` stands for the output's path, and a folder for a file in it that is named after the output.
fn gnu_map_path(map: PathBuf, output: &Path) -> PathBuf {
    let (pattern, name) = (map.as_os_str().as_bytes(), output.as_os_str().as_bytes());
    let parts = match memchr::memchr(b'%', pattern) {
        Some(at) if at + 1 == pattern.len() => [&pattern[..at], name, b".map"].concat(),
        Some(at) => [&pattern[..at], name, &pattern[at + 1..]].concat(),
        None if map.is_dir() => {
            [pattern, b"/", output.file_name().unwrap_or_default().as_bytes(), b".map"].concat()
        }
        None => return map,
    };
    OsString::from_vec(parts).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, flavor: Flavor) -> LinkLine {
        let mut line = LinkLine::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>(), flavor);
        line.complete(flavor);
        line
    }

    #[test]
    fn finds_the_output_however_it_is_spelled() {
        let last_counts = "-o c -o a=b -orphan-handling=warn -out-implib d";
        for line in ["-o a=b", "-oa=b", "--output=a=b", "--output a=b", "--outp a=b", last_counts] {
            assert_eq!(parse(line, Flavor::Gnu).output, OsStr::new("a=b"), "{line}");
        }
    }

    #[test]
    fn a_value_is_neither_an_option_nor_an_input() {
        let line = parse("-soname -s -mllvm -r -S --entry start a.o", Flavor::Lld);
        assert_eq!(line.kept, ["-soname", "-s", "-mllvm", "-r", "--entry", "start", "a.o"]);
        assert_eq!(line.delegated, ["--build-id=none", "--strip-debug"]);
        assert!(line.unserved.is_none() && line.inputs == [Path::new("a.o")]);
    }

    #[test]
    fn only_gnu_ld_takes_abbreviations() {
        assert!(
            parse("-emit", Flavor::Gnu).emits_relocations && !parse("-emit", Flavor::Lld).emits_relocations
        );
        assert_eq!(parse("--strip-d --strip-de", Flavor::Gnu).kept, ["--strip-d"]);
    }

    #[test]
    fn knows_the_links_that_it_cannot_serve() {
        for line in ["-r", "-melf_i386", "-m aarch64linuxb", "--oformat binary", "-o /dev/null", "-o -"] {
            assert!(parse(line, Flavor::Gnu).unserved.is_some(), "{line}");
        }
        for line in
            ["-melf64lriscv --oformat=elf64-littleriscv", "-melf64lriscv_lp64", "-m elf64lriscv_lp64f"]
        {
            assert_eq!(parse(line, Flavor::Gnu).triple(), Some("riscv64-linux-gnu"), "{line}");
        }
    }
}
