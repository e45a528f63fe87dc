//! hotlink's own `.hlprof`: a header, then the model in postcard's encoding. `docs/profiles.md` spells it out.

use std::borrow::Cow;

use xxhash_rust::xxh3::xxh3_64;

use crate::profile::fault::Fault;
use crate::profile::model::{Location, Profile};

pub const MAGIC: &[u8; 6] = b"HLPROF";
const VERSION: u16 = 2;

pub fn write(profile: &Profile) -> Result<Vec<u8>, Fault> {
    let body = postcard::to_stdvec(profile).map_err(Fault::new)?;
    Ok([MAGIC, &VERSION.to_le_bytes()[..], &xxh3_64(&body).to_le_bytes(), &body].concat())
}

pub fn read(bytes: &[u8]) -> Result<Profile, Fault> {
    let damaged = || Fault::new("the profile is truncated or damaged");
    let (&version, rest) = bytes[MAGIC.len()..].split_first_chunk().ok_or_else(damaged)?;
    let version = u16::from_le_bytes(version);
    if !(1..=VERSION).contains(&version) {
        return Err(Fault::new(format!(
            "the profile has format version {version}; this hotlink reads 1 to {VERSION}"
        )));
    }
    let (&checksum, body) = rest.split_first_chunk().ok_or_else(damaged)?;
    let intact = u64::from_le_bytes(checksum) == xxh3_64(body);
    // Version 1 ends before the first entries, so it is given an empty list of them.
    let body = if version == 1 { Cow::from([body, &[0]].concat()) } else { body.into() };
    let profile = intact.then(|| postcard::from_bytes(&body).ok()).flatten();
    profile.filter(is_consistent).map(|profile| Profile::sum(vec![profile])).ok_or_else(damaged)
}

fn is_consistent(profile: &Profile) -> bool {
    let exists = |at: Location| at == Location::OUTSIDE || (at.function as usize) < profile.functions.len();
    let mut shapes = profile.functions.iter().filter_map(|function| function.shape.as_ref());
    profile.branches.iter().all(|branch| exists(branch.from) && exists(branch.to))
        && profile.samples.iter().all(|sample| exists(sample.at))
        && profile.first_entries.iter().all(|entry| (entry.function as usize) < profile.functions.len())
        && shapes.all(|shape| shape.blocks.is_sorted_by_key(|block| block.offset))
}
