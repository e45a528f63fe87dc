//! How well a profile describes the program, and whether it is about this program at all.

use rayon::prelude::*;
use serde::Serialize;

use super::annotate::Staleness;
use super::pairing::Pairing;
use crate::arch::Flow;
use crate::profile::model::identity::{is_main, keeps_most, mains};
use crate::profile::model::names::stem;
use crate::profile::model::sketch::Sketch;
use crate::profile::model::total;
use crate::program::Program;
use crate::{Error, Options, Result};

/// In shares of the profile's weight.
#[derive(Clone, Copy, Serialize)]
pub struct Fit {
    pub exact_percent: f64,
    pub inferred_percent: f64,
    pub lost_percent: f64,
    #[serde(skip)]
    likeness: Likeness,
}

/// Of the profile's `main` to the program's, from the least up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    /// They belong to different Rust crates.
    OtherName,
    OtherCallees,
    Edited,
    /// Or there is none to compare.
    Unchanged,
}

impl Fit {
    pub(super) fn new(pairing: &Pairing, staleness: Staleness, likeness: Likeness) -> Fit {
        let whole = pairing.weights.iter().map(|&weight| weight as f64).sum::<f64>().max(1.0);
        let inferred_percent = 100.0 * (staleness.inferred as f64 / whole);
        let lost_percent = 100.0 * (total([staleness.lost, pairing.homeless_weight]) as f64 / whole);
        let exact_percent = (100.0 - inferred_percent - lost_percent).max(0.0);
        Fit { exact_percent, inferred_percent, lost_percent, likeness }
    }

    /// Declines a program that the profile is not about. Returns a warning, if one is due.
    pub fn judge(&self, options: &Options) -> Result<Option<String>> {
        let lost = self.lost_percent;
        let loss = format!("{lost:.0}% of the profile's weight matches no code of this program");
        if options.if_profiled && lost > 90.0 {
            return Err(Error::Declined(loss));
        }
        // A folder may hold any programs. But whoever names it for one link means that link, so it takes more.
        let is_folder = options.profile.iter().all(|path| path.is_dir());
        let is_neighbour = match self.likeness {
            Likeness::OtherName => options.if_profiled || is_folder,
            Likeness::OtherCallees => options.if_profiled || (is_folder && lost > 50.0),
            Likeness::Edited => options.if_profiled && lost > 50.0,
            Likeness::Unchanged => false,
        };
        if is_neighbour {
            return Err(Error::Declined(
                "the profile is of another program, which shares code with this one but has another main; \
                 train this one too"
                    .into(),
            ));
        }
        Ok((lost > 50.0).then(|| format!("{loss}; record a new profile")))
    }
}

impl Likeness {
    /// A merged profile has several mains, of which the likest counts.
    pub fn of(pairing: &Pairing, program: &Program) -> Likeness {
        let old = mains(pairing.profile.functions.iter().map(|function| &*function.name).zip(0..));
        let all: Vec<_> = pairing.names.all().take_while(|_| !old.is_empty()).collect();
        let new: Vec<_> = all.into_par_iter().filter(|(name, _)| is_main(name)).collect();
        let pairs = old.iter().flat_map(|old| new.iter().map(move |new| (old, new)));
        let compare = |(&(old_name, number), &(new_name, address))| match stem(old_name) == stem(new_name) {
            true => Likeness::of_main(pairing, program, number, address),
            false => Likeness::OtherName,
        };
        pairs.map(compare).max().unwrap_or(Likeness::Unchanged)
    }

    fn of_main(pairing: &Pairing, program: &Program, number: u32, address: u64) -> Likeness {
        let Pairing { profile, names, weights, .. } = pairing;
        let main = Sketch::new(program.arch, program.image.bytes_in(names.extent_from(address)), address, []);
        let old_shape = profile.functions[number as usize].shape.as_ref();
        let is_unchanged = old_shape.is_none_or(|old| main.shape.has_blocks_of(old));

        let mut callees: Vec<u32> =
            profile.branches_from(number).iter().map(|call| call.to.function).collect();
        callees.retain(|&callee| callee != number && weights.get(callee as usize).is_some_and(|&it| it > 0));
        callees.sort_unstable();
        callees.dedup();
        let mut targets: Vec<u64> =
            main.insns.iter().filter(|insn| insn.is_direct()).map(|insn| insn.target).collect();
        targets.sort_unstable();
        let may_call_any = old_shape.is_some() && is_unchanged
            || main.insns.iter().any(|insn| insn.flow == Flow::IndirectCall);
        let is_called = |home: u64| may_call_any || targets.binary_search(&home).is_ok();
        match keeps_most(&callees, |&callee| pairing.home(callee).is_some_and(is_called)) {
            false => Likeness::OtherCallees,
            true if is_unchanged => Likeness::Unchanged,
            true => Likeness::Edited,
        }
    }
}
