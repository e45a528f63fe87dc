//! An index of `.eh_frame`: its records, and where their pointers lie, so that they can be copied.

use std::borrow::Cow;
use std::ops::Range;

use gimli::{DwEhPe, EhFrame, UnwindContext, UnwindSection};

use super::cfi::{Prelude, Rows, UnwindState};
use super::pointer::{self, Cursor, Slice};
use crate::arch::Facts;
use crate::base::sorted::starting_in;
use crate::elf::Image;
use crate::{Error, Result};

pub struct Frames<'a> {
    /// The section as `gimli` can read it: with an `S` for each letter of an augmentation that it does not know.
    readable: Cow<'a, [u8]>,
    vendor: gimli::Vendor,
    pub(super) bytes: &'a [u8],
    pub(super) address: u64,
    pub(super) cies: Vec<Cie<'a>>,
    /// By address.
    pub fdes: Vec<Fde>,
}

pub(super) struct Cie<'a> {
    /// Its bytes in the section.
    pub record: Range<usize>,
    pub augmentation: &'a [u8],
    pub address_encoding: DwEhPe,
    pub lsda_encoding: Option<DwEhPe>,
    pub personality: Option<Personality>,
    /// Absent if new FDEs cannot use it.
    pub prelude: Option<Prelude>,
}

#[derive(Clone, Copy)]
pub(super) struct Personality {
    /// The pointer's offset in the record.
    pub field: usize,
    pub encoding: DwEhPe,
    pub target: u64,
}

pub struct Fde {
    pub range: Range<u64>,
    pub lsda: Option<u64>,
    pub record: Range<usize>,
    /// The offset in the record of the augmentation data, which starts with the LSDA pointer.
    pub(super) lsda_field: usize,
    pub(super) cie: usize,
}

/// The letters that mark return addresses as signed with the B key, and frames as tagged. They have no data.
const FLAGS: [u8; 2] = *b"BG";

/// The length and the CIE pointer that start each record.
pub(super) const RECORD_HEADER: usize = 8;

impl<'a> Frames<'a> {
    pub fn parse(image: &Image<'a>, facts: &Facts) -> Result<Self> {
        let input = image.section_named(".eh_frame").filter(|section| section.is_allocated());
        let (bytes, address) = input.map_or((&[][..], 0), |section| (section.bytes, section.address));
        let (readable, vendor) = (bytes.into(), facts.dwarf_vendor);
        let mut frames = Frames { readable, vendor, bytes, address, cies: Vec::new(), fdes: Vec::new() };
        let mut offset = 0;
        while offset + 4 <= bytes.len() {
            offset = frames.parse_record(image, facts, offset).ok_or_else(|| {
                Error::Declined(format!("the record at offset {offset:#x} of .eh_frame is not understood"))
            })?;
        }
        frames.fdes.sort_by_key(|fde| fde.range.start);
        Ok(frames)
    }

    /// Returns the offset of the next record.
    fn parse_record(&mut self, image: &Image<'a>, facts: &Facts, offset: usize) -> Option<usize> {
        let start = self.address + offset as u64;
        let mut cursor = Cursor::at(image, start);
        let record = offset..offset + 4 + cursor.value(gimli::DW_EH_PE_udata4)? as usize;
        self.bytes.get(record.clone())?;
        if record.len() == 4 {
            return Some(record.end);
        }
        let cie_distance = cursor.value(gimli::DW_EH_PE_udata4)? as usize;
        if cie_distance == 0 {
            let mut cie = Cie::parse(&mut cursor, record.clone(), start)?;
            let encodings =
                [Some(cie.address_encoding), cie.lsda_encoding, cie.personality.map(|p| p.encoding)];
            encodings
                .into_iter()
                .flatten()
                .all(|encoding| pointer::is_movable(encoding, image))
                .then_some(())?;
            // The letters follow the version.
            for (at, letter) in (offset + RECORD_HEADER + 1..).zip(cie.augmentation) {
                if FLAGS.contains(letter) {
                    self.readable.to_mut()[at] = b'S';
                }
            }
            cie.prelude = self.parse_prelude(offset, facts).filter(|_| !cie.augmentation.contains(&b'S'));
            self.cies.push(cie);
        } else {
            let cie_offset = (offset + 4).checked_sub(cie_distance)?;
            let index = self.cies.binary_search_by_key(&cie_offset, |cie| cie.record.start).ok()?;
            let cie = &self.cies[index];
            let first = cursor.pointer(cie.address_encoding)?;
            let range = first..first.checked_add(cursor.value(cie.address_encoding)?)?;
            if !cie.augmentation.is_empty() {
                cursor.unsigned()?;
            }
            let lsda_field = (cursor.address() - start) as usize;
            let lsda = cie.lsda_encoding.map_or(Some(0), |encoding| cursor.pointer(encoding))?;
            if !range.is_empty() {
                let lsda = Some(lsda).filter(|&lsda| lsda != 0);
                self.fdes.push(Fde { range, lsda, record: record.clone(), lsda_field, cie: index });
            }
        }
        (cursor.address() - start <= record.len() as u64).then_some(record.end)
    }

