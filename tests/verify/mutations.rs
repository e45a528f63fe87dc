//! Damages a correct output in many small ways. The verifier must catch each one.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gimli::{Reader, UnwindSection};

use crate::generated::Program;
use crate::generator::{self, GAPS, REACHES, Random};
use crate::listing::{Line, Listing, number};
use crate::support::{self, HOTLINK, Host, Run};

/// New bytes for an address.
type Mutation = (u64, Vec<u8>);

/// How many of each kind are tried.
const SAMPLE: usize = 12;

struct Subject<'a> {
    before: Listing<'a>,
    after: Listing<'a>,
}

fn bytes<'a>(listing: &Listing<'a>, address: u64, len: usize) -> &'a [u8] {
    &listing.file.data()[listing.offset(address)..][..len]
}

impl Subject<'_> {
    /// Each flip of one bit that turns an instruction into another of the same length, as `wanted`.
    fn flips(&self, wanted: impl Fn(&Line, &Line) -> bool) -> Vec<Mutation> {
        let mut found = Vec::new();
        for (&address, line) in self.after.lines.iter().filter(|(_, line)| !line.is_padding()) {
            for bit in 0..8 * line.len {
                let mut flipped = bytes(&self.after, address, line.len).to_vec();
                flipped[bit / 8] ^= 1 << (bit % 8);
                let other = self
                    .after
                    .decode(&flipped, address)
                    .filter(|other| other.len == line.len && other != line);
                found.extend(other.filter(|other| wanted(line, other)).map(|_| (address, flipped)));
            }
        }
        found
    }

    /// Flips that lead to another real instruction, so that nothing but its meaning gives them away.
    fn targets(&self, kind: fn(&Line) -> bool) -> Vec<Mutation> {
        let real = |line: &Line| {
            let first = self.after.lines.get(&line.target?)?;
            Some(first).filter(|first| !first.is_jump() && !first.is_padding() && first.mnemonic != "auipc")
        };
        self.flips(|old, new| {
            kind(old)
                && kind(new)
                && real(old).zip(real(new)).is_some_and(|(old, new)| old.mnemonic != new.mnemonic)
        })
    }

    fn displacements(&self) -> Vec<Mutation> {
        let is_relative = |line: &Line| {
            line.operands.contains("rip") || ["adr", "adrp", "auipc"].contains(&&*line.mnemonic)
        };
        let result = |line: &Line| {
            line.operands.split(',').next().filter(|first| !first.contains("rip")).map(String::from)
        };
        self.flips(|old, new| is_relative(old) && old.mnemonic == new.mnemonic && result(old) == result(new))
    }

    /// The words of a section that the rewrite changed.
    fn changed(&self, section: &str, size: usize) -> Vec<u64> {
        let all = self
            .after
            .section(section)
            .step_by(size)
            .filter(|site| site + size as u64 <= self.after.section(section).end);
        all.filter(|&site| bytes(&self.before, site, size) != bytes(&self.after, site, size)).collect()
    }

    /// Gives each of `sites` the next one's value.
    fn swaps(&self, sites: &[u64], size: usize) -> Vec<Mutation> {
        let pairs = sites.windows(2).map(|pair| (pair[0], bytes(&self.after, pair[1], size).to_vec()));
        pairs.filter(|(site, value)| bytes(&self.after, *site, size) != value).collect()
    }

    fn table_entries(&self) -> Vec<Mutation> {
        // A copied table may have spare entries at its end, so only the first few are used.
        let (mut pages, mut copied) = (HashMap::new(), Vec::new());
        for line in self.after.lines.values() {
            match (&*line.mnemonic, &line.operands.split(", ").collect::<Vec<_>>()[..]) {
                ("adrp", &[register, page]) => drop(pages.insert(register, number(page))),
                ("add", &[_, register, low]) => copied
                    .extend(pages.remove(register).flatten().zip(number(low)).map(|(page, low)| page + low)),
                _ => {}
            }
        }
        // Elsewhere tables are copied only without relocations, and the first is at the start.
        copied.push(self.after.section(".rodata.hotlink").start);
        copied.retain(|table| self.after.section(".rodata.hotlink").contains(table));
        let entries = if copied.len() > 1 { 4 } else { 5 };
        let copies = copied
            .into_iter()
            .flat_map(|table| self.swaps(&[0, 4, 8, 12, 16].map(|offset| table + offset)[..entries], 4));
        let in_place = self.changed(".rodata", 4);
        let stale = in_place.iter().map(|&site| (site, bytes(&self.before, site, 4).to_vec()));
        copies.chain(self.swaps(&in_place, 4)).chain(stale).collect()
    }

    fn other_data(&self) -> Vec<Mutation> {
        let sites = [".rodata", ".data", ".dynstr", ".gcc_except_table"]
            .into_iter()
            .flat_map(|name| self.after.section(name));
        sites.map(|site| (site, vec![bytes(&self.after, site, 1)[0] ^ 0x10])).collect()
    }

    fn old_code(&self) -> Vec<Mutation> {
        let real = self.before.lines.iter().filter(|(_, line)| !line.is_padding() && line.target.is_none());
        real.map(|(&address, _)| (address, vec![bytes(&self.after, address, 1)[0] ^ 0x80])).collect()
    }

    /// Makes a long RISC-V jump go through the stack pointer.
    fn scratch_registers(&self) -> Vec<Mutation> {
        let lines = || self.after.lines.iter();
        let jumps = lines().zip(lines().skip(1)).filter(|((_, first), (_, second))| {
            first.mnemonic == "auipc" && (second.mnemonic == "jr" || second.operands.starts_with("zero"))
        });
        let through_sp = |address| {
            let pair = u64::from_le_bytes(bytes(&self.after, address, 8).try_into().expect("eight bytes"));
            (address, (pair & !(31 << 7 | 31 << 47) | 2 << 7 | 2 << 47).to_le_bytes().to_vec())
        };
        jumps.map(|((&address, _), _)| through_sp(address)).collect()
    }

    /// Changes to frame sizes in `.eh_frame`, and to the landing pads and actions of calls.
    fn unwinding(&self) -> Result<[Vec<Mutation>; 2]> {
        let range = self.after.section(".eh_frame");
        let section =
            gimli::EhFrame::new(bytes(&self.after, range.start, range.clone().count()), gimli::LittleEndian);
        let bases = gimli::BaseAddresses::default().set_eh_frame(range.start);
        let (mut entries, mut rules, mut sites) = (section.entries(&bases), Vec::new(), Vec::new());
        while let Some(entry) = entries.next()? {
            let gimli::CieOrFde::Fde(partial) = entry else { continue };
            let fde = partial.parse(UnwindSection::cie_from_offset)?;
            if !self.after.lines.contains_key(&fde.initial_address()) {
                continue;
            }
            let (start, mut instructions) =
                (range.start + fde.offset() as u64, fde.instructions(&section, &bases));
            let record = bytes(&self.after, start, fde.entry_len() + 4);
            while let Some(instruction) = instructions.next()? {
                if let gimli::CallFrameInstruction::DefCfaOffset { offset: size @ 1..128 } = instruction {
                    let found = record
                        .windows(2)
                        .rposition(|pair| pair == [gimli::DW_CFA_def_cfa_offset.0, size as u8]);
                    rules.extend(found.map(|index| (start + index as u64 + 1, vec![size as u8 ^ 1])));
                }
            }
            if let Some(table) =
                fde.lsda().map(gimli::Pointer::pointer).filter(|table| !range.contains(table))
            {
                sites.extend(self.call_sites(fde.initial_address(), table)?);
            }
        }
        Ok([rules, sites])
    }

    fn call_sites(&self, code: u64, table: u64) -> Result<Vec<Mutation>> {
        let all = &self.after.file.data()[self.after.offset(table)..];
        let mut reader = gimli::EndianSlice::new(&all[1..], gimli::LittleEndian);
        if reader.read_u8()? != gimli::DW_EH_PE_omit.0 {
            reader.read_uleb128()?;
        }
        reader.skip(1)?;
        let len = reader.read_uleb128()?;
        let (mut reader, mut found) = (reader.split(len as usize)?, Vec::new());
        while !reader.is_empty() {
            let start = code + reader.read_uleb128()?;
            let has_call =
                self.after.lines.range(start..start + reader.read_uleb128()?).any(|(_, line)| line.is_call());
            let [pad, action] = [(); 2].map(|()| {
                let offset = reader.slice().as_ptr() as usize - all.as_ptr() as usize;
                (table + offset as u64, all[offset], reader.read_uleb128().unwrap_or(0))
            });
            let skips_code = self
                .after
                .lines
                .get(&(code + pad.2))
                .filter(|line| !line.is_jump() && line.mnemonic != "auipc");
            let later = skips_code
                .map(|line| pad.1.wrapping_add(line.len as u8))
                .filter(|later| later >> 7 == pad.1 >> 7);
            if has_call && pad.2 != 0 {
                found.extend(later.map(|later| (pad.0, vec![later])));
                found.extend((1..128).contains(&action.2).then(|| (action.0, vec![0])));
            }
        }
        Ok(found)
    }
}

