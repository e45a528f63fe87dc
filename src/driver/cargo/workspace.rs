//! Asking Cargo what there is to build, and having it built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use cargo_config2::Config;
use serde::Deserialize;

use super::rustc_wrapper;
use crate::driver::messages::ChildFailed;

/// These mean what they mean to `cargo build`.
#[derive(clap::Args)]
pub struct Selection {
    /// Package to build; repeatable
    #[arg(short, long, value_name = "NAME")]
    package: Vec<String>,
    /// Build every package in the workspace
    #[arg(long)]
    workspace: bool,
    /// Build only this binary; repeatable
    #[arg(long, value_name = "NAME")]
    bin: Vec<String>,
    /// Build only this example; repeatable
    #[arg(long, value_name = "NAME")]
    example: Vec<String>,
    /// Build only the cdylib
    #[arg(long)]
    lib: bool,
    /// Build for this target
    #[arg(long, value_name = "TRIPLE")]
    target: Option<String>,
    /// Build with this Cargo profile
    #[arg(long, value_name = "NAME", default_value = "release")]
    profile: String,
    /// The default
    #[arg(short, long, conflicts_with = "profile")]
    release: bool,
    /// Features to turn on
    #[arg(short = 'F', long)]
    features: Vec<String>,
    /// Turn on every feature
    #[arg(long)]
    all_features: bool,
    /// Leave the default features off
    #[arg(long)]
    no_default_features: bool,
    /// Path to Cargo.toml
    #[arg(long, value_name = "PATH")]
    manifest_path: Option<PathBuf>,
    /// Folder for everything that is built
    #[arg(long, value_name = "DIR")]
    target_dir: Option<PathBuf>,
    /// Leave Cargo.lock as it is
    #[arg(long)]
    locked: bool,
    /// Use no network
    #[arg(long)]
    offline: bool,
    /// Hide Cargo's messages
    #[arg(short, long)]
    quiet: bool,
}

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
    workspace_default_members: Vec<String>,
    target_directory: PathBuf,
}

#[derive(Deserialize)]
struct Package {
    id: String,
    name: String,
    default_run: Option<String>,
    targets: Vec<Target>,
}

#[derive(Clone, Deserialize)]
pub struct Target {
    #[serde(skip)]
    package: String,
    name: String,
    kind: Vec<String>,
    #[serde(default, rename = "required-features")]
    required_features: Vec<String>,
}

/// One of Cargo's `compiler-artifact` messages.
#[derive(Deserialize)]
struct Artifact {
    package_id: String,
    target: Target,
    filenames: Vec<PathBuf>,
    executable: Option<PathBuf>,
}

pub struct Workspace {
    selection: Selection,
    metadata: Metadata,
    config: Config,
    triple: String,
}

impl Target {
    fn is(&self, kind: &str) -> bool {
        self.kind.iter().any(|own| own == kind)
    }
}

impl Workspace {
    pub fn load(selection: Selection) -> Result<Self> {
        let metadata = output_of(cargo("metadata", &selection).args(["--no-deps", "--format-version=1"]))?;
        let config = Config::load()?;
        let triple = match &config.build_target_for_cli(&selection.target)?[..] {
            [] => config.host_triple()?.into(),
            [triple] => triple.clone(),
            _ => bail!("Cargo is set to build for several targets; choose one with --target"),
        };
        Ok(Self { metadata: serde_json::from_slice(&metadata)?, selection, config, triple })
    }

    pub fn profile_folder(&self) -> PathBuf {
        self.metadata.target_directory.join("hotlink").join(&self.triple)
    }

    pub fn targets(&self) -> Result<Vec<Target>> {
        let Selection { bin, example, lib, all_features, features, .. } = &self.selection;
        let is_named = |target: &Target| {
            target.is("bin") && bin.contains(&target.name)
                || target.is("example") && example.contains(&target.name)
                || target.is("cdylib") && *lib
        };
        let is_on = |feature: &String| {
            features.iter().flat_map(|list| list.split([',', ' '])).any(|on| on == feature)
        };
        let is_default = |target: &Target| {
            (target.is("bin") || target.is("cdylib"))
                && (*all_features || target.required_features.iter().all(is_on))
        };
        let names_some = *lib || !bin.is_empty() || !example.is_empty();

        let mut targets = Vec::new();
        for package in self.packages()? {
            let chosen = package
                .targets
                .iter()
                .filter(|target| if names_some { is_named(target) } else { is_default(target) });
            targets.extend(chosen.map(|target| Target { package: package.id.clone(), ..target.clone() }));
        }
        for name in bin.iter().chain(example) {
            ensure!(
                targets.iter().any(|target| target.name == *name),
                "no target is called {name}; is -p missing?"
            );
        }
        ensure!(
            !targets.is_empty(),
            "there is no binary or cdylib to build; choose one with -p, --bin or --example"
        );
        // Building a binary links its package's cdylib afresh.
        targets.sort_by_key(|target| target.is("cdylib"));
        Ok(targets)
    }

