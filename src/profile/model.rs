//! The one in-memory form of a profile.

/// Counts keyed by function name and input offset. Merging two profiles is a sum.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    pub functions: Vec<Function>,
    /// Jumps, fall-throughs and calls.
    pub branches: Vec<Branch>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Function {
    /// The symbol as BOLT spells it, unescaped: `name`, or for a local `name/N` or `name/file/N`.
    pub name: Box<[u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    /// An index into [`Profile::functions`], or [`Location::OUTSIDE`]'s.
    pub function: u32,
    pub offset: u32,
}

impl Location {
    /// Somewhere in another object.
    pub const OUTSIDE: Location = Location { function: u32::MAX, offset: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub from: Location,
    pub to: Location,
    pub count: u64,
}
