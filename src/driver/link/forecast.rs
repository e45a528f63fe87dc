//! What the profile says before the link: which functions of the inputs ran, and how much code they are.

use std::cell::LazyCell;
use std::path::Path;

use foldhash::{HashMap, HashSet};
use object::SymbolIndex;
use object::read::elf::Sym;
use rayon::prelude::*;

use super::inputs::ElfInput;
use crate::Options;
use crate::profile::names::{Stems, stem};
use crate::profile::{self, counts, is_recording};

/// A recording, or a folder of which it is unclear what matters, is not read twice if it is larger.
const LARGEST_TO_TRY: u64 = 32 << 20;

/// For the formats that do not tell.
const USUAL_FUNCTION_SIZE: u64 = 1 << 10;

pub struct Forecast {
    /// Of the functions that ran.
    pub hot_size: u64,
    /// By object.
    pub ran: Vec<Vec<Ran>>,
}

pub struct Ran {
    pub symbol: SymbolIndex,
    /// When it was first entered. It is last if the profile does not tell.
    pub rank: u32,
}

impl Forecast {
    /// The rewrite reports what is wrong with a profile.
    pub fn new(options: &Options, objects: &[ElfInput]) -> Option<Forecast> {
        let profile = profile::load(&for_these_objects(options, objects)?, None).ok()?.profile;
        let (mut hot_size, mut ranks) = (0, HashMap::default());
        for ((number, function), _) in
            (0..).zip(&profile.functions).zip(profile.weights()).filter(|it| it.1 > 0)
        {
            let size = function.shape.as_ref().map_or(0, |shape| u64::from(shape.size));
            hot_size += if size == 0 { USUAL_FUNCTION_SIZE } else { size };
            let least = ranks.entry(stem(&function.name)).or_insert(u32::MAX);
            *least = profile.rank_of(number).unwrap_or(u32::MAX).min(*least);
        }
        let ran_in = |object: &ElfInput| {
            let ran =
                |(index, symbol)| Some(Ran { symbol: index, rank: *ranks.get(&*stem(object.name(symbol)))? });
            object.functions().filter_map(ran).collect()
        };
        let mut ran: Vec<_> = objects.par_iter().map(ran_in).collect();
        drop_further_copies(objects, &mut ran);
        Some(Forecast { hot_size, ran })
    }
}

/// The options with each folder narrowed down to one program, unless reading the profiles now would cost too much.
fn for_these_objects(options: &Options, objects: &[ElfInput]) -> Option<Options> {
    let names =
        || objects.iter().flat_map(|object| object.functions().map(|(_, symbol)| object.name(symbol)));
    let defined = LazyCell::new(|| Stems::of(names()));
    let size_of = |path: &Path| path.metadata().map_or(0, |metadata| metadata.len());
    let (mut profile, mut doubtful_size) = (Vec::new(), 0);
    for path in &options.profile {
        if let Ok(entries) = path.read_dir() {
            if let Some(files) = counts::files_within(path, &defined) {
                profile.extend(files);
                continue;
            }
            doubtful_size += entries.flatten().map(|entry| size_of(&entry.path())).sum::<u64>();
        } else if !path.is_file() {
            // A pipe can be read only once.
            return None;
        } else if is_recording(path) {
            doubtful_size += size_of(path);
        }
        profile.push(path.clone());
    }
    (!profile.is_empty() && doubtful_size <= LARGEST_TO_TRY).then(|| Options { profile, ..options.clone() })
}

/// Many objects have a copy of an inline function, and the linker keeps one.
fn drop_further_copies(objects: &[ElfInput], ran: &mut [Vec<Ran>]) {
    let mut seen = HashSet::default();
    for (object, ran) in objects.iter().zip(ran) {
        ran.retain(|ran| {
            let symbol = &object.symbols.symbols()[ran.symbol.0];
            seen.insert(object.name(symbol)) || !symbol.is_weak()
        });
    }
}
