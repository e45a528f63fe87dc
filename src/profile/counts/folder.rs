//! Chooses among the programs that count into one folder.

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
            let routines = CountsFile::open(path)?.index()?.routines;
            let agreement = ours.agreement(&Stems::of(routines.iter().map(|routine| &*routine.2)));
            if agreement > best {
                (chosen, best) = (code, agreement);
            }
        }
    }
    Ok(paths.into_iter().zip(codes).filter(|&(_, code)| code == chosen).map(|(path, _)| path).collect())
}
