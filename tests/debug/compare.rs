//! Compares what two files say about each instruction, without hotlink's map between their addresses.
//!
//! An instruction is known by its text without numbers, and described by its inline stack and by all the
//! scopes, locations and call sites that cover it. Each of the plain link's must be found again, as often.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use crate::build::llvm;
use crate::cover::Cover;
use crate::support::{Run, text};

/// What a rewrite may drop, add or replace: jumps, padding, and the parts of a pc-relative address or a dispatch.
const NOT_COPIED: &str = r"^(j[a-z]*|b|b\..*|b(eq|ne|lt|ge|gt|le)[uz]?|[ct]bn?z|.*nop.*|xchgw %ax, %ax|int3|udf|unimp|ud2|brk|ebreak|auipc|adrp?|<unknown>)( |$)|^ldr[bh] w\d+, \[x\d+, [wx]|^add x\d+, x\d+, (w\d+, sxt[bh]|x\d+, lsl)";

pub fn check(plain: &Path, rewritten: &Path) -> Result<()> {
    let context = || rewritten.display().to_string();
    let (before, after) = (describe(plain)?, describe(rewritten).with_context(context)?);
    let is_described = |(description, _): &&(String, u64)| !description.contains("??:0");
    let old_end = before.iter().map(|(_, address)| *address).max().unwrap_or(0);
    let moved = after.iter().filter(is_described).filter(|(_, address)| *address > old_end).count();
    ensure!(moved > 10, "{}: only {moved} moved instructions have a line", context());

    let mut counts = HashMap::<&str, i32>::new();
    after.iter().for_each(|(description, _)| *counts.entry(description).or_default() += 1);
    let lost: Vec<_> = (before.iter().filter(is_described))
        .filter(|(description, _)| {
            *counts.entry(description).and_modify(|count| *count -= 1).or_insert(-1) < 0
        })
        .collect();
    ensure!(
        lost.is_empty(),
        "{}: {} of {} differ: {:x?}",
        context(),
        lost.len(),
        before.len(),
        &lost[..lost.len().min(3)]
    );
    check_entries(plain, rewritten)
}

/// Checks what holds whatever became of the code: no entry is lost or names another than before, and
/// `llvm-dwarfdump --verify` finds nothing new.
pub fn check_entries(plain: &Path, rewritten: &Path) -> Result<()> {
    let context = || rewritten.display().to_string();
    let (before, after) = (Cover::of(plain)?.entries, Cover::of(rewritten).with_context(context)?.entries);
    let lost = before.iter().find(|&(entry, count)| after.get(entry) < Some(count));
    ensure!(lost.is_none(), "{}: lost {lost:?}", context());

    let (known, found) = (errors(plain)?, errors(rewritten)?);
    for (error, count) in &found {
        // An expression that LLVM cannot read counts once for each piece of its range.
        let count = if error.contains("invalid DWARF expression") || error.contains("not supported") {
            &1
        } else {
            count
        };
        ensure!(known.get(error) >= Some(count), "{}: {count} times {error}", context());
    }
    Ok(())
}

/// How often `llvm-dwarfdump --verify` finds each kind of fault.
fn errors(file: &Path) -> Result<HashMap<String, usize>> {
    // The verifier loops for ever on a call site in an inner scope, so it sees those under another tag.
    let (mut bytes, copy) = (fs::read(file)?, file.with_extension("retagged"));
    let table = crate::damage::extent(&bytes, ".debug_abbrev")?;
    let call_site =
        regex::bytes::Regex::new(r"(?-u)\x48[\x00\x01][\x7d\x7f\x81-\x83]|\x89\x82\x01[\x00\x01]")?;
    for offset in call_site.find_iter(&bytes[table.clone()]).map(|tag| tag.start()).collect::<Vec<_>>() {
        bytes[table.start + offset] += 0x10;
    }
    fs::write(&copy, bytes)?;
    let ended = llvm("dwarfdump").arg("--verify").arg(copy).output()?;
    let printed = text(&ended.stdout) + &text(&ended.stderr);
    ensure!(printed.contains("No errors.") || printed.contains("Errors detected."), "{printed}");
    let numbers = Regex::new(r"0x[0-9a-f]+|\d+")?;
    let mut errors = HashMap::new();
    for line in printed.lines().filter(|line| line.starts_with("error:") || line.starts_with("warning:")) {
        *errors.entry(numbers.replace_all(line, "N").into_owned()).or_default() += 1;
    }
    Ok(errors)
}

/// Each copied instruction's description and address.
pub fn describe(file: &Path) -> Result<Vec<(String, u64)>> {
    let listing = llvm("objdump").args(["-d", "--no-show-raw-insn"]).arg(file).succeed()?;
    let (not_copied, numbers) =
        (Regex::new(NOT_COPIED)?, Regex::new(r"<.*|(# |//).*|(, )?[#$]?-?0x[0-9a-f]+")?);
    let parse = |line: &str| {
        let (address, instruction) = line.trim_start().split_once(':')?;
        Some((u64::from_str_radix(address, 16).ok()?, instruction.trim().replace('\t', " ")))
    };
    let mut all: Vec<(u64, String)> = listing.lines().filter_map(parse).collect();
    all.push((u64::MAX, String::new()));
    let copied: Vec<_> = all.windows(2).filter(|pair| !not_copied.is_match(&pair[0].1)).collect();

    let questions = file.with_extension("addresses");
    fs::write(&questions, copied.iter().map(|pair| format!("{:#x}\n", pair[0].0)).collect::<String>())?;
    let mut symbolizer = llvm("symbolizer");
    // Linkage names would come from the symbol table, which has NAME.cold.
    symbolizer.arg("--functions=short").arg("--obj").arg(file).stdin(File::open(&questions)?);
    let answers = symbolizer.succeed()?;
    ensure!(answers.split_terminator("\n\n").count() == copied.len());

    let cover = Cover::of(file)?;
    let describe = |(pair, stack): (&[(u64, String)], &str)| {
        let (start, instruction) = &pair[0];
        // A debugger looks a caller's frame up by the last byte of the call.
        let is_call = instruction.starts_with("call") || instruction.starts_with("bl");
        let covers = (cover.at(*start), is_call.then(|| cover.at(pair[1].0 - 1)));
        let shape = numbers.replace_all(instruction, "").replace("mv ", "addi ").replace(", (", "(");
        (format!("{} {covers:x?} {stack}", shape.trim()), *start)
    };
    Ok(copied.into_iter().zip(answers.split("\n\n")).map(describe).collect())
}
