//! An object's new table of abbreviations: the old one, so that most entries keep their bytes, and additions.

use foldhash::HashMap;

use crate::debug::bytes::Push;
use crate::debug::read::abbreviations::Abbreviations;

pub struct AbbreviationWriter {
    /// By an abbreviation's encoding.
    codes: HashMap<Vec<u8>, u64>,
    last_code: u64,
    table: Vec<u8>,
}

impl AbbreviationWriter {
    pub fn new(old: &Abbreviations) -> Self {
        AbbreviationWriter {
            codes: old
                .list
                .iter()
                .map(|abbreviation| (abbreviation.bytes.into(), abbreviation.code))
                .collect(),
            last_code: old.list.last().map_or(0, |last| last.code),
            table: old.bytes.into(),
        }
    }

    pub fn code(&mut self, abbreviation: &[u8]) -> u64 {
        if let Some(&code) = self.codes.get(abbreviation) {
            return code;
        }
        self.last_code = self.last_code.wrapping_add(1);
        self.codes.insert(abbreviation.into(), self.last_code);
        self.table.push_unsigned(self.last_code);
        self.table.extend_from_slice(abbreviation);
        self.last_code
    }

    /// Without its terminator.
    pub fn finish(self) -> Vec<u8> {
        self.table
    }
}
