//! hotlink's table of origins, with which a profile of an optimized program is read as one of its input.
//!
//! BOLT's note gives each block one place, in its own function, so it cannot describe inlined code or tell where a
//! dropped jump was. This table holds the input's code of each function that was moved or inlined, and the origin of
//! each output instruction. Most of that code is still in the output, so only the other bytes are stored.

use std::io::Read;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// `strip` drops the name and `objcopy --only-keep-debug` keeps it. `dwz` would refuse one that starts `.debug_`.
pub const SECTION: &str = ".debug.hotlink";
const MAGIC: &[u8; 6] = b"HLORIG";
const VERSION: u16 = 1;
/// No image that hotlink rewrites spans more.
const LARGEST: u64 = 1 << 31;
const DAMAGED: &str = "its table of origins is damaged";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Origins {
    /// By address.
    pub routines: Vec<InputRoutine>,
    /// By output address.
    pub spans: Vec<Span>,
    /// The return addresses that the input would have had for inlined code, the innermost last. The first is empty.
    pub stacks: Vec<Vec<u64>>,
    /// Where an indirect transfer lands in the output and in the input, unless a span says the same. Sorted.
    pub landings: Vec<(u64, u64)>,
    /// Whether the input had functions without symbols. The output names only those of them that moved.
    pub was_stripped: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct InputRoutine {
    pub address: u64,
    /// As a profile spells it.
    pub name: Box<[u8]>,
    pub code: Vec<u8>,
}

/// A stretch of output code.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub output: Range<u64>,
    /// Empty for new code, which belongs to the instruction there, or to none if that is 0.
    pub input: Range<u64>,
    /// Whether it has the input's bytes. Otherwise it stands for one instruction at most.
    pub is_copy: bool,
    /// An index into [`Origins::stacks`].
    pub stack: u32,
}

impl InputRoutine {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.code.len() as u64
    }
}

impl Span {
    pub fn is_new(&self) -> bool {
        self.input.is_empty()
    }

    pub fn input_address(&self, output: u64) -> u64 {
        let is_linear = self.input.end - self.input.start == self.output.end - self.output.start;
        self.input.start + if is_linear { output - self.output.start } else { 0 }
    }
}

/// The section's body, before compression. Like numbers lie together, and addresses are differences.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    /// The distance from the previous one's end, the size and the name.
    routines: Vec<(u64, u32, Box<[u8]>)>,
    /// The bytes of the routines that no span copies.
    rest_of_code: Vec<u8>,
    // One of each for every span. Gaps count from the end of the previous span.
    output_gaps: Vec<u64>,
    output_sizes: Vec<u32>,
    input_gaps: Vec<i64>,
    /// `None` for a copy.
    input_sizes: Vec<Option<u16>>,
    stack_numbers: Vec<u32>,
    stacks: Vec<Vec<u64>>,
    /// The distance from the previous one, and that from the span's input address.
    landings: Vec<(u64, i64)>,
    was_stripped: bool,
}

impl Origins {
    /// The spans from the one that holds an output address on. Empty if the code there did not move.
    pub fn spans_from(&self, output: u64) -> &[Span] {
        let rest = &self.spans[self.spans.partition_point(|span| span.output.end <= output)..];
        if rest.first().is_some_and(|span| span.output.contains(&output)) { rest } else { &[] }
    }

    pub fn span_at(&self, output: u64) -> Option<&Span> {
        self.spans_from(output).first()
    }

    /// Code that did not move is where it was.
    pub fn input_address(&self, output: u64) -> u64 {
        self.span_at(output).map_or(output, |span| span.input_address(output))
    }

    /// Like [`Origins::input_address`], for the target of a call or an indirect jump.
    pub fn landing_at(&self, output: u64) -> u64 {
        let listed = self.landings.binary_search_by_key(&output, |landing| landing.0);
        listed.map_or_else(|_| self.input_address(output), |index| self.landings[index].1)
    }

    /// The input's bytes from an address to the end of its routine, if the table has them.
    pub fn code_from(&self, input: u64) -> Option<&[u8]> {
        let routine = &self.routines[self.routine_at(input)?];
        Some(&routine.code[(input - routine.address) as usize..])
    }

    fn routine_at(&self, input: u64) -> Option<usize> {
        let index = self.routines.partition_point(|routine| routine.range().end <= input);
        self.routines.get(index)?.range().contains(&input).then_some(index)
    }

