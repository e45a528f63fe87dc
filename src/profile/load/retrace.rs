//! Turns a trace of an optimized program into the trace that its input would have given.
//!
//! Each output instruction has an origin, so samples only need looking up. Branch records need more, because the
//! output lacks some of the input's transfers: the jumps that layout made needless, and the calls and returns of
//! inlined functions. Fast paths also lack prologues and copies. Whenever control goes from one origin to another, the input's code is followed from the first
//! until it gets to the second, and the transfers on the way are counted again. New code, such as a stub or an
//! added jump, is skipped: what leads into it is taken to lead to where it comes out.

use foldhash::HashMap;

use crate::arch::{Arch, Flow, Insn};
use crate::elf::Image;
use crate::profile::format::origins::{Origins, Span};
use crate::profile::model::increase;
use crate::profile::model::trace::{ELSEWHERE, Taken, Trace};

/// How many instructions in a row may be new or dropped. It ends the search in an empty loop.
const LONGEST_WAY: usize = 256;

/// `image` is the optimized program.
pub fn retrace(trace: &Trace, origins: &Origins, image: &Image, arch: &dyn Arch) -> Trace {
    let input = Trace { events: trace.events.clone(), ..Trace::default() };
    let mut retracer = Retracer { origins, image, arch, input, crossings: HashMap::default() };
    for (&address, &count) in &trace.samples {
        retracer.input.add_sample(origins.input_address(address), count);
    }
    for (&(from, to), &taken) in &trace.branches {
        retracer.add_branch(from, to, taken);
    }
    for (&(first, last), &count) in &trace.runs {
        retracer.add_run(first, last, count);
    }
    for ((from, to), count) in std::mem::take(&mut retracer.crossings) {
        retracer.add_crossing(from, to, count);
    }
    retracer.input
}

/// An input address, and the return addresses of the inlined calls around it.
#[derive(Clone, Copy)]
struct Place<'a> {
    address: u64,
    stack: &'a [u64],
}

/// From one instruction of the input to the next that runs.
#[derive(Clone, Copy)]
struct Step {
    from: u64,
    to: u64,
    is_taken: bool,
}

struct Retracer<'a> {
    origins: &'a Origins,
    image: &'a Image<'a>,
    arch: &'a dyn Arch,
    input: Trace,
    /// How often a span's last instruction fell into the next span, by their output addresses.
    crossings: HashMap<(u64, u64), u64>,
}

impl<'a> Retracer<'a> {
    fn add_branch(&mut self, from: u64, to: u64, taken: Taken) {
        let span = self.origins.span_at(from);
        if span.is_some_and(Span::is_new) {
            return;
        }
        let source = self.origins.input_address(from);
        let origin = span.and_then(|span| Some((self.origin_of(span, from)?, self.stack_of(span))));
        match origin {
            Some((insn, stack)) if insn.is_direct() || (insn.flow == Flow::Return && !stack.is_empty()) => {
                let way = self.goal_from(to).and_then(|goal| self.way_from(insn, stack, goal, true));
                if let Some(mut way) = way {
                    way[0].from = source;
                    self.add_way(&way, taken);
                } else if matches!(insn.flow, Flow::Call | Flow::Jump) {
                    // The input went through a PLT entry or a linker's thunk, or the output goes through a thunk.
                    self.input.add_branch(source, insn.target, taken.count, taken.mispredicted);
                    if self.goal_from(to).is_some() {
                        self.add_arrival(ELSEWHERE, self.landing(to), to, taken);
                    }
                }
            }
            _ => {
                let may_return = self.output_insn(from).is_none_or(|insn| insn.flow == Flow::Return);
                let landing = self.return_site(to).filter(|_| may_return).unwrap_or_else(|| self.landing(to));
                self.add_arrival(source, landing, to, taken);
            }
        }
    }

    /// For a transfer whose target only the trace knows. `to` is where it went in the output.
    fn add_arrival(&mut self, source: u64, landing: Place, to: u64, taken: Taken) {
        let first = Step { from: source, to: landing.address, is_taken: true };
        let way = self.goal_from(to).and_then(|goal| self.follow(first, landing.stack.into(), goal));
        self.add_way(&way.unwrap_or_else(|| vec![first]), taken);
    }

    fn add_run(&mut self, first: u64, last: u64, count: u64) {
        let spans = self.origins.spans_from(first);
        if spans.is_empty() {
            return self.input.add_run(first, last, count);
        }
        let mut start = first;
        for span in spans {
            // An interrupt can make a run that no program could have taken.
            let end = span.output.end;
            let Some(final_insn) =
                self.last_insn(start, last.min(end - 1)).filter(|_| span.output.contains(&start))
            else {
                return;
            };
            if span.is_copy {
                self.input.add_run(span.input_address(start), span.input_address(final_insn.address), count);
            }
            if last < end || !final_insn.continues() {
                return;
            }
            increase(self.crossings.entry((final_insn.address, end)).or_default(), count);
            start = end;
        }
    }

    fn add_crossing(&mut self, from: u64, to: u64, count: u64) {
        let way = || {
            let span = self.origins.span_at(from).filter(|span| !span.is_new())?;
            self.way_from(self.origin_of(span, from)?, self.stack_of(span), self.goal_from(to)?, false)
        };
        if let Some(way) = way() {
            self.add_way(&way, Taken { count, mispredicted: 0 });
        }
    }

