//! Decides where all moved code goes, and keeps the one map between the input's addresses and the output's.

mod assign;
mod body;
mod clearing;
mod encode;
mod finished;
mod functions;
mod fuse;
mod ground;
mod home;
mod lower;
mod map;
mod place;
mod reclaim;
mod redirect;
mod relax;
mod space;
mod startup;
mod thunks;
mod ways_in;

pub use assign::too_large;
pub use body::{Body, Content, Fate, Item, Label, Part, PartKind, Target, TargetTable, Weight};
pub use encode::{Addresses, CounterAddresses, DataAddresses, relocate_all};
pub use finished::Layout;
pub use functions::{order_functions, shuffle_functions};
pub use home::vacated;
pub use lower::lower;
pub use map::{AddressMap, FunctionMap, InlinedCopy, Piece, Role, Span};
