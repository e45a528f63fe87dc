//! Reads the directives at the top of each case.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use regex::Regex;

use crate::mode::{MODES, Mode};
use crate::support::{ARCHES, COMPILERS, Host, PROJECT};

const KEYS: [&str; 9] = ["arch", "cc", "host", "modes", "cflags", "ldflags", "lib", "moved", "left"];
const HOSTS: [&str; 3] = ["lld", "mold", "ld"];

/// `// key: value`, or `// key(condition…): value`.
#[derive(Clone)]
struct Directive {
    key: String,
    conditions: Vec<String>,
    value: String,
}

/// A case with one architecture, compiler and mode: what is compiled once.
pub struct Variant {
    pub source: PathBuf,
    pub arch: &'static str,
    pub compiler: &'static str,
    pub mode: &'static Mode,
    directives: Vec<Directive>,
}

pub fn all_variants() -> Result<Vec<Variant>> {
    let entries = fs::read_dir(Path::new(PROJECT).join("linker-tests/cases"))?;
    let mut sources = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    sources.retain(|source| [".lib.c", ".inc"].iter().all(|part| !source.to_string_lossy().ends_with(part)));
    sources.sort();

    let mut variants = Vec::new();
    for source in sources {
        let directives = read_directives(&source).with_context(|| source.display().to_string())?;
        for (arch, compiler) in ARCHES.into_iter().flat_map(|arch| COMPILERS.map(|compiler| (arch, compiler)))
        {
            let variant = |mode| Variant {
                source: source.clone(),
                arch,
                compiler,
                mode,
                directives: directives.clone(),
            };
            variants.extend(MODES.iter().map(variant).filter(Variant::is_wanted));
        }
    }
    Ok(variants)
}

fn read_directives(source: &Path) -> Result<Vec<Directive>> {
    let syntax = Regex::new(r"^// ([a-z]+)(?:\((.*?)\))?: (.*)$")?;
    let modes: Vec<_> = MODES.iter().map(|mode| mode.name).collect();
    let check = |word: &str, known: &[&str]| {
        ensure!(known.contains(&word), "'{word}' is none of: {}", known.join(" "));
        Ok(())
    };
    let mut directives = Vec::new();
    let text = fs::read_to_string(source)?;
    for parts in
        text.lines().take_while(|line| line.starts_with("//")).filter_map(|line| syntax.captures(line))
    {
        let (key, value) = (&parts[1], &parts[3]);
        let conditions = parts.get(2).map_or("", |conditions| conditions.as_str()).split_whitespace();
        check(key, &KEYS)?;
        conditions.clone().try_for_each(|word| check(word, &[&ARCHES[..], &COMPILERS, &modes].concat()))?;
        let choices = [("arch", &ARCHES[..]), ("cc", &COMPILERS), ("host", &HOSTS), ("modes", &modes)];
        if let Some((_, known)) = choices.iter().find(|(name, _)| *name == key) {
            value.split_whitespace().try_for_each(|word| check(word, known))?;
        }
        let conditions = conditions.map(String::from).collect();
        directives.push(Directive { key: key.into(), conditions, value: value.into() });
    }
    Ok(directives)
}

impl Variant {
    pub fn name(&self) -> String {
        let case = self.source.file_stem().unwrap_or_default().display();
        format!("{case}/{}/{}/{}", self.arch, self.compiler, self.mode.name)
    }

    pub fn has_extension(&self, extension: &str) -> bool {
        self.source.extension().is_some_and(|own| own == extension)
    }

    /// The value of each directive with this key whose conditions all hold.
    pub fn values(&self, key: &str) -> impl Iterator<Item = &str> {
        let holds =
            |condition: &String| [self.arch, self.compiler, self.mode.name].contains(&condition.as_str());
        (self.directives.iter())
            .filter(move |directive| directive.key == key && directive.conditions.iter().all(holds))
            .map(|directive| directive.value.as_str())
    }

    pub fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        self.values(key).flat_map(str::split_whitespace)
    }

    pub fn suits(&self, host: Host) -> bool {
        let name = if host == Host::BuiltInLld { "lld" } else { host.name() };
        self.allows("host", name, true) && self.mode.exists_for(self.arch, host)
    }

    fn is_wanted(&self) -> bool {
        // rustc has a standard library for its own machine only, and needs just one compiler to link.
        let rust_can = self.arch == std::env::consts::ARCH && self.compiler == "gcc";
        self.allows("arch", self.arch, true)
            && self.allows("cc", self.compiler, true)
            && self.allows("modes", self.mode.name, self.mode.name == "default")
            && (rust_can || !self.has_extension("rs"))
    }

    fn allows(&self, key: &str, choice: &str, by_default: bool) -> bool {
        if self.words(key).next().is_none() { by_default } else { self.words(key).any(|word| word == choice) }
    }
}
