//! Takes little-endian fields off the front of a record.

use crate::profile::fault::Fault;

#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn bytes(&mut self, length: u64) -> Result<&'a [u8], Fault> {
        self.0.split_off(..length as usize).ok_or_else(|| Fault::new("a record is too short for its fields"))
    }

    pub fn words(&mut self, count: u64) -> Result<&'a [u8], Fault> {
        self.bytes(count.saturating_mul(8))
    }

    pub fn number(&mut self, length: u64) -> Result<u64, Fault> {
        Ok(self.bytes(length)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub fn u32(&mut self) -> Result<u32, Fault> {
        self.number(4).map(|value| value as u32)
    }

    pub fn u64(&mut self) -> Result<u64, Fault> {
        self.number(8)
    }

    pub fn string(&self) -> Vec<u8> {
        self.0.iter().copied().take_while(|&byte| byte != 0).collect()
    }
}
