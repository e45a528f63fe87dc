//! BOLT's YAML profiles.
//!
//! They count blocks, not offsets, and number them in a way that only BOLT can repeat. But each block's hash
//! holds the low 16 bits of its offset, and that is how they enter the model.

use std::collections::BTreeMap;
use std::fmt::Write;

use foldhash::HashMap;
use serde::Deserialize;

use super::{Fault, holds_samples};
use crate::profile::model::{self, BlockShape, Branch, Location, Profile, Sample, Shape, total};

#[derive(Deserialize)]
struct Document {
    header: Header,
    #[serde(default)]
    functions: Vec<Function>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Header {
    profile_version: u32,
    #[serde(default)]
    profile_origin: String,
    #[serde(default)]
    profile_events: String,
    dfs_order: Option<bool>,
}

const ORIGIN: &str = "hotlink";

impl Header {
    /// BOLT reads `events` as samples, but writes a thousand times as much, for some events per instruction.
    fn samples(&self, block: &Block) -> u64 {
        if self.profile_origin == ORIGIN {
            return block.events;
        }
        let per_instruction =
            ["cycles", "instructions"].iter().any(|event| self.profile_events.contains(event));
        block
            .events
            .saturating_mul(if per_instruction { block.insns.max(1).into() } else { 1 })
            .div_ceil(1000)
    }
}

#[derive(Deserialize)]
struct Function {
    name: String,
    fid: u32,
    hash: u64,
    exec: u64,
    nblocks: u32,
    #[serde(default)]
    blocks: Vec<Block>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Block {
    bid: u32,
    insns: u32,
    hash: u64,
    events: u64,
    calls: Vec<Call>,
    succ: Vec<Successor>,
}

#[derive(Deserialize)]
struct Call {
    off: u32,
    fid: u32,
    /// Numbers the callee's secondary entries.
    #[serde(default)]
    disc: u32,
    cnt: u64,
    #[serde(default)]
    mis: u64,
}

#[derive(Deserialize)]
struct Successor {
    bid: u32,
    cnt: u64,
    #[serde(default)]
    mis: u64,
}

pub fn read(text: &[u8]) -> Result<Profile, Fault> {
    let Document { header, mut functions } = parse(text)?;
    if header.profile_version != 1 {
        return Err(Fault::new(format!("profile-version is {}; hotlink reads 1", header.profile_version)));
    }
    // BOLT makes blocks without a hash out of faulty address translation entries. They cannot be placed.
    let had_blocks = functions.iter().any(|function| !function.blocks.is_empty());
    functions.iter_mut().for_each(|function| function.blocks.retain(|block| block.hash != 0));
    if had_blocks && functions.iter().all(|function| function.blocks.is_empty()) {
        return Err(Fault::new("no block has a hash; write the profile with BOLT 17 or later"));
    }

    let events = header.profile_events.split(',').filter(|event| !event.is_empty()).map(String::from);
    let mut profile = Profile { events: events.collect(), coarse_sources: true, ..Profile::default() };
    let numbers: HashMap<u32, u32> = functions.iter().map(|function| function.fid).zip(0..).collect();
    for function in &mut functions {
        function.blocks.sort_by_key(|block| block.bid);
        add_function(&mut profile, function, &header, &numbers);
    }
    if !profile.samples.is_empty() {
        // In sample mode, any other count is BOLT's own estimate.
        profile.branches.clear();
        return Ok(Profile::sum(vec![profile]));
    }
    for ((function, number), called) in functions.iter().zip(0..).zip(profile.entry_counts()) {
        let (from, to) = (Location::OUTSIDE, Location { function: number, offset: 0 });
        profile.branches.push(Branch {
            from,
            to,
            count: function.exec.saturating_sub(called),
            mispredicted: 0,
        });
    }
    Ok(Profile::sum(vec![profile]))
}

fn parse(text: &[u8]) -> Result<Document, Fault> {
    // The default budget suits configuration files. Aliases stay limited, so memory follows the file's size,
    // and so does nesting, which takes stack.
    let budget = serde_saphyr::budget! {
        max_depth: 16,
        max_events: usize::MAX,
        max_nodes: usize::MAX,
        max_total_scalar_bytes: usize::MAX,
        max_reader_input_bytes: None,
    };
    let options = serde_saphyr::options! { budget: budget, with_snippet: false };
    serde_saphyr::from_slice_with_options(text, options).map_err(|error| Fault {
        line: error.location().map(|at| at.line() as usize),
        cause: error.to_string(),
    })
}

fn add_function(profile: &mut Profile, function: &Function, header: &Header, numbers: &HashMap<u32, u32>) {
    let mut blocks: Vec<BlockShape> = Vec::new();
    for block in &function.blocks {
        let mut shape =
            BlockShape { instructions: block.insns, ..BlockShape::unpacked(block.bid, block.hash) };
        if let Some(previous) = blocks.last().filter(|_| header.dfs_order == Some(false)) {
            let distance = (shape.offset as u16).wrapping_sub(previous.offset as u16);
            shape.offset = previous.offset.saturating_add(distance.into());
        }
        blocks.push(shape);
    }

    let number = profile.functions.len() as u32;
    let at = |offset| Location { function: number, offset };
    for (block, shape) in function.blocks.iter().zip(&blocks) {
        profile.samples.extend(
            (block.events > 0).then(|| Sample { at: at(shape.offset), count: header.samples(block) }),
        );
        for call in &block.calls {
            let callee = numbers.get(&call.fid).filter(|_| call.fid != 0 && call.disc == 0);
            let to = callee.map_or(Location::OUTSIDE, |&function| Location { function, offset: 0 });
            let from = at(shape.offset.saturating_add(call.off));
            profile.branches.push(Branch { from, to, count: call.cnt, mispredicted: call.mis });
        }
        // The faulty entries also make false edges to block 0, which would pass for calls.
        for edge in block.succ.iter().filter(|edge| edge.bid != 0) {
            let target = blocks.binary_search_by_key(&edge.bid, |block| block.index);
            let to = target.map_or(Location::OUTSIDE, |target| at(blocks[target].offset));
            profile.branches.push(Branch {
                from: at(shape.offset),
                to,
                count: edge.cnt,
                mispredicted: edge.mis,
            });
        }
    }

    blocks.sort_by_key(|block| block.offset);
    // The suffix counts the function's aliases.
    let name = function.name.rsplit_once("(*").map_or(&function.name[..], |(name, _)| name);
    let shape = Shape { hash: function.hash, size: 0, block_count: function.nblocks, blocks };
    profile.functions.push(model::Function { name: name.as_bytes().into(), shape: Some(shape) });
}

pub fn write(profile: &Profile) -> Result<Vec<u8>, Fault> {
    if profile.functions.iter().all(|function| function.shape.is_none()) {
        return Err(Fault::new(
            "YAML needs block hashes, which the inputs lack; name the program with --binary",
        ));
    }
    let mut text = String::new();
    write_document(&mut text, profile, holds_samples(profile)?).map_err(Fault::new)?;
    Ok(text.into_bytes())
}

fn write_document(text: &mut String, profile: &Profile, sampled: bool) -> std::fmt::Result {
    let events = Vec::from_iter(profile.events.iter().map(String::as_str)).join(",");
    writeln!(text, "---\nheader:\n  profile-version: 1\n  binary-name: ''")?;
    writeln!(text, "  profile-flags: [ {} ]", if sampled { "sample" } else { "lbr" })?;
    writeln!(text, "  profile-origin: {ORIGIN}\n  profile-events: {}", quoted(events.as_bytes()))?;
    writeln!(text, "  dfs-order: false\n  hash-func: xxh3\nfunctions:")?;
    let entry_counts = profile.entry_counts();
    for (number, function) in (0..).zip(&profile.functions) {
        let Some(shape) = &function.shape else { continue };
        let blocks = blocks_of(profile, number, shape);
        let entered = match blocks.get(&0) {
            Some(entry) if sampled => entry.events,
            _ => entry_counts[number as usize],
        };
        writeln!(text, "  - name: {}\n    fid: {}", quoted(&function.name), number + 1)?;
        writeln!(
            text,
            "    hash: {:#X}\n    exec: {entered}\n    nblocks: {}",
            shape.hash, shape.block_count
        )?;
        writeln!(text, "    blocks:{}", if blocks.is_empty() { " []" } else { "" })?;
        for block in blocks.values() {
            write_block(text, block, (block.bid == 0 && !sampled).then_some(entered))?;
        }
    }
    writeln!(text, "...")
}

/// The entry and the blocks that ran, by number.
fn blocks_of(profile: &Profile, function: u32, shape: &Shape) -> BTreeMap<u32, Block> {
    fn listed<'a>(blocks: &'a mut BTreeMap<u32, Block>, shape: &BlockShape) -> &'a mut Block {
        let (bid, insns, hash) = (shape.index, shape.instructions, shape.packed());
        blocks.entry(bid).or_insert_with(|| Block { bid, insns, hash, ..Block::default() })
    }
    let holding = |offset| shape.block_at(offset).map(|index| &shape.blocks[index]);
    let mut blocks = BTreeMap::new();
    if let Some(entry) = holding(0) {
        listed(&mut blocks, entry);
    }
    for sample in profile.samples_in(function) {
        if let Some(block) = holding(sample.at.offset).map(|block| listed(&mut blocks, block)) {
            block.events = block.events.saturating_add(sample.count);
        }
    }
    for branch in profile.branches_from(function) {
        let Some(source) = holding(branch.from.offset) else { continue };
        let (cnt, mis) = (branch.count, branch.mispredicted);
        if !branch.is_local() {
            let fid = if branch.to.offset == 0 { branch.to.function.wrapping_add(1) } else { 0 };
            let off = branch.from.offset - source.offset;
            listed(&mut blocks, source).calls.push(Call { off, fid, disc: 0, cnt, mis });
        } else if let Some(target) =
            holding(branch.to.offset).filter(|block| block.offset == branch.to.offset)
        {
            listed(&mut blocks, target);
            listed(&mut blocks, source).succ.push(Successor { bid: target.index, cnt, mis });
        }
    }
    blocks
}

fn write_block(text: &mut String, block: &Block, entered: Option<u64>) -> std::fmt::Result {
    let field = |name: &str, value: u64| if value > 0 { format!(", {name}: {value}") } else { String::new() };
    let list = |name: &str, items: Vec<String>| {
        if items.is_empty() { String::new() } else { format!(", {name}: [ {} ]", items.join(", ")) }
    };
    let calls = block.calls.iter().map(|Call { off, fid, cnt, mis, .. }| {
        format!("{{ off: {off:#X}, fid: {fid}, cnt: {cnt}{} }}", field("mis", *mis))
    });
    let successors = block
        .succ
        .iter()
        .map(|Successor { bid, cnt, mis }| format!("{{ bid: {bid}, cnt: {cnt}{} }}", field("mis", *mis)));
    let Block { bid, insns, hash, events, .. } = block;
    let counts = field("exec", total(entered)) + &field("events", *events);
    let edges = list("calls", calls.collect()) + &list("succ", successors.collect());
    writeln!(text, "      - {{ bid: {bid}, insns: {insns}, hash: {hash:#X}{counts}{edges} }}")
}

/// A JSON string is a YAML string.
fn quoted(name: &[u8]) -> serde_json::Value {
    String::from_utf8_lossy(name).into()
}
