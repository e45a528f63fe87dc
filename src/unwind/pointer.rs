//! The pointer encodings of `.eh_frame` and exception tables, which `gimli` does not expose.

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader};

use crate::elf::{Image, integer};

pub(super) type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// Reads loaded bytes, and knows their address.
#[derive(Clone)]
pub(super) struct Cursor<'a> {
    rest: Slice<'a>,
    end: u64,
}

impl<'a> Cursor<'a> {
    pub fn at(image: &Image<'a>, address: u64) -> Self {
        let bytes = image.bytes_from(address);
        Cursor { rest: Slice::new(bytes, LittleEndian), end: address + bytes.len() as u64 }
    }

    pub fn address(&self) -> u64 {
        self.end - self.rest.len() as u64
    }

    pub fn skip(&mut self, len: usize) -> Option<()> {
        self.rest.skip(len).ok()
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.rest.read_u8().ok()
    }

    pub fn string(&mut self) -> Option<&'a [u8]> {
        Some(self.rest.read_null_terminated_slice().ok()?.slice())
    }

    pub fn unsigned(&mut self) -> Option<u64> {
        self.rest.read_uleb128().ok()
    }

    pub fn signed(&mut self) -> Option<i64> {
        self.rest.read_sleb128().ok()
    }

    /// A number in the format of `encoding`.
    pub fn value(&mut self, encoding: DwEhPe) -> Option<u64> {
        match encoding.format() {
            gimli::DW_EH_PE_uleb128 => self.unsigned(),
            gimli::DW_EH_PE_sleb128 => Some(self.signed()? as u64),
            _ => Some(integer(self.rest.split(size(encoding)?).ok()?.slice(), is_signed(encoding))),
        }
    }

    /// An address, or the address of the word that holds it if `encoding` is indirect. 0 stays 0.
    pub fn pointer(&mut self, encoding: DwEhPe) -> Option<u64> {
        let base = base(encoding, self.address())?;
        self.value(encoding).map(|value| if value == 0 { 0 } else { value.wrapping_add(base) })
    }
}

pub(super) fn size(encoding: DwEhPe) -> Option<usize> {
    match encoding.format() {
        gimli::DW_EH_PE_udata2 | gimli::DW_EH_PE_sdata2 => Some(2),
        gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => Some(4),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => Some(8),
        _ => None,
    }
}

fn is_signed(encoding: DwEhPe) -> bool {
    encoding.0 & 8 != 0
}

fn base(encoding: DwEhPe, site: u64) -> Option<u64> {
    match encoding.application() {
        gimli::DW_EH_PE_absptr => Some(0),
        gimli::DW_EH_PE_pcrel => Some(site),
        _ => None,
    }
}

/// Whether a pointer can be copied elsewhere: it has a fixed size, and the loader does not touch it.
pub(super) fn is_movable(encoding: DwEhPe, image: &Image) -> bool {
    size(encoding).is_some_and(|size| size >= 4)
        && base(encoding, 1).is_some_and(|base| base != 0 || !image.is_position_independent())
}

/// Stores a pointer in a movable encoding at the start of `field`, whose address is `site`.
pub(super) fn store(field: &mut [u8], encoding: DwEhPe, site: u64, target: u64) {
    let value = if target == 0 { 0 } else { target.wrapping_sub(base(encoding, site).unwrap_or(0)) };
    let size = size(encoding).unwrap_or(0);
    field[..size].copy_from_slice(&value.to_le_bytes()[..size]);
}

pub(super) fn push_unsigned(out: &mut Vec<u8>, value: u64) {
    out.extend_from_slice(gimli::leb128::write::Leb128::unsigned(value).bytes());
}

pub(super) fn push_signed(out: &mut Vec<u8>, value: i64) {
    out.extend_from_slice(gimli::leb128::write::Leb128::signed(value).bytes());
}
