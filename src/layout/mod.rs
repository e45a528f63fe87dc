//! Decides where all moved code goes: block order, splitting, function order, and addresses.

mod arrange;
mod body;
mod encode;
mod functions;
mod home;
mod lower;
pub mod order;
mod reclaim;
mod relax;

pub use arrange::Arrangement;
pub use body::{Body, Content, Item, Label, Part, PartKind, Target, Weight};
pub use encode::{Addresses, RuntimeAddresses, relocate_all};
pub use functions::{order_functions, shuffle_functions};
pub use home::vacated;
pub use lower::lower;
pub use reclaim::{RECLAIMED_SECTION, reclaim};
pub use relax::{Layout, out_of_reach};

pub const CACHE_LINE: u64 = 64;

/// A number that depends only on a seed and a place, so that thread order cannot show in a shuffle.
fn random(seed: u64, address: u64, purpose: u8) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&(address << 8 | u64::from(purpose)).to_le_bytes(), seed)
}
