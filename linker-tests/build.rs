//! Compiling a variant once, and linking and running it many times.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};

use crate::case::Variant;
use crate::language::Language;
use crate::linkers::{self, LinkerFlags};
use crate::support::{self, Host, Run, text};

pub struct Build {
    pub variant: Variant,
    objects: OnceLock<Result<Objects, String>>,
}

struct Objects {
    /// The case itself, and then the runtime of its language, if the driver does not add that.
    main: Vec<PathBuf>,
    library: Option<PathBuf>,
}

/// One test's folder. Each link gets a folder in it, with `program` and perhaps `libcase.so`.
pub struct Workspace<'a> {
    pub variant: &'a Variant,
    pub host: Host,
    pub folder: PathBuf,
    objects: &'a Objects,
    linker: LinkerFlags,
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
    match variant.language {
        _ if variant.mode.name == "musl" => support::command("musl-gcc"),
        Language::Fortran => support::command("gfortran"),
        language => support::compiler(variant.compiler, variant.arch, language == Language::Cxx),
    }
}

fn compile(variant: &Variant) -> Result<Objects> {
    let folder = support::fresh_folder(&format!("linker-tests/{}/objects", variant.name()))?;
    if variant.language == Language::Rust {
        let main = folder.join("main.a");
        let mut rustc = support::command("rustc");
        rustc.args(["--edition=2024", "--crate-type=staticlib", "--crate-name=case", "-Dwarnings"]);
        rustc.args(variant.words("cflags")).arg(&variant.source).arg("-o").arg(&main).finish()?;
        return Ok(Objects { main: vec![main], library: None });
    }
    if variant.language == Language::OCaml {
        // The compiler writes beside its source.
        fs::copy(&variant.source, folder.join("case.ml"))?;
        let mut ocamlopt = support::command("ocamlopt");
        ocamlopt.args(variant.words("cflags")).args(["-output-obj", "case.ml", "-o", "main.o"]);
        ocamlopt.current_dir(&folder).finish()?;
        let runtime =
            Path::new(support::command("ocamlopt").arg("-where").succeed()?.trim_end()).join("libasmrun.a");
        return Ok(Objects { main: vec![folder.join("main.o"), runtime], library: None });
    }
    let compile = |mut compiler: Command, source: &Path, flags: &str, name| {
        let object = folder.join(name);
        compiler.args(variant.words("cflags")).args(flags.split_whitespace());
        compiler.current_dir(&folder).arg("-c").arg(source).arg("-o").arg(&object).finish().map(|_| object)
    };
    let library = variant.words("lib").next().map(|name| {
        let compiler = support::compiler(variant.compiler, variant.arch, false);
        compile(compiler, &variant.source.with_file_name(name), "-fPIC", "library.o")
    });
    let main = compile(driver(variant), &variant.source, variant.mode.cflags, "main.o")?;
    Ok(Objects { main: vec![main], library: library.transpose()? })
}

impl<'a> Workspace<'a> {
    pub fn new(build: &'a Build, host: Host, name: &str) -> Result<Self> {
        let objects =
            build.objects.get_or_init(|| compile(&build.variant).map_err(|error| format!("{error:#}")));
        let objects = objects.as_ref().map_err(|message| anyhow!("{message}"))?;
        let folder = support::fresh_folder(&format!("linker-tests/{name}"))?;
        let linker = linkers::flags(host, build.variant.arch, &folder)?;
        Ok(Self { variant: &build.variant, host, folder, objects, linker })
    }

    /// Links through hotlink with `option`, or without hotlink if there is none.
    pub fn link(&self, name: &str, option: Option<&str>) -> Result<Linked> {
        let mut linked =
            Linked { folder: self.folder.join(name), files: Vec::new(), messages: String::new() };
        fs::create_dir(&linked.folder)?;
        let mut libraries = Vec::new();
        if let Some(object) = &self.objects.library {
            self.link_file(&mut linked, "libcase.so", std::slice::from_ref(object), &["-shared"], option)?;
            libraries = vec!["-L.", "-lcase", "-Wl,-rpath,$ORIGIN"];
        }
        let own = self.variant.words("ldflags").chain(self.variant.mode.ldflags.split_whitespace());
        let flags: Vec<_> = own.chain(libraries).collect();
        if self.variant.mode.name == "shared" {
            self.link_file(&mut linked, "libmain.so", &self.objects.main, &flags, option)?;
            let mut loader = driver(self.variant);
            loader.args(&self.linker.plain).args(["-o", "program", "-L.", "-lmain", "-Wl,-rpath,$ORIGIN"]);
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
        objects: &[PathBuf],
        flags: &[&str],
        option: Option<&str>,
    ) -> Result<()> {
        let mut link = driver(self.variant);
        link.current_dir(&linked.folder).args(objects).args(flags).args(["-o", name]);
        match option {
            None => link.args(&self.linker.plain),
            Some(option) => link
                .args(&self.linker.hosted)
                .arg(format!("-Wl,--hotlink-{option}"))
                .arg(format!("-Wl,--hotlink-verify,--hotlink-report={name}.json")),
        };
        linked.messages += &text(&link.finish()?.stderr);
        linked.files.push(linked.folder.join(name));
        Ok(())
    }

    /// Runs `hotlink rewrite` on the files of a link. `options` are written as for [`Self::link`].
    pub fn rewrite(&self, input: &Linked, name: &str, options: &str) -> Result<Linked> {
        let folder = self.folder.join(name);
        support::command("cp").arg("-r").args([&input.folder, &folder]).finish()?;
        let mut files = Vec::new();
        for file in &input.files {
            let output = folder.join(file.strip_prefix(&input.folder)?);
            let mut hotlink = support::command(support::HOTLINK);
            hotlink.arg("rewrite").arg(file).arg("-o").arg(&output);
            hotlink.args(options.split(",--hotlink-").map(|option| format!("--{option}")));
            hotlink.args(["--verify", &format!("--report={}.json", output.display())]).finish()?;
            files.push(output);
        }
        Ok(Linked { folder, files, messages: String::new() })
    }

    pub fn strip(&self, linked: &Linked) -> Result<()> {
        let mut strip = support::command(format!("{}-linux-gnu-strip", self.variant.arch));
        let messages = strip.args(&linked.files).finish()?.stderr;
        ensure!(messages.is_empty(), "strip complains: {}", text(&messages));
        Ok(())
    }

    /// What the program prints. Every case checks itself, so it must also succeed.
    pub fn run(&self, linked: &Linked) -> Result<String> {
        let mut program = support::target_program(self.variant.arch, &linked.folder.join("program"));
        program.current_dir(&linked.folder).succeed()
    }
}
