//! Changes to `.debug_info`. None alters the size of an entry.

use super::bytes::{store, store_padded};
use super::lists::Kind;
use super::unit::Field;

#[derive(Clone, Copy)]
pub enum Value {
    Fixed(u64),
    Leb128(u64),
    /// An offset from the first list in the object's new table, which has no place yet.
    List(Kind, u64),
}

/// Turns an entry's `DW_AT_high_pc` into `DW_AT_ranges`.
pub struct Conversion {
    pub code: Field,
    pub new_code: u64,
    /// `DW_AT_low_pc`, if its bytes are needed.
    pub dropped: Option<Field>,
    pub high: Field,
    pub ranges: Value,
    pub ranges_len: u8,
    /// The size of the block that takes up the bytes that are left, with its length.
    pub spare: u8,
}

#[derive(Default)]
pub struct Edits {
    values: Vec<(Field, Value)>,
    pub conversions: Vec<Conversion>,
}

impl Value {
    fn store(self, field: &mut [u8], first_lists: [usize; 2]) {
        match self {
            Value::Fixed(value) => store(field, value),
            Value::Leb128(value) => store_padded(field, value),
            Value::List(kind, offset) => store(field, offset.wrapping_add(first_lists[kind as usize] as u64)),
        }
    }
}

impl Edits {
    pub fn set(&mut self, field: Field, value: Value) {
        self.values.push((field, value));
    }

    /// A conversion shifts bytes within its entry, so this must come after any other change to that.
    pub fn apply(&self, section: &mut [u8], first_lists: [usize; 2]) {
        for (field, value) in &self.values {
            value.store(&mut section[field.range()], first_lists);
        }
        let mut attributes = Vec::new();
        for conversion in &self.conversions {
            let (mut buffer, len) = ([0; 64], usize::from(conversion.ranges_len));
            conversion.ranges.store(&mut buffer[..len], first_lists);
            buffer[len] = conversion.spare.saturating_sub(1);
            let ranges = &buffer[..len + usize::from(conversion.spare)];
            let code = conversion.code.range();
            let dropped = conversion.dropped.map_or(code.end..code.end, Field::range);
            let mut parts = [(dropped, &[][..]), (conversion.high.range(), ranges)];
            parts.sort_by_key(|(old, _)| old.start);

            attributes.clear();
            let mut end = code.end;
            for (old, new) in parts {
                attributes.extend_from_slice(&section[end..old.start]);
                attributes.extend_from_slice(new);
                end = old.end;
            }
            let code_end = end - attributes.len();
            store_padded(&mut section[code.start..code_end], conversion.new_code);
            section[code_end..end].copy_from_slice(&attributes);
        }
    }
}
