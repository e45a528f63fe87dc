//! One function of a profile: its counts by offset, beside its instructions if the binary is at hand.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::profile::Binary;
use crate::profile::model::{Location, Profile};
use crate::profile::names::readable;

#[derive(Default)]
struct Line {
    /// How often control arrived here by an edge or a call, or how often it was sampled.
    count: u64,
    instruction: String,
    /// Where control went from here.
    departures: Vec<String>,
}

pub fn of(profile: &Profile, function: u32, binary: Option<&Binary>) -> Result<String> {
    let mut lines: BTreeMap<u32, Line> = BTreeMap::new();
    // A binary with only BOLT's note no longer has the code that the offsets speak of.
    if let Some(binary) = binary.filter(|binary| binary.translation.is_empty()) {
        let instructions = disassemble(profile, function, binary)?.into_iter();
        lines.extend(
            instructions.map(|(offset, instruction)| (offset, Line { instruction, ..Line::default() })),
        );
    }
    let samples = profile.samples_in(function).iter().map(|sample| (sample.at, sample.count));
    let arrivals = profile.branches.iter().map(|branch| (branch.to, branch.count));
    for (at, count) in samples.chain(arrivals).filter(|(at, _)| at.function == function) {
        let line = lines.entry(at.offset).or_default();
        line.count = line.count.saturating_add(count);
    }
    let name =
        |location: Location| profile.functions.get(location.function as usize).map(|it| readable(&it.name));
    for branch in profile.branches_from(function) {
        let target = match name(branch.to) {
            None => "elsewhere".into(),
            Some(_) if branch.is_local() => format!("{:x}", branch.to.offset),
            Some(name) if branch.to.offset == 0 => name,
            Some(name) => format!("{name}+{:x}", branch.to.offset),
        };
        lines.entry(branch.from.offset).or_default().departures.push(format!("{} to {target}", branch.count));
    }

    let mut text = format!("{}:\n", readable(&profile.functions[function as usize].name));
    let width = if lines.values().all(|line| line.instruction.is_empty()) { 0 } else { 40 };
    for (offset, Line { count, instruction, departures }) in lines {
        let count = if count == 0 { String::new() } else { count.to_string() };
        text +=
            format!("{count:>14} {offset:>6x}  {instruction:width$}  {}", departures.join(", ")).trim_end();
        text.push('\n');
    }
    Ok(text)
}

/// Each instruction's offset and text.
fn disassemble(profile: &Profile, function: u32, binary: &Binary) -> Result<Vec<(u32, String)>> {
    let function = &profile.functions[function as usize];
    let (name, path) = (readable(&function.name), binary.path.display());
    let routine = binary.names.find(&function.name).and_then(|address| binary.names.routine_at(address));
    let sketch = binary.sketch(routine.with_context(|| format!("{path} has no function called {name}"))?, []);
    let is_same = |shape: &crate::profile::model::Shape| shape.size == 0 || shape.hash == sketch.shape.hash;
    ensure!(
        function.shape.as_ref().is_none_or(is_same),
        "{name} has changed in {path} since it was profiled"
    );

    let disassembler = crate::arch::disassembler(&binary.image)?;
    let text_of = |insn: &crate::arch::Insn| {
        let offset = sketch.offset_of(insn.address);
        let bytes = binary.code_from(insn.address).get(..insn.len.into()).unwrap_or_default();
        let decoded = disassembler.disasm_all(bytes, offset.into()).ok();
        let parts: Vec<String> = decoded
            .iter()
            .flat_map(|decoded| decoded.iter())
            .map(|part| {
                let callee =
                    binary.callee_of(insn).filter(|_| insn.is_direct() && !sketch.is_local_jump(insn));
                let operands = callee.map(|callee| readable(binary.names.routines[callee].name));
                format!(
                    "{} {}",
                    part.mnemonic().unwrap_or(""),
                    operands.as_deref().or(part.op_str()).unwrap_or("")
                )
            })
            .collect();
        (offset, if parts.is_empty() { "(unknown)".into() } else { parts.join("; ") })
    };
    Ok(sketch.insns.iter().map(text_of).collect())
}
