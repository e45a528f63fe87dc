//! Encodes an `.eh_frame` from the input's records and new ones, and its search table.

use std::ops::Range;

use rayon::prelude::*;

use super::frames::{Fde, Frames, RECORD_HEADER};
use super::pointer;

pub struct NewFde {
    pub range: Range<u64>,
    pub cie: usize,
    pub instructions: Vec<u8>,
}

pub struct EhFrameEncoder<'f> {
    frames: &'f Frames<'f>,
    address: u64,
    bytes: Vec<u8>,
    /// The offset of each CIE.
    cies: Vec<usize>,
    /// The first address and the address of each FDE.
    index: Vec<(u64, u64)>,
}

/// `.eh_frame_hdr`, until its address is known.
pub struct SearchTable {
    frames: u64,
    index: Vec<(u64, u64)>,
}

impl<'f> EhFrameEncoder<'f> {
    /// Starts a section at `address` with all of the input's CIEs.
    pub fn new(frames: &'f Frames<'f>, address: u64) -> Self {
        let bytes = Vec::with_capacity(frames.bytes.len());
        let mut section = EhFrameEncoder { frames, address, bytes, cies: Vec::new(), index: Vec::new() };
        section.copy_cies();
        section
    }

    pub fn finish(mut self) -> (Vec<u8>, SearchTable) {
        self.bytes.extend([0; 4]);
        self.index.par_sort_unstable();
        self.index.dedup_by_key(|entry| entry.0);
        (self.bytes, SearchTable { frames: self.address, index: self.index })
    }

    fn store(&mut self, offset: usize, encoding: gimli::DwEhPe, target: u64) {
        pointer::store(&mut self.bytes[offset..], encoding, self.address + offset as u64, target);
    }

    fn copy_cies(&mut self) {
        for cie in &self.frames.cies {
            let start = self.bytes.len();
            self.cies.push(start);
            self.bytes.extend_from_slice(&self.frames.bytes[cie.record.clone()]);
            if let Some(personality) = cie.personality {
                self.store(start + personality.field, personality.encoding, personality.target);
            }
        }
    }

    pub fn copy_fde(&mut self, fde: &Fde) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&self.frames.bytes[fde.record.clone()]);
        self.link_fde(start, fde.cie, fde.range.start, (fde.lsda_field, fde.lsda.unwrap_or(0)));
    }

    pub fn add_fde(&mut self, fde: &NewFde, lsda: u64) {
        let (start, cie) = (self.bytes.len(), &self.frames.cies[fde.cie]);
        let size = |encoding| pointer::size(encoding).expect("CIEs have encodings of fixed size");
        self.bytes.resize(start + RECORD_HEADER + size(cie.address_encoding), 0);
        self.bytes.extend_from_slice(
            &(fde.range.end - fde.range.start).to_le_bytes()[..size(cie.address_encoding)],
        );
        let lsda_size = cie.lsda_encoding.map_or(0, size);
        if !cie.augmentation.is_empty() {
            self.bytes.push(lsda_size as u8);
        }
        let lsda_field = self.bytes.len() - start;
        self.bytes.resize(self.bytes.len() + lsda_size, 0);
        self.bytes.extend_from_slice(&fde.instructions);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), gimli::DW_CFA_nop.0);
        self.store(start, gimli::DW_EH_PE_udata4, (self.bytes.len() - start - 4) as u64);
        self.link_fde(start, fde.cie, fde.range.start, (lsda_field, lsda));
    }

    /// Fills in the pointers of the FDE at offset `start`.
    fn link_fde(&mut self, start: usize, cie: usize, first: u64, (lsda_field, lsda): (usize, u64)) {
        self.store(start + 4, gimli::DW_EH_PE_udata4, (start + 4 - self.cies[cie]) as u64);
        self.store(start + RECORD_HEADER, self.frames.cies[cie].address_encoding, first);
        if let Some(encoding) = self.frames.cies[cie].lsda_encoding {
            self.store(start + lsda_field, encoding, lsda);
        }
        self.index.push((first, self.address + start as u64));
    }
}

impl SearchTable {
    pub fn size(&self) -> u64 {
        12 + 8 * self.index.len() as u64
    }

    pub fn encode(&self, address: u64) -> Vec<u8> {
        let SearchTable { frames, index } = self;
        let signed = gimli::DW_EH_PE_sdata4.0;
        let mut bytes = vec![
            1,
            gimli::DW_EH_PE_pcrel.0 | signed,
            gimli::DW_EH_PE_udata4.0,
            gimli::DW_EH_PE_datarel.0 | signed,
        ];
        let entries =
            index.iter().flat_map(|&(first, fde)| [first, fde]).map(|target| target.wrapping_sub(address));
        for word in [frames.wrapping_sub(address + 4), index.len() as u64].into_iter().chain(entries) {
            bytes.extend((word as u32).to_le_bytes());
        }
        bytes
    }
}
