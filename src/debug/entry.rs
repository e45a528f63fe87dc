//! Entries as values: what reading makes, updating changes and writing encodes.

use std::borrow::Cow;
use std::ops::Range;

use gimli::constants::*;

use super::bytes::Field;

#[derive(Clone)]
pub struct Entry<'a> {
    /// Absent from a new entry that nothing refers to.
    pub id: Option<Id>,
    pub tag: DwTag,
    pub attributes: Vec<Attribute<'a>>,
    pub children: Vec<Entry<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Id {
    /// Its offset in the input's section.
    Input(u32),
    /// Its number among the unit's new entries.
    New(u32),
}

pub type Attribute<'a> = (DwAt, Value<'a>);

#[derive(Clone)]
pub enum Value<'a> {
    /// Passed on as it was read. `number` is what the bytes say, if they are a number.
    Encoded {
        form: DwForm,
        number: u64,
        bytes: Cow<'a, [u8]>,
    },
    Number(u64),
    Text(Text),
    Address(u64),
    Entry(Id),
    Expression(Cow<'a, [u8]>),
    /// Also stands for a pair of `DW_AT_low_pc` and `DW_AT_high_pc`, under the name `DW_AT_ranges`.
    Ranges(Vec<Range<u64>>),
    Locations {
        list: Vec<Location<'a>>,
        has_views: bool,
    },
    /// An offset into another section.
    Offset(Target, u64),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Text {
    pub bytes: Vec<u8>,
    /// Where the image's `.debug_str` has it, if it does.
    pub offset: Option<u64>,
}

/// Where a variable is while a range of code runs. A list of ranges has these too, without expressions.
#[derive(Clone, Default)]
pub struct Location<'a> {
    /// [`EVERYWHERE`] for a default location.
    pub range: Range<u64>,
    pub expression: Cow<'a, [u8]>,
    /// gcc numbers the line rows at one address; these are the rows at which the range starts and ends.
    pub views: [u64; 2],
    /// Whether a split unit gave its start as a slot of `.debug_addr`. It keeps that form, because gdb 13
    /// misplaces offsets from a base there.
    pub starts_at_slot: bool,
}

pub const EVERYWHERE: Range<u64> = u64::MAX..u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListKind {
    Ranges,
    Locations,
}

/// A number whose final value is known only when all units have their new sizes.
#[derive(Clone, Copy)]
pub struct Reference {
    pub field: Field,
    pub target: Target,
}

/// What the number of a [`Reference`] means until then.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// An offset into the input's `.debug_info`.
    Entry,
    /// An input address that may be a function's.
    Pointer,
    /// The start of the object's abbreviations.
    Abbreviations,
    /// Offsets into the input's sections.
    Lines,
    Addresses,
    List(ListKind),
    /// Offsets from the first item of the object's new tables.
    NewAddresses,
    NewList(ListKind),
}

impl ListKind {
    pub const ALL: [ListKind; 2] = [ListKind::Ranges, ListKind::Locations];
}

impl Value<'_> {
    pub const TRUE: Value<'static> =
        Value::Encoded { form: DW_FORM_flag, number: 1, bytes: Cow::Borrowed(&[1]) };
}

impl Text {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Text {
        Text { bytes: bytes.into(), offset: None }
    }
}

impl<'a> Entry<'a> {
    pub fn new(tag: DwTag, attributes: Vec<Attribute<'a>>) -> Self {
        Entry { id: None, tag, attributes, children: Vec::new() }
    }

    pub fn get(&self, name: DwAt) -> Option<&Value<'a>> {
        self.attributes.iter().find(|(other, _)| *other == name).map(|(_, value)| value)
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        match self.get(name)? {
            Value::Encoded { number, .. } | Value::Number(number) => Some(*number),
            _ => None,
        }
    }

    /// The code that it covers.
    pub fn ranges(&self) -> &[Range<u64>] {
        if let Some(Value::Ranges(ranges)) = self.get(DW_AT_ranges) { ranges } else { &[] }
    }

    pub fn set(&mut self, name: DwAt, value: Value<'a>) {
        match self.attributes.iter_mut().find(|(other, _)| *other == name) {
            Some((_, old)) => *old = value,
            None => self.attributes.push((name, value)),
        }
    }

    pub fn remove(&mut self, name: DwAt) {
        self.attributes.retain(|(other, _)| *other != name);
    }
}
