//! DWARF expressions, taken apart into operations and put together again.

use std::ops::Range;

use gimli::{Encoding, LittleEndian, Register};
use smallvec::SmallVec;

use super::bytes::{Slice, store};

pub type Operation<'a> = gimli::Operation<Slice<'a>>;

/// Each operation with its extent. The last is `None` if it is not understood.
pub fn operations(
    expression: &[u8],
    encoding: Encoding,
) -> impl Iterator<Item = Option<(Operation<'_>, Range<usize>)>> {
    let mut rest = Slice::new(expression, LittleEndian);
    std::iter::from_fn(move || {
        let start = expression.len() - rest.len();
        let operation = (!rest.is_empty()).then(|| Operation::parse(&mut rest, encoding).ok())?;
        if operation.is_none() {
            rest = Slice::new(&[], LittleEndian);
        }
        Some(operation.map(|operation| (operation, start..expression.len() - rest.len())))
    })
}

/// The register that an expression consists of.
pub fn lone_register(expression: &[u8], encoding: Encoding) -> Option<Register> {
    match operations(expression, encoding).next()?? {
        (Operation::Register { register }, extent) if extent.end == expression.len() => Some(register),
        _ => None,
    }
}

/// False if an expression surely names no address and no entry, as most do not. It looks for their opcodes.
pub fn may_refer(expression: &[u8]) -> bool {
    let refers =
        |byte: &u8| matches!(byte, 0x03 | 0x98..=0x9a | 0xa0..=0xa2 | 0xa4..=0xa9 | 0xf2 | 0xf4..=0xfd);
    expression.iter().any(refers)
}

/// Has `write` append the successor of each operation to `output`, and aims the branches again. It is given the
/// operation's bytes too, and may refuse.
pub fn rebuild<'a, T: AsMut<Vec<u8>>>(
    expression: &'a [u8],
    encoding: Encoding,
    output: &mut T,
    mut write: impl FnMut(Operation<'a>, &'a [u8], &mut T) -> Option<()>,
) -> Option<()> {
    let mut starts = SmallVec::<[(usize, usize); 16]>::new();
    let mut branches = Vec::new();
    for next in operations(expression, encoding) {
        let (operation, extent) = next?;
        starts.push((extent.start, output.as_mut().len()));
        write(operation, &expression[extent.clone()], output)?;
        if let Operation::Bra { target } | Operation::Skip { target } = operation {
            branches.push((output.as_mut().len(), extent.end.checked_add_signed(target.into())?));
        }
    }
    starts.push((expression.len(), output.as_mut().len()));
    for (end, target) in branches {
        let (_, target) = starts[starts.binary_search_by_key(&target, |&(old, _)| old).ok()?];
        let distance = i16::try_from(target as i64 - end as i64).ok()?;
        store(&mut output.as_mut()[end - 2..end], distance as u64);
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use gimli::constants::*;

    use super::*;

    #[test]
    fn branches_follow_operations_that_grow() {
        let encoding = Encoding { format: gimli::Format::Dwarf32, version: 5, address_size: 8 };
        let (bra, skip, one, long) = (DW_OP_bra.0, DW_OP_skip.0, DW_OP_lit1.0, DW_OP_const1u.0);
        let mut output = Vec::new();
        let widen = |_, bytes: &[u8], output: &mut Vec<u8>| {
            output.extend(if bytes == [one] { vec![long, 1] } else { bytes.into() });
            Some(())
        };
        rebuild(&[bra, 4, 0, one, skip, 0xf9, 0xff], encoding, &mut output, widen).unwrap();
        assert_eq!(output, [bra, 5, 0, long, 1, skip, 0xf8, 0xff]);
    }
}
