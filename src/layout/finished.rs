//! Where everything has gone. Nothing changes it once it is made.

use std::ops::Range;

use super::{Addresses, Body};
use crate::base::Reason;
use crate::program::{EntryId, FunctionId, Program};
use crate::runtime::Hook;

pub struct Layout {
    /// In the order of their hot parts.
    pub bodies: Vec<Body>,
    pub addresses: Addresses,
    /// The new code in the room; or in the new segment, if the image has no room.
    pub range: Range<u64>,
    /// The new code in the new segment, if the image has a room too.
    pub overflow: Range<u64>,
    /// The old code of the functions that keep no stub, by address.
    pub reclaimed: Vec<Range<u64>>,
    /// The functions that stay after all, because no place would do for them.
    pub withdrawn: Vec<(FunctionId, Reason)>,
    pub thunk_count: usize,
    /// Each way in which the file starts, and the start-up code that takes control there.
    pub startup: Vec<(Hook, EntryId)>,
    /// By function, its index in `bodies`.
    pub(super) body_of: Vec<Option<u32>>,
}

impl Layout {
    pub fn body(&self, id: FunctionId) -> Option<&Body> {
        Some(&self.bodies[self.body_of[id.index()]? as usize])
    }

    /// What a pointer that held the address of an entry holds now. Any other address stays as it is.
    pub fn entry_pointer(&self, program: &Program, address: u64) -> u64 {
        program.followed_entry(address).map_or(address, |entry| self.addresses.entry(entry.id))
    }

    /// Likewise for a pointer in data, which may also hold a label.
    pub fn pointer(&self, program: &Program, address: u64) -> u64 {
        let label = || {
            let body =
                self.body(program.function_at(address)?).filter(|_| program.entry_at(address).is_none())?;
            let index = body.labels.binary_search_by_key(&address, |label| label.0).ok()?;
            Some(body.address_of(body.labels[index].1))
        };
        label().unwrap_or_else(|| self.entry_pointer(program, address))
    }
}
