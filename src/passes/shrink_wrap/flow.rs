//! How often each block of a fast path would run, and which blocks are worth having.
//!
//! The profile counts a block however control came to it. So each branch is taken to go its usual way, whatever came
//! before.

use super::region::{Action, Region, Way};
use super::{INSTRUCTION, SIDE_EXIT_SIZE};
use crate::ir::{BlockId, Graph};
use crate::passes::Price;

/// Keeps a loop that the profile never saw end from making the equations singular.
const DAMPING: f64 = 0.99999;

/// For each block of a region, how often it runs, and how often it takes each way.
pub struct Runs(pub Vec<(f64, Vec<f64>)>);

/// Drops the blocks through which too few runs get to the end.
pub fn prune(graph: &Graph, mut region: Region, entered: u64, price: Price) -> Option<(Region, Runs)> {
    loop {
        let chances: Vec<Vec<f64>> = region.blocks.iter().map(|block| chances(graph, block.id)).collect();
        let size = region.blocks.len();
        let (mut onward, mut leaving) = (vec![vec![0.0; size]; size], vec![0.0; size]);
        for (from, block) in region.blocks.iter().enumerate() {
            leaving[from] = f64::from(block.ways.is_empty());
            for (way, chance) in block.ways.iter().zip(&chances[from]) {
                match *way {
                    Way::Within(to) => onward[from][to] += DAMPING * chance,
                    Way::TailCall(_) => leaving[from] += chance,
                    Way::SideExit(_) => {}
                }
            }
        }
        let entering = (0..size).map(|index| if index == 0 { entered as f64 } else { 0.0 }).collect();
        let runs = solve(|to, from| onward[from][to], entering);
        let finishing = solve(|from, to| onward[from][to], leaving);

        // The prologue and the epilogue, which is what a run saves at most, and the call if it is inlined.
        let is_overhead =
            |action: &Action| matches!(action, Action::Save(_) | Action::Restore(_) | Action::Reshape);
        let at_stake = 2 + region.lines().filter(|line| is_overhead(&line.action)).count().min(14);
        let is_wasted = |index: usize| {
            let finished = runs[index].min(entered as f64) * finishing[index];
            let cost = graph.size_of(&graph[region.blocks[index].id]).saturating_sub(SIDE_EXIT_SIZE);
            price.profit(INSTRUCTION * at_stake as f64 * finished, cost as f64) < 0.0
        };
        let wasted: Vec<_> =
            (0..size).filter(|&index| is_wasted(index)).map(|index| region.blocks[index].id).collect();
        if wasted.is_empty() {
            let taken = |(runs, chances): (f64, Vec<f64>)| {
                (runs, chances.iter().map(|chance| runs * chance).collect())
            };
            return Some((region, Runs(runs.into_iter().zip(chances).map(taken).collect())));
        }
        region = region.without(|block| wasted.contains(&block.id))?;
    }
}

fn chances(graph: &Graph, id: BlockId) -> Vec<f64> {
    let counts = || graph[id].exit.edges().map(|edge| edge.count as f64);
    let (total, ways) = (counts().sum::<f64>(), counts().count() as f64);
    counts().map(|count| if total > 0.0 { count / total } else { 1.0 / ways }).collect()
}

/// The `x` for which each `x[row]` is `constants[row]` plus the sum of `factor(row, column) * x[column]`.
fn solve(factor: impl Fn(usize, usize) -> f64, constants: Vec<f64>) -> Vec<f64> {
    let size = constants.len();
    let equation = |(row, constant)| {
        (0..size).map(|column| f64::from(row == column) - factor(row, column)).chain([constant]).collect()
    };
    let mut rows: Vec<Vec<f64>> = constants.into_iter().enumerate().map(equation).collect();
    for index in 0..size {
        let pivot = std::mem::take(&mut rows[index]);
        for row in rows.iter_mut().filter(|row| row.get(index).is_some_and(|&value| value != 0.0)) {
            let ratio = row[index] / pivot[index];
            row.iter_mut().zip(&pivot).for_each(|(value, known)| *value -= ratio * known);
        }
        rows[index] = pivot;
    }
    rows.iter().enumerate().map(|(index, row)| (row[size] / row[index]).max(0.0)).collect()
}