    fn parse_prelude(&self, offset: usize, facts: &Facts) -> Option<Prelude> {
        let cie = self.section().cie_from_offset(&self.bases(), offset.into()).ok()?;
        Prelude::new(&self.section(), &self.bases(), &cie, facts)
    }

    /// The rows of a function's FDEs, under the state that `cie` sets up.
    pub(super) fn rows(&self, cie: usize, fdes: &[&Fde]) -> Option<Rows> {
        let (section, bases, mut context) = (self.section(), self.bases(), UnwindContext::new());
        let mut rows = Rows::new(self.cies[cie].prelude.as_ref()?);
        for fde in fdes {
            let offset = fde.record.start.into();
            let entry = section.fde_from_offset(&bases, offset, EhFrame::cie_from_offset).ok()?;
            rows.append(entry.rows(&section, &bases, &mut context).ok()?, fde.range.end).ok()?;
        }
        Some(rows)
    }

    fn section(&self) -> EhFrame<Slice<'_>> {
        let mut section = EhFrame::new(&self.readable, gimli::LittleEndian);
        section.set_vendor(self.vendor);
        section
    }

    fn bases(&self) -> gimli::BaseAddresses {
        gimli::BaseAddresses::default().set_eh_frame(self.address)
    }

    pub fn is_absent(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Where each personality routine is, or the pointer to it.
    pub fn personalities(&self) -> impl Iterator<Item = u64> {
        self.cies.iter().filter_map(|cie| Some(cie.personality?.target))
    }

    /// The FDEs that start in a range.
    pub fn fdes_in(&self, range: &Range<u64>) -> &[Fde] {
        starting_in(&self.fdes, range, |fde| fde.range.start)
    }
}

impl<'a> Cie<'a> {
    fn parse(cursor: &mut Cursor<'a>, record: Range<usize>, start: u64) -> Option<Self> {
        let version = cursor.byte().filter(|version| matches!(version, 1 | 3))?;
        let augmentation = cursor.string()?;
        cursor.unsigned()?;
        cursor.signed()?;
        if version == 1 {
            cursor.skip(1)?
        } else {
            cursor.unsigned().map(drop)?
        }
        let address_encoding = gimli::DW_EH_PE_absptr;
        let mut cie = Cie {
            record,
            augmentation,
            address_encoding,
            lsda_encoding: None,
            personality: None,
            prelude: None,
        };
        for (index, letter) in augmentation.iter().enumerate() {
            match (index, letter) {
                (0, b'z') => cursor.unsigned().map(drop)?,
                (1.., b'R') => cie.address_encoding = DwEhPe(cursor.byte()?),
                (1.., b'L') => {
                    cie.lsda_encoding = Some(DwEhPe(cursor.byte()?)).filter(|encoding| !encoding.is_absent())
                }
                (1.., b'P') => {
                    let encoding = DwEhPe(cursor.byte()?);
                    let field = (cursor.address() - start) as usize;
                    cie.personality =
                        Some(Personality { field, encoding, target: cursor.pointer(encoding)? });
                }
                (1.., b'S' | b'B' | b'G') => {}
                _ => return None,
            }
        }
        Some(cie)
    }

    /// Whether code described under this CIE can be described under `other` instead.
    pub fn can_yield_to(&self, other: &Cie, has_handlers: bool) -> bool {
        let traits = |cie: &Cie| {
            let prelude = cie.prelude.as_ref()?;
            let personality = cie.personality.filter(|_| has_handlers).map(|personality| personality.target);
            let flags = FLAGS.map(|flag| cie.augmentation.contains(&flag));
            Some((prelude.data_factor, prelude.return_register, personality, flags))
        };
        traits(self).is_some() && traits(self) == traits(other)
    }

    pub fn has_entry_cfa(&self, state: &UnwindState) -> bool {
        self.prelude.as_ref().is_some_and(|prelude| prelude.state.cfa == state.cfa)
    }
}
