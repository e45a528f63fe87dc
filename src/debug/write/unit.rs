//! Writes one unit afresh, in one pass over it.
//!
//! Most entries describe types, and are copied as bytes. The others are decoded, updated and encoded: a function
//! with all that is below it, and anything else alone.

use gimli::constants::*;

use super::buffer::{Buffer, Link, LinkForm};
use super::entries::Encoder;
use super::offsets::Offsets;
use crate::debug::bytes::{Field, set_length, store, store_padded};
use crate::debug::entry::{Attribute, Id, Reference, Target, Value};
use crate::debug::fault::{Fault, Result};
use crate::debug::read::abbreviations::Abbreviation;
use crate::debug::read::entries::Decoder;
use crate::debug::read::unit::{Cursor, Home, Unit};
use crate::debug::update::entries::Updater;
use crate::debug::update::inlined::Named;

pub struct NewUnit {
    pub bytes: Vec<u8>,
    pub references: Vec<Reference>,
    pub offsets: Offsets,
    pub named: Vec<Named>,
}

/// How a root changes, apart from following its own code.
#[derive(Default)]
pub struct RootChanges<'c> {
    pub adopted: &'c [std::ops::Range<u64>],
    pub attributes: Vec<Attribute<'c>>,
    pub split_id: Option<u64>,
}

pub fn write(
    unit: &Unit,
    changes: RootChanges,
    mut updater: Updater,
    mut encoder: Encoder,
) -> Result<NewUnit> {
    let mut decoder = Decoder::at(unit, unit.first_entry)?;
    let had_children = write_root(&mut decoder, changes, &updater, &mut encoder)?;
    let has_children = had_children || updater.will_add_entries();

    let mut depth = usize::from(had_children);
    while depth > 0 && !decoder.cursor.is_at_end() {
        let offset = decoder.cursor.offset();
        encoder.offsets.record(Id::Input(offset as u32), encoder.output.bytes.len());
        let Some(abbreviation) = decoder.cursor.abbreviation()? else {
            depth -= 1;
            encoder.output.bytes.extend((depth > 0).then_some(0));
            continue;
        };
        if abbreviation.is_plain {
            copy(&mut decoder.cursor, offset, abbreviation, &mut encoder.output)?;
        } else if abbreviation.is_function() {
            let mut entry = decoder.entry(offset, abbreviation)?;
            if abbreviation.has_children {
                entry.children = decoder.children()?;
            }
            let (moved, kept) = updater.function(entry);
            [moved].iter().chain(&kept).try_for_each(|entry| encoder.tree(entry))?;
            continue;
        } else {
            let mut entry = decoder.entry(offset, abbreviation)?;
            updater.attributes(&mut entry);
            encoder.entry(&entry, abbreviation.has_children)?;
        }
        depth += usize::from(abbreviation.has_children);
    }
    if depth > 1 {
        return Err(Fault::Malformed("it ends within an entry"));
    }

    let (added, named) = updater.finish();
    added.iter().try_for_each(|entry| encoder.tree(entry))?;
    encoder.output.bytes.extend(has_children.then_some(0));
    set_length(&mut encoder.output.bytes, unit.encoding.format);

    let Encoder { mut output, offsets, lists, .. } = encoder;
    let offsets = offsets.finish();
    resolve_links(&mut output, unit, &offsets)?;
    for (lists, mut read) in lists.into_iter().zip(decoder.lists_read) {
        resolve_links(&mut lists.lists, unit, &offsets)?;
        lists.replaces.append(&mut read);
    }
    Ok(NewUnit { bytes: output.bytes, references: output.references, offsets, named })
}

/// Writes the header too. Returns whether the input's root has children.
fn write_root(
    decoder: &mut Decoder,
    changes: RootChanges,
    updater: &Updater,
    encoder: &mut Encoder,
) -> Result<bool> {
    let (unit, header) = (decoder.cursor.unit, &mut encoder.output);
    header.bytes.reserve(unit.extent.len() + unit.extent.len() / 8);
    header.bytes.extend_from_slice(&unit.section[unit.extent.start..unit.first_entry]);
    if unit.home != Home::Split {
        header
            .references
            .push(Reference { field: unit.abbreviations_field(), target: Target::Abbreviations });
    }

    let (mut root, has_children) = decoder.next()?.ok_or(Fault::Malformed("it has no root"))?;
    updater.root(&mut root, changes.adopted);
    changes.attributes.into_iter().for_each(|(name, value)| root.set(name, value));
    match changes.split_id {
        Some(id) if root.get(DW_AT_GNU_dwo_id).is_some() => {
            let bytes = id.to_le_bytes().to_vec().into();
            root.set(DW_AT_GNU_dwo_id, Value::Encoded { form: DW_FORM_data8, number: id, bytes });
        }
        Some(id) => Field::new(header.bytes.len() - 8, 8u8).set(&mut header.bytes, id),
        None => {}
    }
    encoder.entry(&root, has_children || updater.will_add_entries())?;
    Ok(has_children)
}

/// Copies the plain entry at `offset`, whose abbreviation was just read.
#[inline]
fn copy(cursor: &mut Cursor, offset: usize, abbreviation: &Abbreviation, output: &mut Buffer) -> Result<()> {
    let unit = cursor.unit;
    for attribute in &abbreviation.attributes {
        if attribute.form != DW_FORM_ref4 {
            cursor.skip_attribute(attribute)?;
            continue;
        }
        let field = Field::new(output.bytes.len() + cursor.offset() - offset, 4u8);
        let to =
            Id::Input((unit.extent.start as u32).wrapping_add(cursor.attribute(attribute)?.number as u32));
        output.links.push(Link { field, to, form: LinkForm::InUnit });
    }
    output.bytes.extend_from_slice(&unit.section[offset..cursor.offset()]);
    Ok(())
}

fn resolve_links(buffer: &mut Buffer, unit: &Unit, offsets: &Offsets) -> Result<()> {
    for Link { field, to, form } in buffer.links.drain(..) {
        let (bytes, offset) = (&mut buffer.bytes[field.range()], offsets.get(to));
        match form {
            LinkForm::InUnit => store(bytes, offset),
            // This form is for split units. What comes before one of those in its section does not change.
            LinkForm::InSection => store(bytes, unit.extent.start as u64 + offset),
            LinkForm::InUnitAsLeb128 if offset >> (7 * bytes.len()) == 0 => store_padded(bytes, offset),
            LinkForm::InUnitAsLeb128 => return Err(Fault::Unsupported("a base type 256 MiB into its unit")),
        }
    }
    Ok(())
}
