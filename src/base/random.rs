//! The randomness of a shuffle.

/// A number that depends only on a seed and a place, so that thread order cannot show in a shuffle.
pub fn random(seed: u64, address: u64, purpose: u8) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&(address << 8 | u64::from(purpose)).to_le_bytes(), seed)
}