    pub fn program_to_run(&self) -> Result<Target> {
        let mut programs = self.targets()?;
        programs.retain(|target| !target.is("cdylib"));
        if programs.len() > 1 {
            let packages = self.packages()?;
            programs.retain(|target| {
                packages.iter().any(|package| package.default_run.as_ref() == Some(&target.name))
            });
        }
        ensure!(programs.len() == 1, "choose one program to run, with --bin or --example");
        Ok(programs.remove(0))
    }

    pub fn runner(&self, program: &Path) -> Result<Command> {
        let Some(runner) = self.config.runner(&self.triple)? else { return Ok(Command::new(program)) };
        let mut command = Command::from(runner);
        command.arg(program);
        Ok(command)
    }

    /// Returns the file, which holds relocations and is not stripped yet.
    pub fn build_for_rewrite(&self, target: &Target) -> Result<PathBuf> {
        let mut cargo = self.build("rustc", target);
        rustc_wrapper::install(&mut cargo, self.config.build.rustc_wrapper.as_deref())?;
        let messages = output_of(&mut cargo)?;
        let is_library = |file: &PathBuf| file.extension().is_some_and(|extension| extension == "so");
        (messages
            .split(|&byte| byte == b'\n')
            .filter_map(|line| serde_json::from_slice::<Artifact>(line).ok()))
        .rfind(|artifact| artifact.package_id == target.package && artifact.target.kind == target.kind)
        .and_then(|artifact| artifact.executable.or(artifact.filenames.into_iter().find(is_library)))
        .with_context(|| format!("Cargo made no ELF program or shared object for {}", target.name))
    }

    pub fn build_plainly(&self, target: &Target) -> Result<()> {
        output_of(&mut self.build("build", target)).map(drop)
    }

    fn packages(&self) -> Result<Vec<&Package>> {
        let (all, names) = (&self.metadata.packages, &self.selection.package);
        if names.is_empty() {
            let is_default =
                |package: &&Package| self.metadata.workspace_default_members.contains(&package.id);
            return Ok(all
                .iter()
                .filter(|package| self.selection.workspace || is_default(package))
                .collect());
        }
        let find = |name: &String| all.iter().find(|package| package.name == *name);
        names
            .iter()
            .map(|name| find(name).with_context(|| format!("the workspace has no package {name}")))
            .collect()
    }

    fn build(&self, verb: &str, target: &Target) -> Command {
        let selection = &self.selection;
        let mut cargo = cargo(verb, selection);
        cargo.args([
            "--message-format=json-render-diagnostics",
            "--profile",
            &selection.profile,
            "-p",
            &target.package,
        ]);
        cargo.arg(if target.is("cdylib") {
            "--lib".into()
        } else {
            format!("--{}={}", target.kind[0], target.name)
        });
        cargo.args(selection.target.iter().map(|triple| format!("--target={triple}")));
        cargo.args(selection.features.iter().map(|features| format!("--features={features}")));
        cargo.args(selection.all_features.then_some("--all-features"));
        cargo.args(selection.no_default_features.then_some("--no-default-features"));
        cargo
    }
}

fn cargo(verb: &str, selection: &Selection) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo
        .arg(verb)
        .args(selection.locked.then_some("--locked"))
        .args(selection.offline.then_some("--offline"));
    cargo.args(selection.quiet.then_some("--quiet"));
    if let Some(path) = &selection.manifest_path {
        cargo.arg("--manifest-path").arg(path);
    }
    cargo.envs(selection.target_dir.iter().map(|folder| ("CARGO_TARGET_DIR", folder)));
    cargo
}

fn output_of(cargo: &mut Command) -> Result<Vec<u8>> {
    let ended = cargo.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    if ended.status.success() { Ok(ended.stdout) } else { Err(ChildFailed::from(ended.status).into()) }
}
