//! Reads the directives at the top of each case.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use regex::Regex;

use crate::language::Language;
use crate::linkers;
use crate::mode::{MODES, Mode};
use crate::support::{ARCHES, COMPILERS, Host, PROJECT};

const KEYS: [&str; 10] =
    ["arch", "cc", "host", "modes", "checks", "cflags", "ldflags", "lib", "moved", "left"];
pub const CHECK_NAMES: [&str; 3] = ["shuffle", "profile", "stripped"];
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
    pub language: Language,
    pub arch: &'static str,
    pub compiler: &'static str,
    pub mode: &'static Mode,
    directives: Vec<Directive>,
}

pub fn all_variants() -> Result<Vec<Variant>> {
    let entries = fs::read_dir(Path::new(PROJECT).join("linker-tests/cases"))?;
    let mut sources = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    sources.sort();

    let mut variants = Vec::new();
    for source in sources {
        let Some(language) = Language::of(&source) else { continue };
        let directives = read_directives(&source, language).with_context(|| source.display().to_string())?;
        for (arch, mode) in ARCHES.into_iter().flat_map(|arch| MODES.iter().map(move |mode| (arch, mode))) {
            let variant = |compiler| Variant {
                source: source.clone(),
                language,
                arch,
                compiler,
                mode,
                directives: directives.clone(),
            };
            variants.extend(COMPILERS.map(variant).into_iter().filter(Variant::is_wanted));
        }
    }
    Ok(variants)
}

fn read_directives(source: &Path, language: Language) -> Result<Vec<Directive>> {
    let syntax = Regex::new(r"^ ([a-z]+)(?:\((.*?)\))?: (.*)$")?;
    let modes: Vec<_> = MODES.iter().map(|mode| mode.name).collect();
    let check = |word: &str, known: &[&str]| {
        ensure!(known.contains(&word), "'{word}' is none of: {}", known.join(" "));
        Ok(())
    };
    let mut directives = Vec::new();
    let text = fs::read_to_string(source)?;
    let (opening, closing) = language.comment();
    let comments = text.lines().map_while(|line| line.strip_prefix(opening)?.strip_suffix(closing));
    for parts in comments.filter_map(|comment| syntax.captures(comment)) {
        let (key, value) = (&parts[1], &parts[3]);
        let conditions = parts.get(2).map_or("", |conditions| conditions.as_str()).split_whitespace();
        check(key, &KEYS)?;
        conditions.clone().try_for_each(|word| check(word, &[&ARCHES[..], &COMPILERS, &modes].concat()))?;
        let choices = [
            ("arch", &ARCHES[..]),
            ("cc", &COMPILERS),
            ("host", &HOSTS),
            ("modes", &modes),
            ("checks", &CHECK_NAMES),
        ];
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

    /// The variants of one case for one architecture are a family, and take turns in CI.
    pub fn family(&self) -> (&OsStr, &str) {
        (self.source.file_stem().unwrap_or_default(), self.arch)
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

    pub fn suits(&self, host: Host, check: &str) -> bool {
        let name = if host == Host::BuiltInLld { "lld" } else { host.name() };
        self.allows("host", name, true)
            && self.allows("checks", check, true)
            && self.mode.exists_for(self.arch, host)
            && linkers::is_wanted(host, self.arch)
    }

    fn is_wanted(&self) -> bool {
        let is_native = self.arch == std::env::consts::ARCH && self.compiler == "gcc";
        self.allows("arch", self.arch, true)
            && self.allows("cc", self.compiler, true)
            && self.allows("modes", self.mode.name, self.mode.name == "default")
            && (is_native || self.language.has_cross_compilers() && self.mode.name != "musl")
    }

    fn allows(&self, key: &str, choice: &str, by_default: bool) -> bool {
        if self.words(key).next().is_none() { by_default } else { self.words(key).any(|word| word == choice) }
    }
}
