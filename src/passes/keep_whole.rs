//! Leaves a small cold part at the end of its hot part, where conditional branches are short.
//!
//! There, each way into a cold part leaves a jump behind in the hot one. Together with the part's unwind entry, those
//! add more to the file than most cold parts take out of the hot code.

use crate::ir::{Arrangement, Graph};
use crate::program::Program;

/// Less hot code than this grows a file by too little to matter.
const LEAST_HOT_SIZE: u64 = 64 << 10;

/// In bytes. The first is an average, with the entry in the search table.
const UNWIND_ENTRY: u64 = 64;
const JUMP: u64 = 4;

/// `hot_size` is that of all functions that ran.
pub fn run(program: &Program, hot_size: u64, graph: &Graph, Arrangement { hot, cold }: &mut Arrangement) {
    if !program.arch.facts().has_short_branches() || hot_size < LEAST_HOT_SIZE {
        return;
    }
    let mut is_cold = vec![false; graph.blocks.len()];
    cold.iter().for_each(|id| is_cold[id.index()] = true);
    let successors =
        hot.iter().flat_map(|&id| graph[id].exit.direct_edges()).filter_map(|edge| edge.to.block());
    let jumps = JUMP * successors.filter(|id| is_cold[id.index()]).count() as u64;
    let size: u64 = cold.iter().map(|&id| graph.size_of(&graph[id])).sum();
    if size.saturating_sub(jumps) < 2 * (UNWIND_ENTRY + jumps) {
        hot.append(cold);
    }
}