fn verify(before: &Path, after: &Path) -> std::process::Command {
    let mut command = support::command(HOTLINK);
    command.arg("verify").args([before, after]);
    command
}

fn check(arch: &'static str, has_relocations: bool) -> Result<()> {
    let source = generator::program(1, REACHES[0], GAPS[2]);
    let program =
        Program::compile(&format!("mutations-{has_relocations}"), arch, "gcc", "-O2 -fPIE -pie", &source)?;
    // The spare build ID is evicted in place of the relocations, which then keep their addresses.
    let spare = format!("-Wl,{}--build-id=0x{}", if has_relocations { "-q," } else { "" }, "00".repeat(400));
    let before = program.link("before", Host::Lld.plain(), &[&spare])?;
    let [after, damaged] = ["after", "damaged"].map(|name| program.folder.join(name));
    support::command(HOTLINK)
        .arg("rewrite")
        .arg(&before)
        .arg("--shuffle=1")
        .arg("-o")
        .arg(&after)
        .finish()?;
    let summary = verify(&before, &after).succeed()?;
    ensure!(summary.contains(" 0 instructions were not decoded and 0 checks"), "{summary}");

    let (old, new) = (fs::read(&before)?, fs::read(&after)?);
    let subject = Subject { before: Listing::new(arch, &old)?, after: Listing::new(arch, &new)? };
    let [rules, call_sites] = subject.unwinding()?;
    let search_table = subject.after.section(".eh_frame_hdr").skip(4);
    let mut kinds = vec![
        ("a branch's target", subject.targets(Line::is_branch)),
        ("a jump's target", subject.targets(Line::is_jump)),
        (
            "a condition",
            subject.flips(|old, new| old.is_branch() && new.is_branch() && old.target == new.target),
        ),
        ("a displacement", subject.displacements()),
        ("an instruction", subject.flips(|old, _| old.target.is_none() && old.mnemonic != "add")),
        ("a table entry", subject.table_entries()),
        ("a pointer", subject.swaps(&subject.changed(".rela.dyn", 8), 8)),
        ("a stub", subject.after.stubs.iter().map(|&stub| (stub, vec![0; 4])).collect()),
        ("other data", subject.other_data()),
        ("an unwind rule", rules),
        ("a call site", call_sites),
        (
            "the search table",
            search_table.map(|site| (site, vec![!bytes(&subject.after, site, 1)[0]])).collect(),
        ),
    ];
    kinds.extend((arch == "riscv64").then(|| ("a scratch register", subject.scratch_registers())));

    if !has_relocations {
        // No pointer changes, and the other kinds are checked in the same way as with relocations.
        kinds.retain(|(kind, _)| ["a jump's target", "a displacement", "a table entry"].contains(kind));
        // A copy's computed gotos lead back to the old code, so the copies of their targets never run.
        let reached = subject.after.reached_directly(&subject.before);
        for (_, mutations) in &mut kinds {
            mutations.retain(|(address, _)| {
                reached.contains(address) || !subject.after.lines.contains_key(address)
            });
        }
        kinds.push(("old code", subject.old_code()));
    }

    let mut random = Random(1);
    for (kind, mut mutations) in kinds {
        ensure!(mutations.len() >= 4, "the program offers only {} ways to damage {kind}", mutations.len());
        for _ in 0..SAMPLE.min(mutations.len()) {
            let (address, patch) = mutations.swap_remove(random.below(mutations.len()));
            let mut image = new.clone();
            image[subject.after.offset(address)..][..patch.len()].copy_from_slice(&patch);
            fs::write(&damaged, image)?;
            let message = verify(&before, &damaged).fail();
            let message =
                message.with_context(|| format!("{patch:02x?} at {address:#x} damages {kind}, unnoticed"))?;
            let names_both = message.contains("\n  before 0x") && message.contains("\n  after  0x");
            ensure!(message.contains("verification failed in ") && names_both, "{message}");
        }
    }
    Ok(())
}

