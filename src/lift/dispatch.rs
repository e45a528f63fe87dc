//! Works out where a function's indirect jumps go.
//!
//! A pointer needs no analysis: every pointer to a label has a relocation, and is updated. The difficulty is
//! a target that is computed, as in `base + table[i]`. Compilers hoist the table's address out of loops and
//! spill it, so values are propagated over the whole function. What matters is finding every addition that
//! yields a target, since those tables are rewritten. Any other arithmetic on an inner address, and any
//! relocated entry that no dispatch claims, leaves the function alone.

mod absolute;
mod candidate;
mod copies;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use foldhash::HashMap;

pub(super) use copies::copy_tables;

use super::Draft;
use super::table::{Formula, RawTable};
use crate::arch::{Effects, Flow, Insn, Op, Operand, Usage, Width};
use crate::base::Reason;
use values::{Event, Join, State, Takers, Value};

#[derive(Default)]
pub(super) struct Dispatches {
    /// By address.
    pub tables: Vec<RawTable>,
    /// By instruction index, the jumps that may stay in the function, each with its table if that is known.
    pub jumps: HashMap<usize, Option<usize>>,
    /// By instruction index, new bytes that make a dispatch read a copied table.
    pub edits: HashMap<usize, [u8; 4]>,
}

/// What the settled values say, by instruction index.
#[derive(Default)]
struct Findings {
    /// Each addition that yields a target, with the load of its entry.
    additions: BTreeMap<usize, (Formula, usize)>,
    jumps: Vec<(usize, Value)>,
    /// By table, the instructions whose address of it a dispatch uses.
    takers: HashMap<u64, Takers>,
    /// By address, all that take it.
    all_takers: HashMap<u64, Takers>,
    misuses_label: bool,
}

impl Findings {
    /// Whether every instruction that takes a table's address means the table, and so may name a copy instead.
    fn explains_takers(&self, table: u64) -> bool {
        self.takers.get(&table) == self.all_takers.get(&table)
    }
}

pub(super) fn resolve(draft: &mut Draft) -> Result<Dispatches, Reason> {
    let has_inner_targets = !draft.labels.is_empty() || !draft.function.offsets.is_empty();
    if !draft.code.insns.iter().any(|insn| insn.flow == Flow::IndirectJump) {
        return if has_inner_targets { Err(Reason::InnerReference) } else { Ok(Dispatches::default()) };
    }
    if !has_inner_targets && !has_base_in_code(draft, &BTreeSet::new()) {
        return Ok(Dispatches::default());
    }

    let effects = draft.program.arch.effects(draft.program.image, &draft.code.insns);
    let mut tables = HashMap::default();
    let findings = propagate(draft, &effects, &mut tables);
    if findings.misuses_label {
        return Err(Reason::IndirectJump);
    }
    if findings.additions.values().any(|(formula, _)| formula.is_written_by_hand(draft))
        && Propagation::run(draft, &effects, &mut tables, Join::Strict).additions != findings.additions
    {
        return Err(Reason::IndirectJump);
    }
    conclude(draft, &findings, &tables).ok_or(Reason::IndirectJump)
}

/// Goes on until the tables that it finds lead to no new blocks.
fn propagate(
    draft: &mut Draft,
    effects: &[Effects],
    tables: &mut HashMap<Formula, Option<RawTable>>,
) -> Findings {
    let mut all_takers = HashMap::<u64, Takers>::default();
    let mut next_bit = |target| {
        let taken = all_takers.entry(target).or_default();
        let bit = 1 << taken.count_ones().min(Takers::BITS - 1);
        *taken |= bit;
        bit
    };
    let takes = |operand: &Operand| matches!(operand.usage, Usage::Whole | Usage::Low | Usage::Guess);
    draft.takers = draft
        .code
        .operands
        .iter()
        .map(|operand| if takes(operand) { next_bit(operand.target) } else { 0 })
        .collect();
    let (operands, mut count) = (&draft.code.operands, 0);
    let count_before = |insn: &Insn| {
        count += operands[count..].iter().take_while(|operand| operand.insn < insn.address).count();
        count as u32
    };
    draft.first_operands = draft.code.insns.iter().map(count_before).collect();
    loop {
        let findings = Propagation::run(draft, effects, tables, Join::Hopeful);
        let mut has_new_blocks = false;
        for table in findings.additions.values().filter_map(|(formula, _)| tables[formula].as_ref()) {
            for &target in table.targets[..table.likely_len].iter().flatten() {
                has_new_blocks |= draft.lead(target) == Some(true);
            }
        }
        if !has_new_blocks {
            return Findings { all_takers, ..findings };
        }
    }
}

/// Whether the function takes an address in code from which it could compute a target with no relocation.
fn has_base_in_code(draft: &Draft, explained: &BTreeSet<u64>) -> bool {
    let taken =
        draft.code.operands.iter().filter(|operand| matches!(operand.usage, Usage::Whole | Usage::Low));
    taken.map(|operand| operand.target).filter(|target| !explained.contains(target)).any(|target| {
        let is_other_function = draft.program.entry_at(target).is_some() && !draft.function.contains(target);
        !is_other_function
            && draft
                .program
                .image
                .section_at(target)
                .is_some_and(|section| section.is_code() && !section.name.ends_with(b"plt"))
    })
}

