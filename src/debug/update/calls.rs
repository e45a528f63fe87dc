//! Keeps the values that a debugger used to get from a call that is now gone.
//!
//! Once a parameter's register is overwritten, compilers describe the parameter by its entry value: whatever that
//! register held when the function was entered. A debugger looks that up at the call site. In an inlined copy it
//! would find the call of the function around it, and so a wrong value. The copy gets what its own call site said.

use std::borrow::Cow;

use gimli::constants::*;
use gimli::{Encoding, Register};

use crate::debug::bytes::Push;
use crate::debug::entry::{Entry, Value};
use crate::debug::expression::{Operation, lone_register, operations, rebuild};
use crate::debug::read::calls::Call;
use crate::program::Program;

/// A chain of tail calls could double the size of an expression at each step.
const LONGEST: usize = 256;

/// What a copy is entered with, in the terms of the function that it lies in.
#[derive(Default)]
pub struct Arguments(pub Vec<(Register, Vec<u8>)>);

impl Arguments {
    /// Replaces the entry values in one of the callee's expressions, if all are known.
    pub fn substitute<'e>(&self, expression: &'e [u8], encoding: Encoding) -> Option<Cow<'e, [u8]>> {
        let mut output = Vec::new();
        rebuild(expression, encoding, &mut output, |operation, bytes, output| {
            let Operation::EntryValue { expression } = operation else {
                output.extend_from_slice(bytes);
                return Some(());
            };
            let register = lone_register(expression.slice(), encoding)?;
            output.extend_from_slice(&self.0.iter().find(|(other, _)| *other == register)?.1);
            (output.len() <= LONGEST).then_some(())
        })?;
        Some(if output == expression { expression.into() } else { output.into() })
    }

    /// The arguments of one of the callee's tail calls.
    pub fn pass_on(&self, call: &Call, encoding: Encoding) -> Arguments {
        let known = |(register, value): &(Register, Vec<u8>)| {
            Some((*register, self.substitute(value, encoding)?.into_owned()))
        };
        Arguments(call.arguments.iter().filter_map(known).collect())
    }

    /// An entry for the call that such a tail call has become.
    pub fn call_site(&self, call: &Call, return_address: u64, encoding: Encoding) -> Option<Entry<'static>> {
        let ([site, parameter], [after, target, value]) = match encoding.version {
            5.. => (
                [DW_TAG_call_site, DW_TAG_call_site_parameter],
                [DW_AT_call_return_pc, DW_AT_call_origin, DW_AT_call_value],
            ),
            _ => (
                [DW_TAG_GNU_call_site, DW_TAG_GNU_call_site_parameter],
                [DW_AT_low_pc, DW_AT_abstract_origin, DW_AT_GNU_call_site_value],
            ),
        };
        let mut site = Entry::new(
            site,
            vec![(after, Value::Address(return_address)), (target, Value::Entry(call.target?))],
        );
        for (register, expression) in self.pass_on(call, encoding).0 {
            let mut place = vec![DW_OP_regx.0];
            place.push_unsigned(register.0.into());
            let attributes = [(DW_AT_location, place), (value, expression)];
            site.children.push(Entry::new(
                parameter,
                attributes.map(|(name, bytes)| (name, Value::Expression(bytes.into()))).into(),
            ));
        }
        Some(site)
    }
}

/// Whether an expression reads no register that a callee may overwrite.
pub fn survives_calls(expression: &[u8], encoding: Encoding, program: &Program) -> bool {
    operations(expression, encoding).flatten().all(|(operation, _)| match operation {
        Operation::Register { register } | Operation::RegisterOffset { register, .. } => {
            program.arch.facts().dwarf_preserved.contains(&register.0)
        }
        _ => true,
    })
}
