//! What the call sites of a function say: whom each one calls, and with which values.

use std::ops::Range;

use gimli::constants::*;
use gimli::{Encoding, Register};

use crate::debug::entry::{Entry, Id, Value};
use crate::debug::expression::lone_register;
use crate::layout::AddressMap;

pub struct Call {
    /// The address of one of its instruction's bytes.
    pub byte: u64,
    pub target: Option<Id>,
    /// For some registers, an expression for the value that the callee finds there. It holds throughout the call.
    pub arguments: Vec<(Register, Vec<u8>)>,
}

impl Call {
    /// The one that an instruction makes.
    pub fn within<'c>(calls: &'c [Call], instruction: &Range<u64>) -> Option<&'c Call> {
        let next = calls.get(calls.partition_point(|call| call.byte < instruction.start));
        next.filter(|call| instruction.contains(&call.byte))
    }
}

/// By address. `keep` may change each value's expression, or refuse it.
pub fn of(function: &Entry, encoding: Encoding, keep: &dyn Fn(&[u8]) -> Option<Vec<u8>>) -> Vec<Call> {
    let argument = |parameter: &Entry| {
        let value = parameter.get(DW_AT_call_value).or(parameter.get(DW_AT_GNU_call_site_value));
        let (Value::Expression(place), Value::Expression(value)) =
            parameter.get(DW_AT_location).zip(value)?
        else {
            return None;
        };
        lone_register(place, encoding).zip(keep(value))
    };
    let call = |site: &Entry| {
        let address = |name| match site.get(name) {
            Some(&Value::Address(address)) if AddressMap::is_live(address) => Some(address),
            _ => None,
        };
        let after = address(DW_AT_call_return_pc).or(address(DW_AT_low_pc));
        let target = match site.get(DW_AT_call_origin).or(site.get(DW_AT_abstract_origin)) {
            Some(&Value::Entry(id)) => Some(id),
            _ => None,
        };
        let byte = after.map(|after| after - 1).or(address(DW_AT_call_pc))?;
        Some(Call { byte, target, arguments: site.children.iter().filter_map(argument).collect() })
    };

    let (mut calls, mut rest) = (Vec::new(), Vec::from_iter(&function.children));
    while let Some(entry) = rest.pop() {
        match entry.tag {
            DW_TAG_call_site | DW_TAG_GNU_call_site => calls.extend(call(entry)),
            _ => rest.extend(&entry.children),
        }
    }
    calls.sort_by_key(|call| call.byte);
    calls
}
