//! Finds what a unit without moved code says about the places of other things.
//!
//! Such a unit keeps its bytes. But the units, lists and tables before its own change their sizes, so its offsets
//! into whole sections must follow. Offsets within the unit stay right.

use gimli::DieReference;
use gimli::constants::*;

use super::form::{Class, RawAttribute};
use super::unit::Unit;
use crate::debug::bytes::{Field, reference_len};
use crate::debug::entry::{ListKind, Reference, Target};
use crate::debug::expression::{Operation, may_refer, operations};
use crate::debug::fault::Result;

#[derive(Default)]
pub struct References {
    pub in_entries: Vec<Reference>,
    pub in_locations: Vec<Reference>,
    pub in_addresses: Vec<Reference>,
}

impl References {
    /// After a fault, those before it have been found.
    pub fn find(&mut self, unit: &Unit) -> Result<()> {
        let field = unit.abbreviations_field().after(unit.extent.start);
        self.in_entries.push(Reference { field, target: Target::Abbreviations });
        for attribute in &unit.root {
            let target = match attribute.name {
                DW_AT_stmt_list => Target::Lines,
                DW_AT_addr_base | DW_AT_GNU_addr_base => Target::Addresses,
                DW_AT_rnglists_base | DW_AT_GNU_ranges_base => Target::List(ListKind::Ranges),
                DW_AT_loclists_base => Target::List(ListKind::Locations),
                _ => continue,
            };
            self.in_entries.push(Reference { field: attribute.field(), target });
        }
        if unit.describes_type() || unit.root.is_empty() {
            return Ok(());
        }

        let mut cursor = unit.cursor_at(unit.first_entry)?;
        while !cursor.is_at_end() {
            let Some(abbreviation) = cursor.abbreviation()? else { continue };
            if abbreviation.is_plain {
                cursor.skip_attributes(abbreviation)?;
                continue;
            }
            for attribute in &abbreviation.attributes {
                match attribute.class {
                    Class::Plain | Class::LocalEntry | Class::Address => cursor.skip_attribute(attribute)?,
                    _ => self.find_in_attribute(unit, &cursor.attribute(attribute)?)?,
                }
            }
        }
        Ok(())
    }

    fn find_in_attribute(&mut self, unit: &Unit, attribute: &RawAttribute) -> Result<()> {
        let target = match (attribute.class, attribute.form) {
            (Class::GlobalEntry, _) => Some(Target::Entry),
            (_, DW_FORM_rnglistx | DW_FORM_loclistx) => None,
            (Class::List(kind), _) => Some(Target::List(kind)),
            (Class::Views, _) => Some(Target::List(ListKind::Locations)),
            _ => None,
        };
        self.in_entries.extend(target.map(|target| Reference { field: attribute.field(), target }));

        if attribute.class == Class::Expression {
            let end = attribute.offset + attribute.bytes.len();
            find_in_expression(attribute.block(), end, unit, &mut self.in_entries, &mut self.in_addresses);
        } else if attribute.class == Class::List(ListKind::Locations) {
            let lists = &unit.lists[ListKind::Locations as usize];
            lists.read(lists.locate(attribute)?, 0, &unit.addresses, |location, end| {
                find_in_expression(
                    &location.expression,
                    end,
                    unit,
                    &mut self.in_locations,
                    &mut self.in_addresses,
                )
            })?;
        }
        Ok(())
    }
}

/// `end` is the offset at which the expression ends.
fn find_in_expression(
    expression: &[u8],
    end: usize,
    unit: &Unit,
    found: &mut Vec<Reference>,
    slots: &mut Vec<Reference>,
) {
    if !may_refer(expression) {
        return;
    }
    let encoding = unit.encoding;
    for (operation, extent) in operations(expression, encoding).flatten() {
        let (target, len) = match operation {
            Operation::Address { .. } => (Target::Pointer, encoding.address_size),
            Operation::ImplicitPointer { .. } => (Target::Entry, reference_len(encoding)),
            Operation::VariableValue { .. } | Operation::Call { offset: DieReference::DebugInfoRef(_) } => {
                (Target::Entry, encoding.format.word_size())
            }
            Operation::AddressIndex { index } => {
                slots.extend(
                    unit.addresses.field(index.0).map(|field| Reference { field, target: Target::Pointer }),
                );
                continue;
            }
            _ => continue,
        };
        found.push(Reference { field: Field::new(end - expression.len() + extent.start + 1, len), target });
    }
}