#[test]
fn x86_64() -> Result<()> {
    check("x86_64", true)?;
    check("x86_64", false)
}

#[test]
fn aarch64() -> Result<()> {
    check("aarch64", true)?;
    check("aarch64", false)
}

#[test]
fn riscv64() -> Result<()> {
    check("riscv64", true)?;
    check("riscv64", false)
}

#[test]
fn a_frame_size_in_sframe() -> Result<()> {
    const FRAME_SIZE: [u8; 2] = 0x1240u16.to_le_bytes();
    let source = r#"int main() { asm("sub $0x1238, %rsp; .cfi_adjust_cfa_offset 0x1238;"
                                     "add $0x1238, %rsp; .cfi_adjust_cfa_offset -0x1238"); }"#;
    let program = Program::compile("sframe", "x86_64", "gcc", "-O2 -Wa,--gsframe", source)?;
    let before = program.link("before", Host::Gnu.plain(), &["-Wl,-q"])?;
    let after = program.folder.join("after");
    let mut rewrite = support::command(HOTLINK);
    rewrite.arg("rewrite").arg(&before).args(["--shuffle=1", "--verify", "-o"]).arg(&after).finish()?;

    let mut image = fs::read(&after)?;
    let listing = Listing::new("x86_64", &image)?;
    let table = listing.offset(listing.section(".sframe").start);
    let size = table + memchr::memmem::find(&image[table..], &FRAME_SIZE).context("main has no row")?;
    image[size] ^= 8;
    fs::write(&after, image)?;
    let message = verify(&before, &after).fail()?;
    ensure!(message.contains("in main: the rules in .sframe differ"), "{message}");
    Ok(())
}