fn conclude(
    draft: &mut Draft,
    findings: &Findings,
    read: &HashMap<Formula, Option<RawTable>>,
) -> Option<Dispatches> {
    let mut dispatches = Dispatches::default();
    let mut formulas = BTreeMap::new();
    for (&addition, &(formula, load)) in &findings.additions {
        (*formulas.entry(formula.table).or_insert(formula) == formula).then_some(())?;
        if read[&formula].as_ref()?.is_copied {
            findings.explains_takers(formula.table).then_some(())?;
            let bytes = |index: usize| draft.program.image.bytes_in(draft.code.insns[index].range());
            dispatches.edits.extend(
                [load, addition]
                    .into_iter()
                    .zip(draft.program.arch.widen_dispatch(bytes(load), bytes(addition))?),
            );
        }
    }
    dispatches.tables = formulas.values().map(|formula| read[formula].clone()).collect::<Option<_>>()?;
    let tables = &dispatches.tables;
    let is_claimed = |site: u64| {
        let table = &tables[tables.partition_point(|table| table.address <= site).checked_sub(1)?];
        (!table.is_copied && site < table.address + 4 * table.targets.len() as u64).then_some(())
    };
    draft.function.offsets.iter().try_for_each(|offset| is_claimed(offset.site))?;

    let bases: BTreeSet<u64> = tables.iter().map(|table| table.base).collect();
    draft.labels.retain(|label| !bases.contains(label) || draft.function.labels.binary_search(label).is_ok());
    let mut is_used = vec![false; tables.len()];
    let mut has_pointer_jump = false;
    for &(index, value) in &findings.jumps {
        let table = match value {
            Value::Target(formula) => {
                Some(tables.binary_search_by_key(&formula.table, |table| table.address).ok()?)
            }
            _ if value.is_computed() && !is_computed_tail_call(draft, index, &bases) => return None,
            _ => None,
        };
        match table {
            Some(table) => is_used[table] = true,
            None => has_pointer_jump = true,
        }
        dispatches.jumps.insert(index, table);
    }
    if draft.labels.is_empty() && is_used.iter().all(|&is_used| is_used) {
        dispatches.jumps.retain(|_, table| table.is_some());
        return Some(dispatches);
    }
    (has_pointer_jump && !hands_out_distances(draft, tables)).then_some(dispatches)
}

/// Whether the function names a table of distances between its labels, which none of its own jumps reads.
fn hands_out_distances(draft: &Draft, tables: &[RawTable]) -> bool {
    let taken =
        draft.code.operands.iter().filter(|operand| matches!(operand.usage, Usage::Whole | Usage::Low));
    let (bases, objects): (BTreeSet<u64>, BTreeSet<u64>) =
        taken.map(|operand| operand.target).partition(|&target| draft.function.contains(target));
    let holds_distances = |table, base| {
        let formula = Formula { table, entry: Width::I32, base, shift: 0 };
        let read = formula.is_written_by_hand(draft).then(|| formula.read(draft)).flatten();
        read.is_some_and(|read| read.targets.iter().any(|&target| target != Some(base)))
    };
    let mut unread = objects.iter().filter(|&&object| tables.iter().all(|table| table.address != object));
    unread.any(|&table| bases.iter().any(|&base| holds_distances(table, base)))
}

fn is_computed_tail_call(draft: &Draft, index: usize, bases: &BTreeSet<u64>) -> bool {
    let address = draft.code.insns[index].address;
    let has_no_frame =
        draft.unwind.as_ref().is_none_or(|unwind| unwind.has_no_frame_at(draft.program.frames, address));
    let has_inner_base = bases.iter().any(|&base| draft.function.contains(base));
    has_no_frame && draft.labels.is_empty() && !has_inner_base && !has_base_in_code(draft, bases)
}

/// Propagates values to a fixed point.
struct Propagation<'d> {
    draft: &'d Draft<'d>,
    effects: &'d [Effects],
    tables: &'d mut HashMap<Formula, Option<RawTable>>,
    join: Join,
    blocks: Vec<Range<usize>>,
    /// Their addresses.
    starts: Vec<u64>,
    /// The ways to dispatch: through a pointer (`None`), or through a table. All jumps of one way share a state, so
    /// that the work is not their number times that of their targets.
    ways: Vec<Option<Formula>>,
    way_numbers: HashMap<Option<Formula>, usize>,
    /// At the start of each block, and then for each way.
    states: Vec<Option<State>>,
    pending: BTreeSet<usize>,
    /// Edges out of calls that probably do not return. They only count where nothing else leads.
    doubtful: BTreeMap<usize, State>,
}

