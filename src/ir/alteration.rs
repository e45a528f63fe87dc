//! How the registers and the frame at an instruction differ from those at its origin.
//!
//! Tables that passes do not read, such as `.sframe` and the locations of variables, are corrected with this.

use std::num::NonZeroU16;

use smallvec::SmallVec;

use crate::unwind::NewFrame;

/// DWARF registers that do not hold what they did in the input, each with the one that does, if any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Displaced(pub SmallVec<[(gimli::Register, Option<gimli::Register>); 4]>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Alteration {
    pub frame: Option<NewFrame>,
    /// For the function's own variables.
    pub own: Displaced,
    /// For those of the callee, in inlined code.
    pub inlined: Displaced,
}

/// One of a function's [`Alterations`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AlterationId(NonZeroU16);

#[derive(Clone, Debug, Default)]
pub struct Alterations(Vec<Alteration>);

impl Displaced {
    /// Where the value is that the input had in `register`.
    pub fn find(&self, register: gimli::Register) -> Option<gimli::Register> {
        self.0.iter().find(|entry| entry.0 == register).map_or(Some(register), |entry| entry.1)
    }

    /// These, in code that has `outer` done to it as well.
    pub fn within(&self, outer: &Displaced) -> Displaced {
        let moved =
            self.0.iter().map(|&(register, place)| (register, place.and_then(|place| outer.find(place))));
        Displaced(moved.chain(outer.0.iter().copied()).collect())
    }
}

impl Alterations {
    /// Whether one more change of a function is sure to find room.
    pub fn has_room(&self) -> bool {
        self.0.len() < usize::from(u16::MAX / 2)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, alteration: Alteration) -> AlterationId {
        if self.0.last() != Some(&alteration) {
            self.0.push(alteration);
        }
        AlterationId(u16::try_from(self.0.len()).ok().and_then(NonZeroU16::new).expect("the list had room"))
    }

    pub fn get(&self, id: AlterationId) -> &Alteration {
        &self.0[usize::from(id.0.get()) - 1]
    }
}
