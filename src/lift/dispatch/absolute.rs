//! Jumps through `table[index]`, in a file with fixed addresses and no relocations.
//!
//! The table's address is a constant in the jump, or in the load before it. A compiler may fold the lowest case into
//! that constant, so unless a check bounds the index, the constant need not be where the table starts.

use foldhash::{HashMap, HashSet};

use super::candidate::{Candidate, last_to_write};
use crate::arch::{Effects, Flow, Op, Passed, Register, Usage, Width};
use crate::elf::integer;
use crate::lift::Draft;
use crate::lift::table::{LONGEST_COPY, RawTable, constants_from, is_code};

/// How many instructions are searched for a check of the index, or for a use of the target.
const BUDGET: usize = 48;

/// How many words of other data show that a table is over, and is no array of structures.
const MARGIN: usize = 16;

/// One jump through a table.
struct Site {
    jump: usize,
    /// The instruction that reads the table.
    reader: usize,
    /// The register that it loads, unless it is the jump itself.
    target: Option<Register>,
    /// How many entries it can read, if that is proven.
    len: Option<usize>,
    /// Whether its index is unchecked, and was widened with its sign.
    may_be_negative: bool,
}

struct Finder<'d> {
    draft: &'d Draft<'d>,
    effects: &'d [Effects],
    /// By address, the one jump or branch that leads there; `None` if there are several, or a table does.
    sources: HashMap<u64, Option<usize>>,
}

/// `cases` are the addresses that tables are known to lead to.
pub(super) fn candidates(
    draft: &Draft,
    effects: &[Effects],
    jumps: &[usize],
    cases: &HashSet<u64>,
) -> Vec<Candidate> {
    let mut sources: HashMap<u64, Option<usize>> = cases.iter().map(|&case| (case, None)).collect();
    for (index, insn) in draft.code.insns.iter().enumerate().filter(|(_, insn)| insn.is_direct()) {
        sources.entry(insn.target).and_modify(|source| *source = None).or_insert(Some(index));
    }
    let finder = Finder { draft, effects, sources };
    let mut by_table = HashMap::<u64, Vec<Site>>::default();
    for (table, site) in jumps.iter().filter_map(|&jump| finder.site(jump)) {
        by_table.entry(table).or_default().push(site);
    }
    by_table.iter().filter_map(|(&table, sites)| finder.candidate(table, sites)).collect()
}

