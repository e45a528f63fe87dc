//! Any bytes as a profile of the sample. Formats are told apart by content, so this reaches every reader.

#![no_main]

use hotlink_fuzz::{SAMPLES, WORK};
use xxhash_rust::xxh3::xxh3_64;

/// Makes the checksum of hotlink's own formats right, or no change would get past it.
fn seal(profile: &mut [u8]) -> Option<()> {
    let checksum = match profile.first_chunk()? {
        b"HLPROF" => xxh3_64(profile.get(16..)?),
        b"HLCNTS" => xxh3_64(profile.get(16..usize::from_le_bytes(*profile.get(16..)?.first_chunk()?))?) | 1,
        _ => return None,
    };
    profile[8..16].copy_from_slice(&checksum.to_le_bytes());
    Some(())
}

libfuzzer_sys::fuzz_target!(|profile: &[u8]| {
    let mut profile = profile.to_vec();
    seal(&mut profile);
    let path = WORK.join(format!("profile-{}", std::process::id()));
    std::fs::write(&path, profile).expect("a writable folder");
    let binary = format!("--profiled-binary={}", WORK.join("x86_64").display());
    hotlink_fuzz::rewrite(&SAMPLES[0], &[&format!("--profile={}", path.display()), &binary]);
});
