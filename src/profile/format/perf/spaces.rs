//! What each process had mapped, and when.

use foldhash::HashMap;

/// A part of a file, mapped as code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Region {
    pub start: u64,
    pub length: u64,
    pub offset: u64,
    pub file: usize,
}

/// An address space, from a `fork` or `exec` to the next.
#[derive(Default)]
pub struct Space {
    since: u64,
    /// With the time when each was mapped, in that order. A later one hides those that it overlaps.
    regions: Vec<(u64, Region)>,
}

impl Space {
    /// The file and the offset in it.
    pub fn resolve(&self, address: u64, time: u64) -> Option<(usize, u64)> {
        self.regions.iter().rev().find_map(|(since, region)| {
            let distance = address.checked_sub(region.start).filter(|&distance| distance < region.length)?;
            (*since <= time).then_some((region.file, region.offset.saturating_add(distance)))
        })
    }
}

/// Changes must be made in time order.
#[derive(Default)]
pub struct Spaces(HashMap<u32, Vec<Space>>);

impl Spaces {
    pub fn of(&self, pid: u32, time: u64) -> Option<&Space> {
        let history = self.0.get(&pid)?;
        history[..history.partition_point(|space| space.since <= time)].last()
    }

    pub fn exec(&mut self, time: u64, pid: u32) {
        self.0.entry(pid).or_default().push(Space { since: time, regions: Vec::new() });
    }

    pub fn fork(&mut self, time: u64, pid: u32, parent: u32) {
        // A new thread is reported as a fork within one process.
        if pid != parent {
            let regions = self.of(parent, time).map(|space| space.regions.clone()).unwrap_or_default();
            self.0.entry(pid).or_default().push(Space { since: time, regions });
        }
    }

    pub fn map(&mut self, time: u64, pid: u32, region: Region) {
        let history = self.0.entry(pid).or_insert_with(|| vec![Space::default()]);
        let Some(Space { regions, .. }) = history.last_mut() else { return };
        let overlaps = |old: &Region| {
            old.start.wrapping_sub(region.start) < region.length
                || region.start.wrapping_sub(old.start) < old.length
        };
        // A plug-in that is loaded over and over would otherwise lengthen every search.
        if regions.iter().rev().map(|(_, old)| old).find(|old| overlaps(old)) != Some(&region) {
            regions.push((time, region));
        }
    }
}
