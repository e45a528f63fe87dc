//! Makes a location name the register that its value is in now.

use std::borrow::Cow;

use gimli::constants::*;
use gimli::{Encoding, UnitOffset};

use crate::arch::Facts;
use crate::debug::bytes::Push;
use crate::debug::expression::{Operation, operations, rebuild};
use crate::ir::Displaced;

/// `None` if the expression needs a value that is nowhere. An entry value stays as it is.
pub fn follow<'e>(
    facts: &Facts,
    expression: &Cow<'e, [u8]>,
    encoding: Encoding,
    displaced: &Displaced,
) -> Option<Cow<'e, [u8]>> {
    if displaced.0.is_empty() {
        return Some(expression.clone());
    }
    let stays = |register| displaced.find(register) == Some(register);
    let mut output = Vec::new();
    rebuild(expression, encoding, &mut output, |operation, bytes, output| {
        match operation {
            Operation::Register { register } if !stays(register) => {
                output.push(DW_OP_regx.0);
                output.push_unsigned(displaced.find(register)?.0.into());
            }
            Operation::RegisterOffset { register, offset, base_type } if !stays(register) => {
                output.push(DW_OP_bregx.0);
                output
                    .push_unsigned(displaced.find(register).filter(|_| base_type == UnitOffset(0))?.0.into());
                output.push_signed(offset);
            }
            Operation::FrameOffset { .. } | Operation::CallFrameCFA => {
                facts
                    .frame_registers
                    .iter()
                    .all(|register| stays(facts.dwarf_number(register)))
                    .then_some(())?;
                output.extend_from_slice(bytes);
            }
            _ => output.extend_from_slice(bytes),
        }
        Some(())
    })?;
    Some(output.into())
}

/// Whether an expression reads a register or the frame.
pub fn may_be_displaced(expression: &[u8], encoding: Encoding) -> bool {
    operations(expression, encoding).flatten().any(|(operation, _)| {
        matches!(
            operation,
            Operation::Register { .. }
                | Operation::RegisterOffset { .. }
                | Operation::FrameOffset { .. }
                | Operation::CallFrameCFA
        )
    })
}