    /// By routine, the offsets of the bytes that the output still has, and their address there. They are sorted
    /// and do not overlap.
    fn copies(&self) -> Vec<Vec<(Range<usize>, u64)>> {
        let mut copies = vec![Vec::new(); self.routines.len()];
        for span in self.spans.iter().filter(|span| span.is_copy) {
            let Some(index) = self.routine_at(span.input.start) else { continue };
            let Range { start, end } = self.routines[index].range();
            let offsets = (span.input.start - start) as usize..(span.input.end.min(end) - start) as usize;
            copies[index].push((offsets, span.output.start));
        }
        for copies in &mut copies {
            copies.sort_by_key(|(offsets, _)| offsets.start);
            copies.dedup_by(|(next, _), (kept, _)| next.start < kept.end);
        }
        copies
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut stored =
            Stored { stacks: self.stacks.clone(), was_stripped: self.was_stripped, ..Stored::default() };
        let mut end = 0;
        for (routine, copies) in self.routines.iter().zip(self.copies()) {
            stored.routines.push((routine.address - end, routine.code.len() as u32, routine.name.clone()));
            end = routine.range().end;
            for gap in gaps(&copies, routine.code.len()) {
                stored.rest_of_code.extend(&routine.code[gap]);
            }
        }
        let mut previous = &Span::default();
        for span @ Span { output, input, is_copy, stack } in &self.spans {
            stored.output_gaps.push(output.start - previous.output.end);
            stored.output_sizes.push((output.end - output.start) as u32);
            stored.input_gaps.push(input.start.wrapping_sub(previous.input.end) as i64);
            stored.input_sizes.push((!is_copy).then_some((input.end - input.start) as u16));
            stored.stack_numbers.push(*stack);
            previous = span;
        }
        let mut previous = 0;
        for &(output, input) in &self.landings {
            stored.landings.push((output - previous, input.wrapping_sub(self.input_address(output)) as i64));
            previous = output;
        }
        let body = postcard::to_stdvec(&stored).expect("plain data always encodes");
        let packed = zstd::bulk::compress(&body, 0).expect("compressing in memory does not fail");
        [MAGIC, &VERSION.to_le_bytes()[..], &xxhash_rust::xxh3::xxh3_64(&packed).to_le_bytes(), &packed]
            .concat()
    }

    /// `output` gives the optimized program's bytes from an address on.
    pub fn decode<'o>(section: &[u8], output: impl Fn(u64) -> &'o [u8]) -> Result<Origins, &'static str> {
        let (version, rest) =
            section.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or(DAMAGED)?;
        if u16::from_le_bytes(*version) != VERSION {
            return Err("a later hotlink optimized it, and that one is needed to read its samples");
        }
        let unpack = || {
            let (&checksum, packed) = rest.split_first_chunk()?;
            (u64::from_le_bytes(checksum) == xxhash_rust::xxh3::xxh3_64(packed)).then_some(())?;
            let mut body = Vec::new();
            zstd::Decoder::with_buffer(packed).ok()?.take(LARGEST).read_to_end(&mut body).ok()?;
            Origins::expand(postcard::from_bytes(&body).ok()?, output)
        };
        unpack().ok_or(DAMAGED)
    }

    fn expand<'o>(stored: Stored, output: impl Fn(u64) -> &'o [u8]) -> Option<Origins> {
        let from = |start: u64, size: u32| Some(start..start.checked_add(size.into())?);
        let mut this =
            Origins { stacks: stored.stacks, was_stripped: stored.was_stripped, ..Origins::default() };
        let mut previous = Span::default();
        for (index, &size) in stored.output_sizes.iter().enumerate() {
            let (input_size, stack) = (*stored.input_sizes.get(index)?, *stored.stack_numbers.get(index)?);
            let input = previous.input.end.wrapping_add_signed(*stored.input_gaps.get(index)?);
            this.stacks.get(stack as usize).filter(|_| size > 0)?;
            previous = Span {
                output: from(previous.output.end.checked_add(*stored.output_gaps.get(index)?)?, size)?,
                input: from(input, input_size.map_or(size, u32::from))?,
                is_copy: input_size.is_none(),
                stack,
            };
            this.spans.push(previous.clone());
        }
        let mut previous = 0u64;
        for (gap, distance) in stored.landings {
            previous = previous.checked_add(gap)?;
            this.landings.push((previous, this.input_address(previous).wrapping_add_signed(distance)));
        }

        let (mut end, mut room) = (0u64, LARGEST);
        for (gap, size, name) in stored.routines {
            let range = from(end.checked_add(gap)?, size).filter(|range| !range.is_empty())?;
            (end, room) = (range.end, room.checked_sub(size.into())?);
            this.routines.push(InputRoutine { address: range.start, name, code: vec![0; size as usize] });
        }
        let (mut rest, copies) = (&stored.rest_of_code[..], this.copies());
        for (InputRoutine { code, .. }, copies) in this.routines.iter_mut().zip(copies) {
            for gap in gaps(&copies, code.len()) {
                code[gap.clone()].copy_from_slice(rest.split_off(..gap.len())?);
            }
            for (offsets, address) in copies {
                code[offsets.clone()].copy_from_slice(output(address).get(..offsets.len())?);
            }
        }
        Some(this)
    }
}

/// The offsets in a routine of this size that lie between its copies.
fn gaps(copies: &[(Range<usize>, u64)], size: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = [0].into_iter().chain(copies.iter().map(|(copy, _)| copy.end));
    starts.zip(copies.iter().map(|(copy, _)| copy.start).chain([size])).map(|(start, end)| start..end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_inputs_code_is_put_together_again_and_a_damaged_table_is_refused() {
        let span = |output, input, is_copy, stack| Span { output, input, is_copy, stack };
        let origins = Origins {
            routines: vec![InputRoutine { address: 0x100, name: (*b"f/1").into(), code: b"abcdefgh".into() }],
            spans: vec![
                span(0..3, 0x104..0x107, true, 0),
                span(3..5, 0x107..0x107, false, 0),
                span(5..8, 0x103..0x106, true, 1),
                span(9..10, 0x100..0x102, false, 0),
            ],
            stacks: vec![vec![], vec![0x200]],
            landings: vec![(0, 0x100)],
            was_stripped: true,
        };
        let (bytes, output) = (origins.encode(), |address| &b"efg--def--"[address as usize..]);
        assert_eq!(Origins::decode(&bytes, output), Ok(origins));
        assert!((0..bytes.len()).all(|length| Origins::decode(&bytes[..length], output).is_err()));
    }
}
