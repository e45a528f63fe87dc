//! Strings that are added to the end of a string section.

use foldhash::HashMap;

use crate::debug::bytes::Push;

pub struct NewStrings<'a> {
    section: &'a [u8],
    added: Vec<u8>,
    offsets: HashMap<Vec<u8>, u64>,
}

impl<'a> NewStrings<'a> {
    pub fn new(section: &'a [u8]) -> Self {
        NewStrings { section, added: Vec::new(), offsets: HashMap::default() }
    }

    pub fn offset_of(&mut self, text: &[u8]) -> u64 {
        *self.offsets.entry(text.into()).or_insert_with(|| {
            let offset = self.section.len() + self.added.len();
            self.added.push_string(text);
            offset as u64
        })
    }

    /// The new section, unless it is the old one.
    pub fn finish(self) -> Option<Vec<u8>> {
        (!self.added.is_empty()).then(|| [self.section, &self.added].concat())
    }
}
