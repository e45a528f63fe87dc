//! Reads the call sites of an exception table, as a personality routine does.

use std::ops::Range;

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader};

use super::file::ElfFile;
use super::numbers::digest;

pub struct CallSite {
    pub range: Range<u64>,
    pub handler: Option<Handler>,
}

#[derive(Clone, Copy)]
pub struct Handler {
    pub pad: u64,
    /// A digest of the selectors that the pad may receive, and of the types that they stand for.
    pub actions: u64,
}

struct LsdaReader<'a> {
    rest: EndianSlice<'a, LittleEndian>,
    end: u64,
}

impl<'a> LsdaReader<'a> {
    fn at(image: &ElfFile<'a>, address: u64) -> Self {
        let bytes = image.memory(address);
        LsdaReader { rest: EndianSlice::new(bytes, LittleEndian), end: address + bytes.len() as u64 }
    }

    fn address(&self) -> u64 {
        self.end - self.rest.len() as u64
    }

    fn encoding(&mut self) -> Option<DwEhPe> {
        self.rest.read_u8().ok().map(DwEhPe)
    }

    fn read(&mut self, encoding: DwEhPe) -> Option<u64> {
        let origin = if encoding.application() == gimli::DW_EH_PE_pcrel { self.address() } else { 0 };
        let value = match encoding.format() {
            gimli::DW_EH_PE_uleb128 => self.rest.read_uleb128().ok()?,
            gimli::DW_EH_PE_sleb128 => self.rest.read_sleb128().ok()? as u64,
            gimli::DW_EH_PE_udata4 => self.rest.read_u32().ok()?.into(),
            gimli::DW_EH_PE_sdata4 => self.rest.read_i32().ok()? as u64,
            gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => {
                self.rest.read_u64().ok()?
            }
            _ => return None,
        };
        Some(if value == 0 { 0 } else { origin.wrapping_add(value) })
    }

    /// The address that an unsigned distance, counted from its own end, leads to.
    fn forward(&mut self) -> Option<u64> {
        self.read(gimli::DW_EH_PE_uleb128)?.checked_add(self.address())
    }
}

/// The call sites of the table at `address`, which describes `code`.
pub fn read(image: &ElfFile, address: u64, code: Range<u64>) -> Option<Vec<CallSite>> {
    let mut cursor = LsdaReader::at(image, address);
    let pad_base = match cursor.encoding()? {
        gimli::DW_EH_PE_omit => code.start,
        encoding => cursor.read(encoding)?,
    };
    let types = match cursor.encoding()? {
        gimli::DW_EH_PE_omit => None,
        encoding => Some((encoding, cursor.forward()?)),
    };
    let (encoding, actions) = (cursor.encoding()?, cursor.forward()?);
    let mut end = code.start;
    // With a section for each block, a table runs on into the next one's header. No call is looked up there.
    let site = || {
        (cursor.address() < actions).then_some(())?;
        let first =
            code.start.checked_add(cursor.read(encoding)?).filter(|first| (end..code.end).contains(first))?;
        end = first.checked_add(cursor.read(encoding)?)?.min(code.end);
        let (pad, action) = (cursor.read(encoding)?, cursor.read(gimli::DW_EH_PE_uleb128)?);
        let actions = match action {
            1.. if pad != 0 => chain(image, actions.checked_add(action - 1)?, types)?,
            _ => 0,
        };
        let handler = (pad != 0).then(|| Handler { pad: pad_base.wrapping_add(pad), actions });
        Some(CallSite { range: first..end, handler })
    };
    Some(std::iter::from_fn(site).collect())
}

fn chain(image: &ElfFile, mut record: u64, types: Option<(DwEhPe, u64)>) -> Option<u64> {
    const LONGEST: usize = 1 << 16;
    let type_numbered = |number: u64| {
        let (encoding, end) = types?;
        let size =
            if matches!(encoding.format(), gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4) { 4 } else { 8 };
        let target = LsdaReader::at(image, end.checked_sub(number.checked_mul(size)?)?).read(encoding)?;
        Some((encoding.is_indirect(), target))
    };
    let mut so_far = 0;
    for _ in 0..LONGEST {
        let mut cursor = LsdaReader::at(image, record);
        let selector = cursor.read(gimli::DW_EH_PE_sleb128)? as i64;
        so_far = digest((so_far, selector, (selector > 0).then(|| type_numbered(selector as u64))));
        if let (..0, Some((_, end))) = (selector, types) {
            let mut list = LsdaReader::at(image, end.checked_add(!selector as u64)?);
            while let number @ 1.. = list.read(gimli::DW_EH_PE_uleb128)? {
                so_far = digest((so_far, type_numbered(number)));
            }
        }
        match (cursor.address(), cursor.read(gimli::DW_EH_PE_sleb128)?) {
            (_, 0) => return Some(so_far),
            (origin, distance) => record = origin.wrapping_add(distance),
        }
    }
    None
}
