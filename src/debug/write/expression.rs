//! Encodes an expression of a unit whose entries, and whose slots in `.debug_addr`, get new places.

use gimli::constants::*;
use gimli::{DebugInfoOffset, DieReference, Reader, UnitOffset};

use super::addresses::Pool;
use super::buffer::{Buffer, LinkForm};
use crate::debug::bytes::{Push, reader, reference_len};
use crate::debug::entry::{Id, Target};
use crate::debug::expression::{Operation, may_refer, rebuild};
use crate::debug::read::unit::{Home, Unit};
use crate::layout::AddressMap;

pub struct Expressions<'w> {
    pub unit: &'w Unit<'w>,
    pub map: &'w AddressMap<'w>,
    pub pool: &'w mut Pool,
}

impl Expressions<'_> {
    /// Appends it with its length, which `push_len` encodes. One that is not understood could name the wrong
    /// things, so it becomes empty, which means optimized out.
    pub fn push(&mut self, expression: &[u8], output: &mut Buffer, push_len: impl Fn(&mut Vec<u8>, u64)) {
        if !may_refer(expression) {
            push_len(&mut output.bytes, expression.len() as u64);
            return output.bytes.extend_from_slice(expression);
        }
        let mut new = Buffer::default();
        let encoding = self.unit.encoding;
        let rebuilt = rebuild(expression, encoding, &mut new, |operation, bytes, new| {
            self.operation(operation, bytes, new)
        });
        if rebuilt.is_none() || new.bytes.len() > u16::MAX.into() {
            new = Buffer::default();
        }
        push_len(&mut output.bytes, new.bytes.len() as u64);
        output.append(&mut new);
    }

    fn operation(&mut self, operation: Operation, bytes: &[u8], output: &mut Buffer) -> Option<()> {
        let (unit, word) = (self.unit, self.unit.encoding.format.word_size());
        let local = |offset: usize| Id::Input(unit.extent.start.wrapping_add(offset) as u32);
        match operation {
            Operation::Address { address } => self.address(self.map.pointer(address), None, output),
            Operation::AddressIndex { index } => {
                let address = self.map.pointer(unit.addresses.get(index.0 as u64).ok()?);
                self.address(address, Some(bytes[0]), output);
            }
            Operation::ConstantIndex { index } if unit.home == Home::Split => {
                self.address(unit.addresses.get(index.0 as u64).ok()?, Some(bytes[0]), output);
            }
            Operation::ConstantIndex { index } => {
                output.bytes.push(DW_OP_const8u.0);
                output.bytes.push_fixed(unit.addresses.get(index.0 as u64).ok()?, 8);
            }
            Operation::EntryValue { expression } => {
                // Real ones hold a register or a load. A limit on the size is one on the recursion.
                (expression.len() < 64).then_some(())?;
                output.bytes.push(bytes[0]);
                self.push(expression.slice(), output, Vec::push_unsigned);
            }
            Operation::Call { offset: DieReference::UnitRef(UnitOffset(offset)) }
            | Operation::ParameterRef { offset: UnitOffset(offset) } => {
                output.bytes.push(if bytes[0] == DW_OP_call2.0 { DW_OP_call4.0 } else { bytes[0] });
                output.push_link(local(offset), LinkForm::InUnit, 4);
            }
            Operation::Call { offset: DieReference::DebugInfoRef(offset) }
            | Operation::VariableValue { offset } => {
                self.global(bytes, offset, word, output)?;
            }
            Operation::ImplicitPointer { value, .. } => {
                self.global(bytes, value, reference_len(unit.encoding), output)?
            }
            Operation::TypedLiteral { base_type: UnitOffset(offset @ 1..), .. }
            | Operation::Convert { base_type: UnitOffset(offset @ 1..) }
            | Operation::Reinterpret { base_type: UnitOffset(offset @ 1..) } => {
                typed(bytes, 1, local(offset), output)?
            }
            Operation::Deref { base_type: UnitOffset(offset @ 1..), .. } => {
                typed(bytes, 2, local(offset), output)?
            }
            Operation::RegisterOffset { base_type: UnitOffset(offset @ 1..), .. } => {
                typed(bytes, leb128_end(bytes, 1)?, local(offset), output)?;
            }
            _ => output.bytes.extend_from_slice(bytes),
        }
        Some(())
    }

    /// Only a split unit needs its addresses kept apart. `indexed` is the opcode that it had for that.
    fn address(&mut self, address: u64, indexed: Option<u8>, output: &mut Buffer) {
        if let Some(opcode) = indexed.filter(|_| self.unit.home == Home::Split) {
            output.bytes.push(opcode);
            output.bytes.push_unsigned(self.pool.slot(address));
        } else {
            output.bytes.push(DW_OP_addr.0);
            output.bytes.push_fixed(address, 8);
        }
    }

    /// For an operation whose first operand is the offset of an entry in its section.
    fn global(
        &self,
        bytes: &[u8],
        DebugInfoOffset(offset): DebugInfoOffset,
        len: u8,
        output: &mut Buffer,
    ) -> Option<()> {
        output.bytes.push(bytes[0]);
        if self.unit.home == Home::Split {
            self.unit.extent.contains(&offset).then_some(())?;
            output.push_link(Id::Input(offset as u32), LinkForm::InSection, len);
        } else {
            output.push_reference(Target::Entry, offset as u64, len);
        }
        output.bytes.extend_from_slice(bytes.get(1 + usize::from(len)..)?);
        Some(())
    }
}

/// For an operation that names a base type at `start`. Its new offset is not known yet, so it gets four bytes.
fn typed(bytes: &[u8], start: usize, base_type: Id, output: &mut Buffer) -> Option<()> {
    output.bytes.extend_from_slice(&bytes[..start]);
    output.push_link(base_type, LinkForm::InUnitAsLeb128, 4);
    output.bytes.extend_from_slice(&bytes[leb128_end(bytes, start)?..]);
    Some(())
}

fn leb128_end(bytes: &[u8], start: usize) -> Option<usize> {
    let mut rest = reader(bytes, start).ok()?;
    rest.skip_leb128().ok()?;
    Some(bytes.len() - rest.len())
}
