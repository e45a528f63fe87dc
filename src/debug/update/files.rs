//! The source files of one line table, which inlined code may add to.

use std::path::PathBuf;

use foldhash::HashMap;

use crate::debug::read::lines::SourceFile;

#[derive(Default)]
pub struct Files {
    numbers: HashMap<PathBuf, u32>,
    first_added: usize,
    pub added: Vec<SourceFile>,
}

impl Files {
    /// `known` are by number. Compilers repeat file 0 as file 1, which more tools understand, so the last counts.
    pub fn new(known: &[SourceFile]) -> Files {
        let numbers = known.iter().map(SourceFile::path).zip(0..).collect();
        Files { numbers, first_added: known.len(), added: Vec::new() }
    }

    pub fn number_of(&mut self, file: &SourceFile) -> u32 {
        *self.numbers.entry(file.path()).or_insert_with(|| {
            self.added.push(file.clone());
            (self.first_added + self.added.len() - 1) as u32
        })
    }
}
