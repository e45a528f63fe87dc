//! The generated functions of a linked file, disassembled.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Context, Result};
use capstone::Capstone;
use capstone::arch::{self, BuildsCapstone, BuildsCapstoneExtraMode};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSymbol};

#[derive(Clone, PartialEq)]
pub struct Line {
    pub len: usize,
    pub mnemonic: String,
    /// Without the target.
    pub operands: String,
    /// Where a direct jump, branch or call goes.
    pub target: Option<u64>,
}

pub struct Listing<'a> {
    pub file: ElfFile64<'a, object::LittleEndian>,
    arch: &'static str,
    capstone: Capstone,
    pub lines: BTreeMap<u64, Line>,
    /// The old entries, which now hold a jump.
    pub stubs: Vec<u64>,
}

impl Line {
    pub fn is_jump(&self) -> bool {
        ["jmp", "b", "j", "c.j"].contains(&self.mnemonic.as_str())
    }

    pub fn is_call(&self) -> bool {
        ["call", "bl", "blr", "jal", "jalr", "c.jalr"].contains(&self.mnemonic.as_str())
    }

    pub fn is_branch(&self) -> bool {
        self.target.is_some() && !self.is_jump() && !self.is_call()
    }

    pub fn is_padding(&self) -> bool {
        ["nop", "int3", "brk", "unimp"].contains(&self.mnemonic.trim_start_matches("c."))
    }
}

pub fn number(word: &str) -> Option<u64> {
    let digits = word.trim_start_matches(['#', '-']);
    let value = digits.strip_prefix("0x").map_or(digits.parse(), |hex| u64::from_str_radix(hex, 16)).ok()?;
    Some(if word.contains('-') { value.wrapping_neg() } else { value })
}

impl<'a> Listing<'a> {
    pub fn new(arch: &'static str, bytes: &'a [u8]) -> Result<Self> {
        let capstone = match arch {
            "x86_64" => Capstone::new().x86().mode(arch::x86::ArchMode::Mode64).build(),
            "aarch64" => Capstone::new().arm64().mode(arch::arm64::ArchMode::Arm).build(),
            _ => (Capstone::new().riscv().mode(arch::riscv::ArchMode::RiscV64))
                .extra_mode([arch::riscv::ArchExtraMode::RiscVC].into_iter())
                .build(),
        }?;
        let file = ElfFile64::parse(bytes)?;
        let (mut lines, mut stubs) = (BTreeMap::new(), Vec::new());
        let listing = Listing { file, arch, capstone, lines: BTreeMap::new(), stubs: Vec::new() };
        for symbol in listing.file.symbols() {
            let name = symbol.name()?;
            let stem = name.split('.').next().unwrap_or(name);
            let is_unused = name.ends_with(".org") || name.ends_with(".cold.stub");
            if stem != "run" && stem.strip_prefix('f').and_then(number).is_none() || is_unused {
                continue;
            }
            stubs.extend((name == format!("{stem}.stub")).then_some(symbol.address()));
            let mut address = symbol.address();
            while address < symbol.address() + symbol.size() {
                let line = listing.decode(&bytes[listing.offset(address)..], address).context("bad code")?;
                address += line.len as u64;
                lines.insert(address - line.len as u64, line);
            }
        }
        Ok(Listing { lines, stubs, ..listing })
    }

    pub fn decode(&self, bytes: &[u8], address: u64) -> Option<Line> {
        let insns = self.capstone.disasm_count(bytes, address, 1).ok()?;
        let insn = insns.first()?;
        let (mnemonic, operands) = (insn.mnemonic()?, insn.op_str()?);
        let name = mnemonic.trim_start_matches("c.");
        let transfers = match self.arch {
            "x86_64" => name.starts_with('j') || name == "call",
            "aarch64" => name.starts_with("b.") || ["b", "bl", "cbz", "cbnz", "tbz", "tbnz"].contains(&name),
            _ => name.starts_with('b') || ["j", "jal"].contains(&name),
        };
        let (rest, last) = operands.rsplit_once(' ').unwrap_or(("", operands));
        let origin = if self.arch == "riscv64" { address } else { 0 };
        let target = number(last).filter(|_| transfers).map(|target| target.wrapping_add(origin));
        let operands = if target.is_some() { rest } else { operands }.into();
        Some(Line { len: insn.len(), mnemonic: mnemonic.into(), operands, target })
    }

    /// The instructions that calls, jumps and branches lead to, from each old entry that now jumps to its copy.
    pub fn reached_directly(&self, before: &Listing) -> BTreeSet<u64> {
        let first_word =
            |listing: &Listing, address| listing.file.data()[listing.offset(address)..][..4].to_vec();
        let copy = |old: object::read::elf::ElfSymbol64<'_, '_, object::LittleEndian>| {
            let is_patched = before.lines.contains_key(&old.address())
                && first_word(before, old.address()) != first_word(self, old.address());
            let name = old.name().ok().filter(|name| is_patched && !name.contains('.'))?;
            Some(self.file.symbol_by_name(name)?.address())
        };
        let (mut reached, mut pending) =
            (BTreeSet::new(), Vec::from_iter(before.file.symbols().filter_map(copy)));
        while let Some(address) = pending.pop() {
            if let Some(line) = self.lines.get(&address).filter(|_| reached.insert(address)) {
                let leaves =
                    line.is_jump() || ["ret", "br", "jr"].contains(&line.mnemonic.trim_start_matches("c."));
                pending.extend(line.target.into_iter().chain((!leaves).then_some(address + line.len as u64)));
            }
        }
        reached
    }

    pub fn section(&self, name: &str) -> Range<u64> {
        self.file
            .section_by_name(name)
            .map_or(0..0, |section| section.address()..section.address() + section.size())
    }

    /// Where an address is in the file.
    pub fn offset(&self, address: u64) -> usize {
        let offset = self.file.sections().find_map(|section| {
            let (start, size) = section.file_range().filter(|_| section.address() != 0)?;
            Some(start + address.checked_sub(section.address()).filter(|&within| within < size)?)
        });
        offset.expect("the address is loaded") as usize
    }
}
