//! Asking Cargo about the project, and having it built.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use cargo_config2::Config;
use serde::Deserialize;

use super::arguments::CargoArguments;
use super::images::{Image, Images};
use super::program::{Kind, Program};
use crate::driver::messages::ChildFailed;
use crate::driver::{files, interrupt};

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
    workspace_default_members: Vec<String>,
    target_directory: PathBuf,
    build_directory: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Package {
    id: String,
    name: String,
    default_run: Option<String>,
    dependencies: Vec<Dependency>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    /// None for one that is linked in.
    kind: Option<String>,
}

/// One of Cargo's `compiler-artifact` messages.
#[derive(Deserialize)]
struct Artifact {
    package_id: String,
    target: Target,
    profile: Profile,
    filenames: Vec<PathBuf>,
    executable: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
    crate_types: Vec<String>,
}

#[derive(Deserialize)]
struct Profile {
    test: bool,
}

pub struct Workspace {
    pub arguments: CargoArguments,
    pub config: Config,
    pub triple: String,
    pub images: Images,
    /// What takes the place of the user's `RUSTFLAGS`, in Cargo's encoding.
    pub rustflags: Option<String>,
    metadata: Metadata,
}

impl Workspace {
    pub fn load(arguments: CargoArguments) -> Result<Self> {
        let mut cargo = cargo("metadata");
        cargo.args(["--no-deps", "--format-version=1"]).args(arguments.only(&[
            "--manifest-path",
            "--config",
            "-Z",
        ]));
        cargo.envs(arguments.values("--target-dir").into_iter().map(|folder| ("CARGO_TARGET_DIR", folder)));
        let metadata: Metadata = serde_json::from_slice(&output_of(&mut cargo, false)?)?;
        let config = Config::load()?;
        let triple = match &config.build_target_for_cli(arguments.targets())?[..] {
            [] => config.host_triple()?.into(),
            [triple] => triple.clone(),
            _ => bail!("Cargo is set to build for several targets; choose one with --target"),
        };
        let images = Images(metadata.target_directory.join("hotlink/images"));
        Ok(Self { arguments, config, triple, images, rustflags: None, metadata })
    }

    pub fn profile_folder(&self) -> PathBuf {
        self.metadata.target_directory.join("hotlink").join(&self.triple)
    }

    /// A package with those members of the workspace that are linked into it.
    pub fn with_dependencies<'a>(&'a self, package: &'a str) -> BTreeSet<&'a str> {
        let (mut found, mut waiting) = (BTreeSet::new(), vec![package]);
        while let Some(name) = waiting.pop() {
            let member = self.metadata.packages.iter().find(|package| package.name == name);
            if let Some(member) = member.filter(|_| found.insert(name)) {
                let linked = member.dependencies.iter().filter(|dependency| dependency.kind.is_none());
                waiting.extend(linked.map(|dependency| &*dependency.name));
            }
        }
        found
    }

    /// The option that has `cargo build` make what `cargo run` would, if the user has named no target.
    pub fn choice_to_run(&self) -> Option<String> {
        if !self.arguments.only(&["--bin", "--example"]).is_empty() {
            return None;
        }
        let named = [self.arguments.values("-p"), self.arguments.values("--package")].concat();
        let is_chosen = |package: &&Package| match named[..] {
            [] => self.metadata.workspace_default_members.contains(&package.id),
            _ => named.contains(&OsStr::new(&package.name)),
        };
        let packages = self.metadata.packages.iter().filter(is_chosen);
        Some(match packages.filter_map(|package| package.default_run.as_ref()).collect::<Vec<_>>()[..] {
            [name] => format!("--bin={name}"),
            _ => "--bins".into(),
        })
    }

    /// Has `cargo VERB` build what the arguments and `more` select, and returns the programs with their images.
    pub fn build(&self, verb: &str, more: Option<&str>) -> Result<Vec<(Program, Image)>> {
        let mut programs = self.build_once(verb, more)?;
        let mut is_complete = true;
        for program in &programs {
            if self.images.of(&program.file)?.is_none() {
                // A plain `cargo build` has linked it. Cargo does so again if its own copy is gone.
                let build_folder = self.metadata.build_directory.as_ref();
                remove_cargos_copy(&program.file, build_folder.unwrap_or(&self.metadata.target_directory))?;
                is_complete = false;
            }
        }
        if !is_complete {
            programs = self.build_once(verb, more)?;
        }
        ensure!(
            !programs.is_empty(),
            "there is no binary or cdylib to build; choose one with -p, --bin or --example"
        );
        let with_image = |program: Program| {
            let missing =
                || format!("{} was not linked through hotlink; try `cargo clean`", program.file.display());
            let image = self.images.of(&program.file)?.with_context(missing)?;
            Ok((program, image))
        };
        programs.into_iter().map(with_image).collect()
    }