    fn add_way(&mut self, way: &[Step], Taken { count, mut mispredicted }: Taken) {
        for &Step { from, to, is_taken } in way {
            let mispredicted = std::mem::take(&mut mispredicted);
            match is_taken {
                true => self.input.add_branch(from, to, count, mispredicted),
                false => self.input.add_run(from, to, count),
            }
        }
    }

    /// The input's steps from an instruction that the output has to the next such. `was_taken` is what the output
    /// did, which says nothing about a conditional branch, as that may be inverted.
    fn way_from(&self, insn: Insn, stack: &[u64], goal: Place, was_taken: bool) -> Option<Vec<Step>> {
        let on = Step { from: insn.address, to: insn.end(), is_taken: false };
        let follow = |first| self.follow(first, stack.into(), goal);
        match insn.flow {
            Flow::Branch => {
                let taken = Step { to: insn.target, is_taken: true, ..on };
                [on, taken].into_iter().filter_map(follow).min_by_key(Vec::len)
            }
            _ if was_taken => {
                let mut stack = stack.into();
                self.follow(self.step_from(insn, &mut stack)?, stack, goal)
            }
            _ => insn.continues().then_some(on).and_then(follow),
        }
    }

    /// Goes on from a first step, through instructions that a pass may drop.
    fn follow(&self, first: Step, mut stack: Vec<u64>, goal: Place) -> Option<Vec<Step>> {
        let (mut way, mut at) = (vec![first], first.to);
        // After a real call, the stack has more than the goal's own function knows of.
        while at != goal.address || !stack.ends_with(goal.stack) {
            let step =
                self.step_from(self.input_insn(at).filter(|_| way.len() < LONGEST_WAY)?, &mut stack)?;
            way.push(step);
            at = step.to;
        }
        Some(way)
    }

    /// The origin of the first instruction that is not new, when the output runs from an address on.
    fn goal_from(&self, mut address: u64) -> Option<Place<'a>> {
        for _ in 0..LONGEST_WAY {
            let Some(span) = self.origins.span_at(address) else {
                return Some(Place { address, stack: &[] });
            };
            if !span.is_new() {
                return Some(Place { address: span.input_address(address), stack: self.stack_of(span) });
            }
            let insn = self.output_insn(address)?;
            // A new call is a side exit.
            let jumps = matches!(insn.flow, Flow::Jump | Flow::Call);
            address = if jumps { insn.target } else { insn.continues().then(|| insn.end())? };
        }
        None
    }

    fn landing(&self, address: u64) -> Place<'a> {
        Place { address: self.origins.landing_at(address), stack: &[] }
    }

    /// Where the input returns to, if moved code has a call before this output address.
    fn return_site(&self, address: u64) -> Option<Place<'a>> {
        let before = address.checked_sub(1)?;
        let span = self.origins.span_at(before).filter(|span| span.input.start != 0)?;
        let call = self.last_insn(span.output.start, before).filter(Insn::is_call)?;
        let stack = self.stack_of(span);
        // A side exit belongs to the last byte of the call that it stands for.
        let end = match span.is_new() {
            true => Some(span.input.start + 1).filter(|_| stack.is_empty()),
            false => {
                Some(self.origin_of(span, call.address)?).filter(Insn::is_call).map(|origin| origin.end())
            }
        };
        if let Some(address) = end {
            return Some(Place { address, stack });
        }
        // It was the tail call of an inlined function.
        stack.split_last().map(|(&address, stack)| Place { address, stack })
    }

    fn stack_of(&self, span: &Span) -> &'a [u64] {
        &self.origins.stacks[span.stack as usize]
    }

    /// The input's instruction for the one at an output address.
    fn origin_of(&self, span: &Span, address: u64) -> Option<Insn> {
        self.input_insn(if span.is_copy { span.input_address(address) } else { span.input.start })
    }

    fn input_insn(&self, address: u64) -> Option<Insn> {
        Some(self.arch.describe(self.origins.code_from(address)?, address).0)
    }

    fn output_insn(&self, address: u64) -> Option<Insn> {
        let bytes = self.image.bytes_from(address);
        (!bytes.is_empty()).then(|| self.arch.describe(bytes, address).0).filter(|insn| insn.len > 0)
    }

    /// The output's instruction that holds `last`, found by decoding from `first`.
    fn last_insn(&self, first: u64, last: u64) -> Option<Insn> {
        std::iter::successors(self.output_insn(first), |insn| self.output_insn(insn.end()))
            .find(|insn| insn.end() > last)
    }

    /// Where an instruction leads, if a pass may drop it.
    fn step_from(&self, insn: Insn, stack: &mut Vec<u64>) -> Option<Step> {
        let (to, is_taken) = match insn.flow {
            Flow::Nop | Flow::Mark => (insn.end(), false),
            Flow::Next
                if self
                    .arch
                    .frame_op(self.origins.code_from(insn.address)?.get(..insn.len.into())?)
                    .is_some() =>
            {
                (insn.end(), false)
            }
            Flow::Jump => (insn.target, true),
            Flow::Call => {
                stack.push(insn.end());
                (insn.target, true)
            }
            Flow::Return => (stack.pop()?, true),
            _ => return None,
        };
        Some(Step { from: insn.address, to, is_taken })
    }
}
