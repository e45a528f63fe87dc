//! Hands out free addresses, lowest first.

use std::ops::Range;

/// Stretches that are used up from their starts. A tree of their lengths finds the first that is long enough.
pub(super) struct Space {
    /// By address.
    stretches: Vec<Range<u64>>,
    /// Node `n` holds the greater of nodes `2n` and `2n + 1`. The second half holds the stretches' lengths.
    longest: Vec<u64>,
}

impl Space {
    /// The stretches must not overlap.
    pub fn new(mut stretches: Vec<Range<u64>>) -> Space {
        stretches.retain(|stretch| !stretch.is_empty());
        stretches.sort_by_key(|stretch| stretch.start);
        let leaves = stretches.len().next_power_of_two();
        let mut longest = vec![0; 2 * leaves];
        for (length, stretch) in longest[leaves..].iter_mut().zip(&stretches) {
            *length = stretch.end - stretch.start;
        }
        for node in (1..leaves).rev() {
            longest[node] = longest[2 * node].max(longest[2 * node + 1]);
        }
        Space { stretches, longest }
    }

    /// What is still free of each stretch.
    pub fn into_rest(self) -> Vec<Range<u64>> {
        self.stretches
    }

    /// Finds a place at or above `floor` for code of about `size` bytes, and returns its end. `place` puts the code at
    /// or after an address and returns its end, which padding may push too far; then the next stretch is tried.
    pub fn take(&mut self, floor: u64, size: u64, mut place: impl FnMut(u64) -> u64) -> Option<u64> {
        let mut from = self.stretches.partition_point(|stretch| stretch.end <= floor);
        let mut size = size.max(1);
        loop {
            let index = self.first_with(size, from)?;
            let stretch = self.stretches[index].clone();
            let end = place(stretch.start.max(floor));
            if end <= stretch.end {
                self.use_up(index, end);
                return Some(end);
            }
            // Asking for more each time keeps a run of near misses short.
            (from, size) = (index + 1, size + 1);
        }
    }

    fn first_with(&self, size: u64, from: usize) -> Option<usize> {
        let leaves = self.longest.len() / 2;
        let mut node = Some(leaves + from).filter(|_| from < leaves)?;
        // Up to the nearest subtree on the right that has one, and then down into it.
        while self.longest[node] < size {
            node >>= node.trailing_ones();
            node = Some(node + 1).filter(|_| node > 0)?;
        }
        while node < leaves {
            node = 2 * node + usize::from(self.longest[2 * node] < size);
        }
        Some(node - leaves)
    }

    fn use_up(&mut self, index: usize, end: u64) {
        self.stretches[index].start = end;
        let mut node = self.longest.len() / 2 + index;
        self.longest[node] = self.stretches[index].end - end;
        while node > 1 {
            node /= 2;
            self.longest[node] = self.longest[2 * node].max(self.longest[2 * node + 1]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Space;
    use crate::base::random;

    #[test]
    fn takes_the_first_stretch_that_a_plain_search_finds() {
        for seed in 0..200 {
            let start = |index: u64| 1000 + 100 * index;
            let mut plain: Vec<_> = (0..seed % 20)
                .map(|index| start(index)..start(index) + random(seed, index, 0) % 100)
                .collect();
            let mut space = Space::new(plain.clone());
            for turn in 0..50 {
                let (floor, size) = (start(random(seed, turn, 1) % 20), 1 + random(seed, turn, 2) % 60);
                let first =
                    plain.iter_mut().find(|free| free.start >= floor && free.end - free.start >= size);
                let expected = first.map(|free| {
                    free.start += size;
                    free.start
                });
                assert_eq!(space.take(floor, size, |start| start + size), expected, "{seed} {turn}");
            }
        }
    }
}
