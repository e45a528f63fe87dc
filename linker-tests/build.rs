//! Compiling a variant once, and linking and running it many times.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};

use crate::case::Variant;
use crate::support::{self, Host, Run, text};

pub struct Build {
    pub variant: Variant,
    objects: OnceLock<Result<Objects, String>>,
}

struct Objects {
    main: PathBuf,
    library: Option<PathBuf>,
}

/// One test's folder. Each link gets a folder in it, with `program` and perhaps `libcase.so`.
pub struct Workspace<'a> {
    pub variant: &'a Variant,
    pub host: Host,
    pub folder: PathBuf,
    objects: &'a Objects,
}

pub struct Linked {
    pub folder: PathBuf,
    /// The files that hold the case's code. Each one's report is beside it, ending in `.json`.
    pub files: Vec<PathBuf>,
    pub messages: String,
}

impl Build {
    pub fn new(variant: Variant) -> Self {
        Self { variant, objects: OnceLock::new() }
    }
}

fn driver(variant: &Variant) -> Command {
    support::compiler(variant.compiler, variant.arch, variant.has_extension("cpp"))
}

fn compile(variant: &Variant) -> Result<Objects> {
    let folder = support::fresh_folder(&format!("linker-tests/{}/objects", variant.name()))?;
    if variant.has_extension("rs") {
        let main = folder.join("main.a");
        let mut rustc = support::command("rustc");
        rustc.args(["--edition=2024", "--crate-type=staticlib", "--crate-name=case", "-Dwarnings"]);
        rustc.args(variant.words("cflags")).arg(&variant.source).arg("-o").arg(&main).finish()?;
        return Ok(Objects { main, library: None });
    }
    let compile = |mut compiler: Command, source: &Path, flags: &str, name| {
        let object = folder.join(name);
        compiler.args(variant.words("cflags")).args(flags.split_whitespace());
        compiler.arg("-c").arg(source).arg("-o").arg(&object).finish().map(|_| object)
    };
    let library = variant.words("lib").next().map(|name| {
        let compiler = support::compiler(variant.compiler, variant.arch, false);
        compile(compiler, &variant.source.with_file_name(name), "-fPIC", "library.o")
    });
    let main = compile(driver(variant), &variant.source, variant.mode.cflags, "main.o")?;
    Ok(Objects { main, library: library.transpose()? })
}

impl<'a> Workspace<'a> {
    pub fn new(build: &'a Build, host: Host, name: &str) -> Result<Self> {
        let objects =
            build.objects.get_or_init(|| compile(&build.variant).map_err(|error| format!("{error:#}")));
        let objects = objects.as_ref().map_err(|message| anyhow!("{message}"))?;
        let folder = support::fresh_folder(&format!("linker-tests/{name}"))?;
        Ok(Self { variant: &build.variant, host, folder, objects })
    }

    /// Links through hotlink with `option`, or without hotlink if there is none.
    pub fn link(&self, name: &str, option: Option<&str>) -> Result<Linked> {
        let mut linked =
            Linked { folder: self.folder.join(name), files: Vec::new(), messages: String::new() };
        fs::create_dir(&linked.folder)?;
        let mut libraries = Vec::new();
        if let Some(object) = &self.objects.library {
            self.link_file(&mut linked, "libcase.so", object, &["-shared"], option)?;
            libraries = vec!["-L.", "-lcase", "-Wl,-rpath,$ORIGIN"];
        }
        let own = self.variant.words("ldflags").chain(self.variant.mode.ldflags.split_whitespace());
        let flags: Vec<_> = own.chain(libraries).collect();
        if self.variant.mode.name == "shared" {
            self.link_file(&mut linked, "libmain.so", &self.objects.main, &flags, option)?;
            let mut loader = driver(self.variant);
            loader.args(self.host.plain()).args(["-o", "program", "-L.", "-lmain", "-Wl,-rpath,$ORIGIN"]);
            loader.current_dir(&linked.folder).finish()?;
        } else {
            self.link_file(&mut linked, "program", &self.objects.main, &flags, option)?;
        }
        Ok(linked)
    }

    fn link_file(
        &self,
        linked: &mut Linked,
        name: &str,
        object: &Path,
        flags: &[&str],
        option: Option<&str>,
    ) -> Result<()> {
        let mut link = driver(self.variant);
        link.current_dir(&linked.folder).arg(object).args(flags).args(["-o", name]);
        match option {
            None => link.args(self.host.plain()),
            Some(option) => link
                .args(self.host.hosted())
                .arg(format!("-Wl,--hotlink-{option}"))
                .arg(format!("-Wl,--hotlink-verify,--hotlink-report={name}.json")),
        };
        linked.messages += &text(&link.finish()?.stderr);
        linked.files.push(linked.folder.join(name));
        Ok(())
    }

    /// What the program prints. Every case checks itself, so it must also succeed.
    pub fn run(&self, linked: &Linked) -> Result<String> {
        let mut program = support::target_program(self.variant.arch, &linked.folder.join("program"));
        program.current_dir(&linked.folder).succeed()
    }
}
