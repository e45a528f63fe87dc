//! Tells whether two links have the same code, wherever the linker put it.

use rayon::prelude::*;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Image, Symbol};

/// A linker changes no more than this at a relocation's site, unless the code is the same in every link.
const FIELD_SIZE: usize = 4;

impl Image<'_> {
    /// A hash of each function's name and bytes, without the fields that relocations fill in. So it depends neither
    /// on the size of the room nor on the order of functions.
    pub fn code_identity(&self) -> u64 {
        let hash = |bytes: &mut Vec<u8>, symbol: Symbol| {
            let rest = self.bytes_from(symbol.address);
            bytes.clear();
            bytes.extend_from_slice(&rest[..rest.len().min(symbol.size as usize)]);
            let relocations = self.relocations_in(symbol.address..symbol.address + bytes.len() as u64);
            for (site, _) in relocations.sites_and_kinds() {
                let field = bytes.iter_mut().skip((site - symbol.address) as usize);
                field.take(FIELD_SIZE).for_each(|byte| *byte = 0);
            }
            xxh3_64_with_seed(bytes, xxh3_64(self.symbols.name(&symbol)))
        };
        let functions = self.symbols.par_iter().filter(|symbol| symbol.is_function() && symbol.size > 0);
        let hashes = functions.filter(|symbol| self.section_at(symbol.address).is_some());
        hashes.map_init(Vec::new, hash).reduce(|| 0, u64::wrapping_add)
    }
}
