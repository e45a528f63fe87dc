//! Follows old and new code that have drifted apart: the new side lacks a call or a prologue, and has values in other
//! registers.
//!
//! Each side runs alone through its *bookkeeping*: copies, saves, restores, steps of the stack pointer, and a call that
//! the other side does not make. All other instructions must come in pairs that do the same to the same values. The two
//! sides are *together* again once their registers and their stacks agree, and the plain walk goes on from there.

mod bookkeeping;
mod catch_up;
mod pairs;
mod unwinding;
mod values;

use foldhash::HashMap;

use super::spare::Stretch;
use super::state::{Walker, successors};
use crate::verify::both::Both;
use crate::verify::claim::{Claim, MovedCall, Way};
use crate::verify::isa::{Flow, Insn, Registers, each_register};
use crate::verify::mismatch::Mismatch;
use unwinding::Caller;
use values::{State, Value};

/// No function that hotlink changes this way comes near it.
const MOST_STEPS: usize = 1 << 16;

const FRAMES_DIFFER: &str = "the stack frames differ";

#[derive(Clone)]
struct Path {
    at: Both<u64>,
    state: State,
    /// The call that the old side is in. The new side may make its own later, to the rest of the callee.
    calls: Both<Option<Insn>>,
    /// What an unwinder must find from the new side.
    caller: Caller,
    /// The last old instruction that ran, which a path must have before it may end.
    last: Option<Insn>,
    /// The jumps and padding that each side has passed since it last ran anything.
    passed: Both<Vec<Insn>>,
    /// Whether the new side has come to its place by a transfer.
    has_jumped: bool,
    /// The registers that its long jumps have overwritten since the last pair.
    scratch: Registers,
    /// The callee that the old side has left since the last pair, and the registers that have stayed as that got them.
    left: Option<(u64, Registers)>,
}

struct Apart<'p, 'w, 'a> {
    walker: &'p mut Walker<'w, 'a>,
    start: Both<u64>,
    pending: Vec<Path>,
    /// What holds on all paths to each branch target, within each old call.
    known: HashMap<(Both<u64>, Option<u64>), State>,
    steps: usize,
    /// Whether the two sides were seen to do the same with different registers or frames.
    has_drifted: bool,
    /// Whether to keep a path for as long as something is known that the plain walk would forget.
    lingers: bool,
}

impl Walker<'_, '_> {
    /// Both sides start with the same registers and memory. If they never drift apart, the fault is `otherwise`.
    pub fn follow_apart(&mut self, start: Both<u64>, otherwise: Option<Mismatch>) -> Result<(), Mismatch> {
        let mut attempt = |lingers| {
            let (pending, known) = Default::default();
            let mut apart =
                Apart { walker: self, start, pending, known, steps: 0, has_drifted: false, lingers };
            apart.run().map_err(|mismatch| otherwise.filter(|_| !apart.has_drifted).unwrap_or(mismatch))
        };
        // The plain walk understands more kinds of code. What a failed attempt has handed to it is still checked.
        attempt(true).or_else(|_| attempt(false))
    }
}

