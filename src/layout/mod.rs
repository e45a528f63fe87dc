//! Decides where all moved code goes, and keeps the one map between the input's addresses and the output's.

mod body;
mod encode;
mod functions;
mod home;
mod lower;
mod map;
mod reclaim;
mod redirect;
mod relax;
mod startup;

pub use body::{Body, Content, Fate, Item, Label, Part, PartKind, Target, TargetTable, Weight};
pub use encode::{Addresses, CounterAddresses, DataAddresses, relocate_all};
pub use functions::{order_functions, shuffle_functions};
pub use home::vacated;
pub use lower::lower;
pub use map::{AddressMap, FunctionMap, Piece, Role, Span};
pub use reclaim::RECLAIMED_SECTION;
pub use relax::{Layout, out_of_reach, too_large};