impl<'d> Propagation<'d> {
    fn run(
        draft: &'d Draft,
        effects: &'d [Effects],
        tables: &'d mut HashMap<Formula, Option<RawTable>>,
        join: Join,
    ) -> Findings {
        let blocks = draft.block_ranges();
        let (states, pending, doubtful) = (vec![None; blocks.len()], BTreeSet::new(), BTreeMap::new());
        let mut this = Propagation {
            draft,
            effects,
            tables,
            join,
            starts: blocks.iter().map(|block| draft.code.insns[block.start].address).collect(),
            blocks,
            ways: Vec::new(),
            way_numbers: HashMap::default(),
            states,
            pending,
            doubtful,
        };
        for address in draft.function.entries.iter().map(|entry| entry.address) {
            this.flow_to(address, &State::default());
        }
        this.settle();
        for block in 0..this.blocks.len() {
            let is_padding = draft.code.insns[this.blocks[block].clone()].iter().all(Insn::is_padding);
            if this.states[block].is_none() && !is_padding {
                this.merge(block, &State::default());
                this.settle();
            }
        }

        let mut findings = Findings::default();
        for block in 0..this.blocks.len() {
            let Some(mut state) = this.states[block].clone() else { continue };
            for index in this.blocks[block].clone() {
                if draft.code.insns[index].flow == Flow::IndirectJump {
                    findings.jumps.push((index, this.jump_target(index, &state)));
                }
                match state.step(draft, index, &effects[index], join) {
                    Some(Event::Target(formula, load, takers)) => {
                        *findings.takers.entry(formula.table).or_default() |= takers;
                        this.tables.entry(formula).or_insert_with(|| formula.read(draft));
                        findings.additions.insert(index, (formula, load));
                    }
                    Some(Event::Misuse) => findings.misuses_label = true,
                    None => {}
                }
            }
        }
        findings
    }

    fn jump_target(&self, index: usize, state: &State) -> Value {
        match self.effects[index].op {
            Op::JumpTo(register) => state.get(register),
            Op::Fetch => Value::Unknown,
            _ => Value::Computed,
        }
    }

    fn settle(&mut self) {
        loop {
            while let Some(block) = self.pending.pop_first() {
                self.visit(block);
            }
            let Some((block, state)) = self.doubtful.pop_first() else { return };
            if self.states[block].is_none() {
                self.merge(block, &state);
            }
        }
    }

    fn visit(&mut self, block: usize) {
        let draft = self.draft;
        let mut state = self.states[block].clone().expect("pending blocks have been reached");
        let Some(indices) = self.blocks.get(block).cloned() else {
            return self.dispatch(self.ways[block - self.blocks.len()], &state);
        };
        let mut is_doubtful = false;
        for index in indices.clone() {
            let insn = &draft.code.insns[index];
            if insn.flow == Flow::IndirectJump {
                return self.follow_jump(self.jump_target(index, &state), &state);
            }
            state.step(draft, index, &self.effects[index], self.join);
            is_doubtful |= insn.flow == Flow::Trap
                || (insn.flow == Flow::Call && draft.program.seems_not_to_return(insn.target));
            if insn.is_call() {
                let handlers = draft.unwind.iter().flat_map(|unwind| &unwind.handlers);
                for pad in handlers
                    .flat_map(|handlers| handlers.overlapping(insn.range()))
                    .filter_map(|site| site.pad)
                {
                    self.flow_to(pad, &state);
                }
            }
        }
        let last = &draft.code.insns[indices.end - 1];
        if matches!(last.flow, Flow::Jump | Flow::Branch) {
            self.flow_to(last.target, &state);
        }
        match Some(block + 1).filter(|&next| last.continues() && self.starts.get(next) == Some(&last.end())) {
            Some(next) if is_doubtful && last.flow != Flow::Branch && self.join == Join::Hopeful => {
                drop(self.doubtful.insert(next, state))
            }
            Some(next) => self.merge(next, &state),
            None => {}
        }
    }

    fn follow_jump(&mut self, target: Value, state: &State) {
        let way = if let Value::Target(formula) = target { Some(formula) } else { None };
        let number = *self.way_numbers.entry(way).or_insert_with(|| {
            self.ways.push(way);
            self.states.push(None);
            self.states.len() - 1
        });
        self.merge(number, state);
    }

    fn dispatch(&mut self, way: Option<Formula>, state: &State) {
        let draft = self.draft;
        let Some(formula) = way else {
            return draft.labels.iter().for_each(|&label| self.flow_to(label, state));
        };
        let table = self.tables.entry(formula).or_insert_with(|| formula.read(draft));
        let mut targets: Vec<u64> =
            table.iter().flat_map(|table| &table.targets[..table.likely_len]).flatten().copied().collect();
        targets.dedup();
        targets.sort_unstable();
        targets.dedup();
        targets.into_iter().for_each(|target| self.flow_to(target, state));
    }

    fn block_at(&self, address: u64) -> Option<usize> {
        self.starts.binary_search(&address).ok()
    }

    fn flow_to(&mut self, address: u64, state: &State) {
        if let Some(block) = self.block_at(address) {
            self.merge(block, state);
        }
    }

    fn merge(&mut self, block: usize, state: &State) {
        let has_changed = match &mut self.states[block] {
            Some(known) => known.join(state, self.join),
            unreached => unreached.replace(state.clone()).is_none(),
        };
        if has_changed {
            self.pending.insert(block);
        }
    }
}