impl Finder<'_> {
    fn site(&self, jump: usize) -> Option<(u64, Site)> {
        let Finder { draft, effects, .. } = *self;
        let (reader, target) = match effects[jump].op {
            Op::JumpTo(register) => (last_to_write(draft, effects, jump, register)?, Some(register)),
            _ => (jump, None),
        };
        if let Some(register) = target {
            let is_unseen = effects[reader + 1..jump].iter().all(|effects| !effects.reads.contains(register));
            (is_unseen && matches!(effects[reader].op, Op::Load { width: Width::WORD, .. })).then_some(())?;
        }
        let insn = &draft.code.insns[reader];
        let memory = draft.program.arch.traffic(draft.program.image.bytes_in(insn.range())).reads?;
        let operand = draft.code.operands[draft.code.operands_of(insn.address)].first()?;
        let index = memory.index.filter(|_| memory.base.is_none() && operand.usage == Usage::Guess)?;
        let largest = draft.program.arch.largest_index(&mut self.path_to(reader), index);
        let len =
            largest.filter(|&largest| largest < LONGEST_COPY as u64).map(|largest| largest as usize + 1);
        let is_signed = |writer: usize| matches!(effects[writer].op, Op::Load { width, .. } | Op::Move { width, .. } if width.signed);
        let may_be_negative =
            len.is_none() && last_to_write(draft, effects, reader, index).is_some_and(is_signed);
        Some((operand.target, Site { jump, reader, target, len, may_be_negative }))
    }

    /// The instructions before one, from the last back, for as long as there is no other way.
    fn path_to(&self, index: usize) -> impl Iterator<Item = Passed<'_>> {
        let Draft { code, program, .. } = self.draft;
        let before = move |&(index, _): &(usize, bool)| {
            let address = code.insns[index].address;
            let is_named = program.entry_at(address).is_some() || self.draft.pads.contains(&address);
            let real =
                code.insns[..index].iter().rposition(|insn| insn.flow != Flow::Nop).filter(|_| !is_named)?;
            let is_aligned_into =
                code.insns[real + 1..index].iter().any(|nop| self.sources.contains_key(&nop.address));
            match (self.sources.get(&address), code.insns[real].continues() || is_aligned_into) {
                (None, true) => Some((index - 1, false)),
                (Some(&source), false) => Some((source?, true)),
                _ => None,
            }
        };
        let steps = std::iter::successors(Some((index, false)), before).skip(1).take(BUDGET);
        steps.map(|(index, is_taken)| Passed {
            bytes: program.image.bytes_in(code.insns[index].range()),
            is_taken,
        })
    }

    fn candidate(&self, address: u64, sites: &[Site]) -> Option<Candidate> {
        let words =
            || constants_from(self.draft.program, address).chunks_exact(8).map(|word| integer(word, false));
        let proven = sites.iter().try_fold(0, |longest: usize, site| Some(longest.max(site.len?)));
        let known = sites.iter().filter_map(|site| site.len).max();
        let shows_start = known.is_some() && !sites.iter().any(|site| site.may_be_negative);
        let len = match proven {
            Some(len) => len,
            None if shows_start || self.plainly_starts_at(address) => {
                self.likely_len(words())?.max(known.unwrap_or(0))
            }
            None => return None,
        };
        // gcc leaves the tables of switches that it removed. The verifier cannot tell those from more entries.
        let program = self.draft.program;
        let unnamed = words().take(((program.next_anchor(address) - address) / 8) as usize).skip(len);
        let copied = len + unnamed.take_while(|&word| is_code(program, word)).take(LONGEST_COPY).count();
        let mut table = RawTable::copy(self.draft, address, 0, words().take(copied).collect(), len)?;
        // A case that looks at the label that it was reached by must get the old one.
        let registers: HashSet<u8> = sites.iter().filter_map(|site| Some(site.target?.0)).collect();
        for case in &mut table.targets {
            case.take_if(|&mut case| {
                registers.iter().any(|&register| self.is_read_at(case, Register(register)))
            });
        }
        let (jumps, loads) = sites.iter().map(|site| (site.jump, site.reader)).unzip();
        Some(Candidate { table, jumps, loads, edits: Vec::new() })
    }

    /// Whether a word is other data, or an entry in another function's table.
    fn is_foreign(&self, word: u64) -> bool {
        let program = self.draft.program;
        let has_own_table =
            program.function_at(word).is_some_and(|id| id != self.draft.id && program.jumps_indirectly(id));
        word != 0 && (has_own_table || !is_code(program, word))
    }

    fn plainly_starts_at(&self, address: u64) -> bool {
        let word_at = |address| self.draft.program.image.integer_at(address, 8, false).unwrap_or(0);
        let before = word_at(address.wrapping_sub(8));
        // A sparse table has zeros between its entries.
        let earlier = (1..LONGEST_COPY as u64).map(|back| word_at(address.wrapping_sub(8 * back)));
        let mut earlier = earlier.filter(|&word| word != 0).take(MARGIN);
        (before == 0 || self.is_foreign(before))
            && self.draft.function.contains(word_at(address))
            && !earlier.any(|word| self.draft.function.contains(word))
    }

    /// With no bound, the copy runs on through all of the function's tables, which lie side by side.
    fn likely_len(&self, words: impl Iterator<Item = u64>) -> Option<usize> {
        let (mut len, mut foreign) = (0, 0);
        for (index, word) in words.take(LONGEST_COPY).enumerate() {
            foreign += usize::from(self.is_foreign(word));
            if foreign > MARGIN {
                return Some(len);
            } else if self.draft.function.contains(word) {
                (len, foreign) = (index + 1, 0);
            } else if foreign == 0 {
                len = index + 1;
            }
        }
        Some(len).filter(|&len| len < LONGEST_COPY)
    }

    /// Whether the code at `address` is seen to use the value of a register.
    fn is_read_at(&self, address: u64, register: Register) -> bool {
        let code = &self.draft.code;
        let mut pending = Vec::from_iter(code.index_of(address));
        for _ in 0..BUDGET {
            let Some(index) = pending.pop() else { break };
            let (insn, effects) = (&code.insns[index], &self.effects[index]);
            if effects.reads.contains(register) {
                return true;
            }
            if effects.clobbers.contains(register) || insn.is_call() {
                continue;
            }
            pending.extend(code.index_of(insn.target).filter(|_| insn.is_direct()));
            pending.extend(code.index_of(insn.end()).filter(|_| insn.continues()));
        }
        false
    }
}