impl Apart<'_, '_, '_> {
    fn run(&mut self) -> Result<(), Mismatch> {
        let state = State::new(self.walker.decoder.stack_pointer());
        let caller = self.caller_at_start(&state);
        self.pending.push(Path {
            at: self.start,
            state,
            calls: Both::same(None),
            caller,
            last: None,
            passed: Both::default(),
            has_jumped: false,
            scratch: 0,
            left: None,
        });
        while let Some(path) = self.pending.pop() {
            self.follow(path)?;
        }
        Ok(())
    }

    /// Up to the next branch.
    fn follow(&mut self, mut path: Path) -> Result<(), Mismatch> {
        let mut has_entered = path.last.is_some() && self.starts_function(path.at.old);
        loop {
            self.steps += 1;
            if self.steps > MOST_STEPS {
                return Err(Mismatch::at(path.at, "the two sides never come together again"));
            }
            let (from, Some(insns)) = (path.at, self.skip(&mut path)?) else { return Ok(()) };
            for jump in self.walker.passed.old.clone().iter().filter(|insn| insn.flow == Flow::Jump) {
                has_entered |= self.starts_function(jump.target);
            }
            // The old side does not run on into another function before the new one has had its chance.
            if (has_entered || insns.old.flow == Flow::Call)
                && let Some(meeting) = self.catch_up(path.clone(), from, has_entered)
            {
                return self.rejoin(&meeting.path, meeting.from);
            }
            if std::mem::take(&mut has_entered) {
                (path.state.unchanged, path.state.named) = (Registers::MAX, path.state.floor);
            }
            let is_shared =
                path.calls.old.is_none() && path.state.is_level() && self.is_shared(&path, &insns);
            if self.keep_old_books(&mut path, &insns.old, insns.new.address)? {
                // Further ahead, the old side might overwrite a slot that the new one has yet to fill.
                if is_shared {
                    self.keep_new_books(&mut path, &insns.new)?;
                }
                continue;
            }
            if !self.completes_address(&insns) && self.keep_new_books(&mut path, &insns.new)? {
                continue;
            }

            path.state.forget_freed_slots();
            // A prologue may go on after other instructions, and what it has saved so far must not be forgotten.
            let may_be_prologue =
                self.known.is_empty() && path.calls.old.is_none() && path.state.has_begun_frame();
            let is_plain =
                insns.old.flow == Flow::Next && insns.old.writes & self.walker.decoder.stack_pointer() == 0;
            // New code may later leave out a copy that changes nothing, or restore a register that has kept its value.
            let knows_more = self.lingers
                && (is_plain || insns.old.flow == Flow::Branch)
                && path.calls.new.is_none()
                && self.walker.is_own(path.at.old)
                && (path.state.has_begun_frame() || path.state.has_twins());
            if !(may_be_prologue && is_plain || knows_more) && self.may_rejoin(&path) {
                return self.rejoin(&path, from);
            }
            (path.left, path.has_jumped, path.scratch, path.passed.new) = (None, false, 0, Vec::new());
            let Both { old, new } = self.run_pair(&mut path, insns)?;
            match old.flow {
                Flow::Branch => return successors(&old, &new).try_for_each(|at| self.go(&path, at)),
                Flow::Return | Flow::IndirectJump => return Ok(()),
                _ => path.at = Both { old: old.end(), new: new.end() },
            }
        }
    }

    /// Takes both sides past jumps and padding. `None` if both loop for ever.
    fn skip(&mut self, path: &mut Path) -> Result<Option<Both<Insn>>, Mismatch> {
        let first = self.walker.decode(path.at);
        let insns = match self.walker.skip(first) {
            Both { old: Some(old), new: Some(new) } => Both { old, new },
            Both { old: None, new: None } => return Ok(None),
            // The new side may have a frame to build before it joins the loop.
            Both { old: None, new: Some(new) } => Both { old: first.old, new },
            _ => return Err(Mismatch::at(path.at, "only one side loops for ever")),
        };
        let passed = self.walker.passed.clone();
        for insn in &passed.old {
            self.note_peer(path, insn);
            path.state.old.set(insn.scratch, Value::Junk);
            path.passed.old.push(*insn);
        }
        for insn in &passed.new {
            // The new side may be ahead, in the padding of a function that never had rules.
            let is_ahead = matches!(insn.flow, Flow::Nop | Flow::Mark)
                && path.has_jumped
                && self.walker.unwinders.new.frame(insn.address).is_none();
            if !is_ahead {
                self.check_unwinding(path, None, insn)?;
            }
            path.passed.new.push(*insn);
            path.has_jumped |= insn.flow == Flow::Jump;
            path.scratch |= insn.scratch;
            for register in each_register(insn.scratch) {
                let value = path.state.fresh();
                path.state.new.set(register, value);
            }
        }
        path.at = insns.map(|insn| insn.address);
        Ok(Some(insns))
    }

    /// For each old instruction that the path runs.
    fn note_old(&mut self, path: &mut Path, insn: &Insn) {
        self.add_edges(path, insn.address);
        (path.last, path.passed.old) = (Some(*insn), Vec::new());
        self.note_peer(path, insn);
    }

    /// A program that computes the address of some code may patch it, or compare it with that of a fault. So on its way
    /// to `at`, the old side must not have passed such an address in a callee, if that `matters`.
    fn check_anonymous(
        &self,
        path: &Path,
        at: Both<u64>,
        matters: impl Fn(u64) -> bool,
    ) -> Result<(), Mismatch> {
        let Walker { callers, rewrite, .. } = *self.walker;
        // A PLT entry only stands for a function, which is still called.
        let is_known = |&address: &u64| {
            callers.computed.contains(&address) && !rewrite.is_in_plt(address) && matters(address)
        };
        let mut route = path.passed.old.iter().map(|insn| insn.address).chain([at.old]);
        match route.find(is_known).filter(|_| path.calls.old.is_some()) {
            Some(old) => {
                Err(Mismatch::at(Both { old, ..at }, "a function is inlined although its address is taken"))
            }
            None => Ok(()),
        }
    }

    /// Jump tables are read backwards along these. Edges in a callee would join all its calls.
    fn add_edges(&mut self, path: &Path, arrival: u64) {
        if path.calls.old.is_some() {
            return;
        }
        let route = || path.last.iter().chain(&path.passed.old).map(|insn| insn.address).chain([arrival]);
        route().zip(route().skip(1)).for_each(|(from, to)| self.walker.walk.labels.add_edge(from, to));
    }

    /// Goes on at a target of a branch, unless all that holds there is known to.
    fn go(&mut self, path: &Path, at: Both<u64>) -> Result<(), Mismatch> {
        let key = (at, path.calls.old.map(|call| call.address));
        let known = self.known.get(&key);
        let state = known.unwrap_or(&path.state).meet(&path.state).ok_or(Mismatch::at(at, FRAMES_DIFFER))?;
        if known != Some(&state) {
            self.known.insert(key, state.clone());
            self.pending.push(Path { at, state, has_jumped: true, ..path.clone() });
        } else {
            self.add_edges(path, at.old);
        }
        Ok(())
    }

    fn may_rejoin(&mut self, path: &Path) -> bool {
        let unwinders = &mut self.walker.unwinders;
        path.last.is_some()
            && path.calls.old.is_some() == path.calls.new.is_some()
            && unwinders
                .old
                .rules(path.at.old)
                .is_none_or(|rules| Some(rules) == unwinders.new.rules(path.at.new))
            && self.check_together(path).is_ok()
    }

    /// Hands a path back to the plain walk. It came from `from`, past jumps alone.
    fn rejoin(&mut self, path: &Path, from: Both<u64>) -> Result<(), Mismatch> {
        self.walker.found.summary.assumed += usize::from(self.check_together(path)?);
        let last = path.passed.old.last().or(path.last.as_ref()).map_or(from.old, |last| last.address);
        self.add_edges(path, path.at.old);
        self.walker.passed.clone_from(&path.passed);
        let claim = Claim::direct(path.at, Both { old: last, new: from.new });
        let is_own = self.walker.is_own(path.at.old) && path.calls.old.is_none();
        self.walker.note_passages(claim, is_own, path.at);
        match is_own {
            true => self.walker.push(claim, true)?,
            false => self.walker.found.claims.push(Claim { way: Way::HandedOver, ..claim }),
        }
        if let Both { old: Some(old), new: Some(new) } = path.calls {
            self.resume_after(&old, &new)?;
        }
        Ok(())
    }

    /// The stacks must agree, and every register that the old code still needs. Returns whether that relies on a convention.
    fn check_together(&mut self, path: &Path) -> Result<bool, Mismatch> {
        let differing = path.state.differing_registers();
        if !path.state.stacks_agree() || differing & self.walker.decoder.stack_pointer() != 0 {
            return Err(Mismatch::at(path.at, FRAMES_DIFFER));
        }
        let (state, mut is_assumed) = (&path.state, false);
        // A long jump into a function may use the registers that the ABI sets aside for that.
        let mut route = path.passed.old.iter().map(|insn| insn.address).chain([path.at.old]);
        let linkage = differing & self.walker.decoder.linkage_registers();
        let set_aside = if linkage != 0 && route.any(|address| self.walker.rewrite.is_entry(address)) {
            linkage
        } else {
            0
        };
        self.walker.check_scratch(set_aside, set_aside, path.at)?;
        for register in each_register(differing & !set_aside) {
            let own = |start, unchanged| Stretch {
                function: self.start.old,
                start,
                is_from_caller: unchanged & register != 0,
            };
            let inner = own(path.at.old, state.unchanged);
            let is_lost = state.lost & state.unchanged & register != 0
                && state.old.get(register) == Value::First(register);
            let verdict = match path.calls.old {
                _ if is_lost => Some(true),
                Some(call) => {
                    let outer = own(call.end(), state.unchanged & state.unchanged_in_caller);
                    self.walker.is_spare(register, &[Stretch { function: call.target, ..inner }, outer])
                }
                None => self.walker.is_spare(register, &[inner]),
            };
            is_assumed |= verdict.ok_or(Mismatch::at(path.at, super::compare::LIVE_REGISTER))?;
        }
        Ok(is_assumed)
    }

    /// Goes on after the old call and the one that the new code has made in the end, unless the old one ends its function
    /// and so cannot return.
    fn resume_after(&mut self, old: &Insn, new: &Insn) -> Result<(), Mismatch> {
        let walker = &mut *self.walker;
        walker.check_handler(Both { old, new })?;
        walker.found.calls.push(MovedCall::new(walker.decoder, old, new.address, new.end()));
        let is_trap = walker.rewrite.decode_new(walker.decoder, new.end()).flow == Flow::Trap;
        if is_trap && walker.rewrite.tiles.ends_at(old.end()) {
            return Ok(());
        }
        let both = Both { old, new };
        let way = if walker.is_resumed(old.end()) { Way::Indirect } else { Way::Direct };
        walker.push(Claim { at: both.map(Insn::end), way, from: both.map(|call| call.address) }, true)
    }
}
