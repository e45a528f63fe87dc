//! New bytes, some of which are filled in later.

use crate::debug::bytes::{Field, Push};
use crate::debug::entry::{Id, Reference, Target};

#[derive(Default)]
pub struct Buffer {
    pub bytes: Vec<u8>,
    /// Those that wait for all units.
    pub references: Vec<Reference>,
    /// Those that wait for the end of this unit.
    pub links: Vec<Link>,
}

/// Four bytes or more that name an entry of the same unit.
#[derive(Clone, Copy)]
pub struct Link {
    pub field: Field,
    pub to: Id,
    pub form: LinkForm,
}

#[derive(Clone, Copy)]
pub enum LinkForm {
    InUnit,
    InUnitAsLeb128,
    InSection,
}

impl Buffer {
    pub fn push_reference(&mut self, target: Target, value: u64, len: u8) {
        self.references.push(Reference { field: Field::new(self.bytes.len(), len), target });
        self.bytes.push_fixed(value, len.into());
    }

    pub fn push_link(&mut self, to: Id, form: LinkForm, len: u8) {
        self.links.push(Link { field: Field::new(self.bytes.len(), len), to, form });
        self.bytes.push_fixed(0, len.into());
    }

    /// Moves the contents of `other` to the end.
    pub fn append(&mut self, other: &mut Buffer) {
        let start = self.bytes.len();
        self.references
            .extend(other.references.drain(..).map(|old| Reference { field: old.field.after(start), ..old }));
        self.links.extend(other.links.drain(..).map(|old| Link { field: old.field.after(start), ..old }));
        self.bytes.append(&mut other.bytes);
    }
}

impl AsMut<Vec<u8>> for Buffer {
    fn as_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}
