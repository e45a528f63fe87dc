//! Chooses among the programs that count into one folder.

use std::ops::Deref;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3Default;

use super::EXTENSION;
use super::read::{CountsFile, is_unfinished};
use crate::elf::Image;
use crate::profile::names::{LEAST_AGREEMENT, Names, Stems};
use crate::{Error, Result};

pub fn holds_one_program(folder: &Path) -> bool {
    let paths = files_for(folder, None).unwrap_or_default();
    codes(&paths).is_ok_and(|codes| codes.iter().all(|&code| code == codes[0]))
}

fn codes(paths: &[PathBuf]) -> Result<Vec<u64>> {
    paths.iter().map(|path| Ok(CountsFile::open(path)?.code)).collect()
}

/// Before a link: the files of the only program, or else of the one that its inputs define most completely.
pub fn files_within(folder: &Path, defined: &impl Deref<Target = Stems>) -> Option<Vec<PathBuf>> {
    let paths = files_for(folder, None).ok()?;
    let codes = codes(&paths).ok()?;
    let mut chosen = *codes.first()?;
    if codes.iter().any(|&code| code != chosen) {
        let shares = paths.iter().map(|path| Some(stems(path).ok()?.share_in(defined)));
        let shares = shares.collect::<Option<Vec<_>>>()?.into_iter().zip(&codes);
        chosen = *shares.filter(|(share, _)| *share > LEAST_AGREEMENT).max_by(|a, b| a.0.total_cmp(&b.0))?.1;
    }
    Some(with_code(paths, codes, chosen))
}

fn stems(path: &Path) -> Result<Stems> {
    Ok(Stems::of(CountsFile::open(path)?.index()?.routines.iter().map(|routine| &routine.2[..])))
}

fn with_code(paths: Vec<PathBuf>, codes: Vec<u64>, wanted: u64) -> Vec<PathBuf> {
    paths.into_iter().zip(codes).filter(|&(_, code)| code == wanted).map(|(path, _)| path).collect()
}

/// What the oldest files hold as their program's identity.
fn hash_of_code_sections(image: &Image) -> u64 {
    let mut hasher = Xxh3Default::new();
    image
        .loaded_sections()
        .filter(|section| section.is_code())
        .for_each(|section| hasher.update(section.bytes));
    hasher.digest()
}

/// The files of the program with this very code; else those of the one that agrees with it on most function
/// names. With no program given, all of them.
pub fn files_for(folder: &Path, program: Option<(&Image, &Names)>) -> Result<Vec<PathBuf>> {
    let entries =
        std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(Error::io(folder))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
    paths.sort();
    // A run that was killed as it started, or is starting now, must not spoil the others' profiles.
    if !paths.iter().all(|path| is_unfinished(path)) {
        paths.retain(|path| !is_unfinished(path));
    }
    let Some((image, names)) = program else { return Ok(paths) };

    let codes = codes(&paths)?;
    let mut chosen = image.code_identity();
    if !codes.contains(&chosen) {
        chosen = hash_of_code_sections(image);
    }
    if !codes.contains(&chosen) {
        let (ours, mut best) = (names.stems(), LEAST_AGREEMENT);
        for (path, &code) in paths.iter().zip(&codes) {
            let agreement = ours.agreement(&stems(path)?);
            if agreement > best {
                (chosen, best) = (code, agreement);
            }
        }
    }
    Ok(with_code(paths, codes, chosen))
}
