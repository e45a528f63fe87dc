//! Where functions would lie in the plain link, if the linker was told to gather the hot ones.
//!
//! The gathered image is already half optimized, so a report that took it for "before" would hide much of the
//! change. A second link would tell exactly, at the price of a link. But lld orders only code, and leaves
//! `.eh_frame` in the order of its inputs. So each gathered function goes back behind the one that precedes it
//! there. That is an estimate, since the records of functions with exception tables are kept apart from the rest.

use crate::program::{Fragment, FunctionId, Program};

/// Maps addresses of the input to those of the plain link. By default the two are the same.
#[derive(Default)]
pub struct PlainLink {
    /// The start of each fragment in both, by the first.
    starts: Vec<(u64, u64)>,
}

impl PlainLink {
    pub fn estimate(program: &Program, has_run: impl Fn(FunctionId) -> bool) -> PlainLink {
        let text = program.image.section_named(".text").map_or(0..0, |text| text.range());
        let fragments: Vec<&Fragment> =
            program.fragments().iter().filter(|fragment| text.contains(&fragment.range.start)).collect();
        let gathered = gathered_count(&fragments.iter().map(|it| has_run(it.function)).collect::<Vec<_>>());

        // A fragment's place: the one that stayed before it, and then its own rank in .eh_frame.
        let mut places: Vec<(usize, usize)> = (0..fragments.len()).map(|index| (index, 0)).collect();
        let mut records: Vec<_> = program.frames.fdes.iter().collect();
        records.sort_by_key(|fde| fde.record.start);
        let mut anchor = 0;
        for (rank, fde) in (1..).zip(records) {
            match fragments.binary_search_by_key(&fde.range.start, |fragment| fragment.range.start) {
                Ok(index) if index < gathered => places[index] = (anchor, rank),
                Ok(index) => anchor = index,
                Err(_) => {}
            }
        }

        let mut order: Vec<usize> = (0..fragments.len()).collect();
        order.sort_by_key(|&index| places[index]);
        let mut starts: Vec<_> = fragments.iter().map(|it| (it.range.start, it.range.start)).collect();
        let mut next = starts.first().map_or(0, |first| first.0);
        for index in order {
            starts[index].1 = next;
            next += fragments[index].padded_end - fragments[index].range.start;
        }
        starts.push((text.end, text.end));
        PlainLink { starts }
    }

    pub fn address(&self, input: u64) -> u64 {
        let before = &self.starts[..self.starts.partition_point(|&(start, _)| start <= input)];
        before.last().map_or(input, |(start, plain)| plain + (input - start))
    }
}

/// The gathered functions come first, with any that share a section with them. So they end where the lead of those
/// that ran, over their share of all, is greatest.
fn gathered_count(has_run: &[bool]) -> usize {
    let share = has_run.iter().filter(|&&has_run| has_run).count() as f64 / has_run.len() as f64;
    let leads = has_run.iter().scan(0.0, |lead, &has_run| {
        *lead += f64::from(has_run) - share;
        Some(*lead)
    });
    (1..).zip(leads).max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(count, _)| count)
}