    /// `cargo VERB`, for the release profile unless the user has named another.
    pub fn command(&self, verb: &str) -> Result<Command> {
        let mut cargo = cargo(verb);
        cargo.args((verb != "bench" && !self.arguments.names_profile()).then_some("--release"));
        cargo.envs(self.rustflags.iter().map(|flags| ("CARGO_ENCODED_RUSTFLAGS", flags)));
        self.images.install(&mut cargo, self.config.build.rustc_wrapper.as_deref())?;
        Ok(cargo)
    }

    fn build_once(&self, verb: &str, more: Option<&str>) -> Result<Vec<Program>> {
        let formats = self.arguments.values("--message-format");
        let wants_json = formats.iter().any(|format| format.as_encoded_bytes().starts_with(b"json"));
        let mut cargo = self.command(verb)?;
        cargo.args(more.filter(|more| !self.arguments.0.contains(&OsString::from(more))));
        if wants_json {
            cargo.args(&self.arguments.0);
        } else {
            cargo
                .args(self.arguments.without("--message-format"))
                .arg("--message-format=json-render-diagnostics");
            cargo.args(
                formats.contains(&OsStr::new("short")).then_some("--message-format=json-diagnostic-short"),
            );
        }
        // With --pgo, build scripts and macros count too, and must not pass for training.
        cargo.env("LLVM_PROFILE_FILE", "/dev/null");
        let messages = output_of(&mut cargo, wants_json)?;
        let artifacts =
            messages.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        Ok(artifacts.filter_map(|artifact| self.program_in(artifact)).collect())
    }

    fn program_in(
        &self,
        Artifact { package_id, target, profile, filenames, executable }: Artifact,
    ) -> Option<Program> {
        let package = self.metadata.packages.iter().find(|package| package.id == package_id)?.name.clone();
        let is = |kind: &str| target.kind.iter().any(|own| own == kind);
        // A cdylib that is only a dependency stays among Cargo's own files.
        let is_library = |file: &PathBuf| {
            target.crate_types.iter().any(|kind| kind == "cdylib")
                && file.extension() == Some(OsStr::new("so"))
                && !files::folder_of(file).ends_with("deps")
        };
        let kind = if profile.test || is("test") || is("bench") {
            Kind::Test
        } else if is("example") {
            Kind::Example
        } else {
            Kind::Product
        };
        Some(Program { file: executable.or(filenames.into_iter().find(is_library))?, package, kind })
    }
}

/// Cargo keeps `app` as `deps/app-HASH`, and `libapp.so` as `deps/libapp.so`.
fn remove_cargos_copy(file: &Path, folder: &Path) -> Result<()> {
    let (name, contents) = (file.file_name().unwrap_or_default().display().to_string(), files::map(file)?);
    let stem = name.trim_end_matches(".so").replace('-', "_");
    let mut folders = vec![folder.to_owned()];
    while let Some(folder) = folders.pop() {
        let is_cargos = ["deps", "examples", "out"].iter().any(|own| folder.ends_with(own));
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let (path, own) = (entry.path(), entry.file_name().display().to_string());
            if entry.file_type()?.is_dir() {
                folders.extend((own != "incremental" && !own.starts_with('.')).then_some(path));
            } else if is_cargos
                && (own == name || own.starts_with(&format!("{stem}-")))
                && files::map(&path).is_ok_and(|copy| *copy == *contents)
            {
                fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
    }
    Ok(())
}

fn cargo(verb: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.arg(verb);
    cargo
}

fn output_of(cargo: &mut Command, is_shown: bool) -> Result<Vec<u8>> {
    let ended =
        interrupt::run(cargo.stdin(Stdio::null()).stdout(Stdio::piped())).context("cannot run cargo")?;
    if is_shown {
        std::io::stdout().write_all(&ended.stdout)?;
    }
    if ended.status.success() { Ok(ended.stdout) } else { Err(ChildFailed::from(ended.status).into()) }
}
