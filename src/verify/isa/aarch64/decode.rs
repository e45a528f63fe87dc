//! Reads AArch64 instructions, and the sequences that stand for one with a longer reach.

use capstone::Capstone;
use capstone::arch::BuildsCapstone;
use capstone::arch::arm64::ArchMode;

use crate::verify::isa::insn::{Flow, Insn, Move, Operand, Registers, Usage};
use crate::verify::isa::memo::Memo;
use crate::verify::isa::text::{Text, number, shape, words};
use crate::verify::read::{ElfFile, sign_extend};

pub const LINKAGE: Registers = 1 << 16 | 1 << 17;
const LR: Registers = 1 << 30;
pub const SP: Registers = 1 << 31;
/// x0 to x5, and x8.
const SYSTEM_CALL_ARGUMENTS: Registers = 0x13f;

pub const OPPOSITES: &[[&str; 2]] = &[
    ["b.eq", "b.ne"],
    ["b.hs", "b.lo"],
    ["b.mi", "b.pl"],
    ["b.vs", "b.vc"],
    ["b.hi", "b.ls"],
    ["b.ge", "b.lt"],
    ["b.gt", "b.le"],
    ["cbz", "cbnz"],
    ["tbz", "tbnz"],
];

pub struct AArch64 {
    pub capstone: Capstone,
    memo: Memo,
}

impl AArch64 {
    pub fn new() -> Self {
        let capstone = Capstone::new().arm64().mode(ArchMode::Arm).build();
        AArch64 { capstone: capstone.expect("AArch64 is built in"), memo: Memo::default() }
    }

    pub fn listing(&self, image: &ElfFile, address: u64) -> Option<Text> {
        Text::read(&self.capstone, image.memory(address), address)
    }

    pub fn single(&mut self, image: &ElfFile, address: u64) -> Insn {
        let Some(&bytes) = image.memory(address).first_chunk::<4>() else { return Insn::missing(address) };
        let (word, capstone) = (u32::from_le_bytes(bytes), &self.capstone);
        let (word, distance) = without_distance(word);
        let mut insn = self.memo.get(word, address, || {
            let raw = Insn { len: 4, shape: word.into(), ..Insn::default() };
            match Text::read(capstone, &word.to_le_bytes(), 0) {
                Some(text) => classify(&text, raw),
                // lld's filler.
                None if word == 0xd4d4_d4d4 => Insn { flow: Flow::Trap, ..raw },
                None => Insn { flow: Flow::Unknown, ..raw },
            }
        });
        insn.target = insn.target.wrapping_add(distance << 2);
        if let Some(Operand { usage: Usage::High, value, .. }) = &mut insn.operands[0] {
            *value = value.wrapping_add(address & !0xfff).wrapping_add(distance << 14);
        }
        insn
    }

    /// `adrp; add` into one register, as the `adr` that it stands for.
    pub fn long_address(&mut self, image: &ElfFile, first: Insn) -> Option<Insn> {
        let page = first.operand(Usage::High)?;
        let second = self.single(image, first.end());
        let offset =
            second.operand(Usage::Low).filter(|_| [second.reads, second.writes] == [first.writes; 2])?;
        let adr = Insn { len: 8, shape: shape(("adr", first.writes)), ..first };
        Some(adr.with_operand(Usage::Address, page.wrapping_add(offset)))
    }

    /// `adrp; add; ldr`, as the literal load that it stands for.
    pub fn long_load(&mut self, image: &ElfFile, address: Insn) -> Option<Insn> {
        let (load, text) = (self.single(image, address.end()), self.listing(image, address.end())?);
        let is_plain = text.is_any(&["ldr", "ldrsw", "prfm"]) && text.words().count() == 2 && text.has("[");
        let (shape, scratch) = (literal_shape(&text), address.writes & !load.writes);
        (is_plain && load.reads == address.writes).then_some(())?;
        let literal = Insn { len: 12, shape, scratch, writes: load.writes, ..address };
        Some(literal.with_operand(Usage::Access, address.operand(Usage::Address)?))
    }

    /// A jump through x16 or x17 to an address that the instructions just before it load.
    pub fn long_jump(&mut self, image: &ElfFile, first: Insn) -> Option<Insn> {
        let address = self.long_address(image, first);
        let load = address.and_then(|address| self.long_load(image, address)).or(address).unwrap_or(first);
        let jump = self.single(image, load.end());
        let jumps = jump.flow == Flow::IndirectJump && [jump.reads, load.writes] == [first.writes; 2];
        let target = match load.operands[0].filter(|_| jumps)? {
            Operand { usage: Usage::Address, value, .. } => value,
            Operand { usage: Usage::Access, value, .. } if image.is_code(value) => {
                image.unsigned(value, 8)?
            }
            _ => return None,
        };
        let needs_mark = self.listing(image, jump.address)?.mnemonic != "ret";
        let (len, scratch) = (load.len + 4, first.writes);
        Some(Insn {
            address: first.address,
            len,
            flow: Flow::Jump,
            target,
            scratch,
            needs_mark,
            ..Insn::default()
        })
    }
}

/// Nearly every branch and `adrp` is a word of its own, so their distance is left out of what is remembered.
fn without_distance(word: u32) -> (u32, u64) {
    let (shift, width) = match word >> 24 {
        0x14..=0x17 | 0x94..=0x97 => (0, 26),
        0x34 | 0x35 | 0xb4 | 0xb5 | 0x54 | 0x90 | 0xb0 | 0xd0 | 0xf0 => (5, 19),
        0x36 | 0x37 | 0xb6 | 0xb7 => (5, 14),
        _ => return (word, 0),
    };
    let field = word >> shift & ((1 << width) - 1);
    (word - (field << shift), sign_extend(field.into(), width))
}

pub fn register(word: &str) -> Option<Registers> {
    match word {
        "fp" => Some(1 << 29),
        "lr" => Some(LR),
        "sp" | "wsp" => Some(SP),
        _ => word.strip_prefix(['x', 'w'])?.parse::<u32>().ok().and_then(|number| 1u32.checked_shl(number)),
    }
}

/// A register under its 64-bit name.
fn full_register(word: &str) -> Registers {
    register(word).filter(|_| !word.starts_with('w')).unwrap_or(0)
}

pub fn moves(text: &Text) -> Option<Vec<Move>> {
    let Some((values, rest)) = text.operands.split_once('[') else {
        let (to, from, amount) = match (text.mnemonic.as_str(), &text.words().collect::<Vec<_>>()[..]) {
            ("mov", &[to, from]) => (to, from, 0),
            ("add", &[to, from, amount]) => (to, from, number(amount)?),
            ("sub", &[to, from, amount]) => (to, from, number(amount)?.wrapping_neg()),
            _ => return None,
        };
        return Some(vec![Move::Add { to: full_register(to), from: full_register(from), amount }]);
    };
    let suffix = ["ldr", "ldur", "ldp", "str", "stur", "stp"]
        .iter()
        .find_map(|stem| text.mnemonic.strip_prefix(stem))?;
    let (address, step) = rest.split_once(']')?;
    let (base, offset) = (register(words(address).next()?)?, words(address).nth(1).map_or(Some(0), number)?);
    let width = suffix.bytes().last().or(values.bytes().next())?;
    let size = [&b"b"[..], b"h", b"ws", b"xdfl", b"q"]
        .iter()
        .position(|letters| letters.contains(&width))
        .map(|log| 1 << log)?;
    let access = |(index, value): (u64, &str)| {
        let (value, offset) =
            (if size == 8 { full_register(value) } else { 0 }, offset.wrapping_add(index * u64::from(size)));
        match text.mnemonic.starts_with("ld") {
            true => Move::Load { to: value, base, offset, size },
            false => Move::Store { from: value, base, offset },
        }
    };
    let step = if step == "!" { Some(offset) } else { words(step).next().and_then(number) };
    let step = step.map(|amount| Move::Add { to: base, from: base, amount });
    Some((0..).zip(words(values)).map(access).chain(step).collect())
}

fn literal_shape(text: &Text) -> u128 {
    shape((&text.mnemonic, text.words().next()))
}

/// Which operands an instruction overwrites without reading them.
fn results(text: &Text) -> std::ops::Range<usize> {
    const ATOMICS: &[&str] = &["ldadd", "ldclr", "ldeor", "ldset", "ldsm", "ldum", "swp"];
    const READERS: &[&str] = &[
        "st", "cmp", "cmn", "tst", "ccm", "cb", "tb", "br", "blr", "ret", "movk", "bf", "cas", "aut", "pac",
        "xpac", "inc", "dec", "sqinc", "sqdec", "uqinc", "uqdec", "cterm", "rmif", "set", "cpy",
    ];
    match () {
        _ if text.starts_with_any(&["stx", "stlx"]) => 0..1,
        _ if text.starts_with_any(READERS) => 0..0,
        _ if text.starts_with_any(ATOMICS) => 1..2,
        _ if text.starts_with_any(&["ldp", "ldnp", "ldxp", "ldaxp"]) => 0..2,
        _ => 0..1,
    }
}

/// The registers that an instruction reads and then changes: a base that it steps, and a result that it builds on.
fn updated(text: &Text) -> Registers {
    const UPDATERS: &[&str] = &["movk", "bf", "cas", "aut", "pac", "xpac", "inc", "dec"];
    let stepped =
        text.operands.split_once('[').filter(|(_, rest)| rest.ends_with('!') || rest.contains("],"));
    let base = stepped.and_then(|(_, rest)| words(rest).next());
    let result = text.words().next().filter(|_| text.starts_with_any(UPDATERS));
    base.into_iter().chain(result).filter_map(register).fold(0, |all, one| all | one)
}

fn classify(text: &Text, raw: Insn) -> Insn {
    let (mut insn, results) = (Insn { updates: updated(text), ..raw }, results(text));
    for (index, word) in text.words().enumerate() {
        *(if results.contains(&index) { &mut insn.writes } else { &mut insn.reads }) |=
            register(word).unwrap_or(0);
    }
    let mnemonic = text.mnemonic.replace("bc.", "b.");
    if let Some(branch) = text.branch(&mnemonic, OPPOSITES) {
        return Insn { len: 4, reads: insn.reads, ..branch };
    }
    let number = text.last_number().unwrap_or(0);
    let with_flow = |flow| Insn { flow, ..insn };
    match mnemonic.as_str() {
        "nop" => with_flow(Flow::Nop),
        "bti" => {
            Insn { accepts: u8::from(text.has("c")) | u8::from(text.has("j")) << 1, ..with_flow(Flow::Mark) }
        }
        "paciasp" | "pacibsp" => Insn { accepts: 1, reads: LR | SP, ..insn },
        "autiasp" | "autibsp" => Insn { reads: LR | SP, ..insn },
        "paciaz" | "pacibz" | "autiaz" | "autibz" | "xpaclri" => Insn { reads: LR, ..insn },
        "pacia1716" | "pacib1716" | "autia1716" | "autib1716" => Insn { reads: LINKAGE, ..insn },
        "svc" => Insn { reads: SYSTEM_CALL_ARGUMENTS, ..insn },
        "brk" | "udf" => with_flow(Flow::Trap),
        "b" | "b.al" | "b.nv" => Insn { shape: 0, target: number, ..with_flow(Flow::Jump) },
        "bl" => Insn { shape: 0, target: number, writes: LR, ..with_flow(Flow::Call) },
        "ret" if insn.reads & !LR != 0 => with_flow(Flow::IndirectJump),
        "ret" | "retaa" | "retab" => Insn { reads: LR, ..with_flow(Flow::Return) },
        "br" | "braa" | "brab" | "braaz" | "brabz" => with_flow(Flow::IndirectJump),
        _ if mnemonic.starts_with("blr") => Insn { writes: LR, ..with_flow(Flow::IndirectCall) },
        "adr" if !text.has("[") => {
            Insn { shape: shape(("adr", insn.writes)), ..insn }.with_operand(Usage::Address, number)
        }
        "adrp" => Insn { shape: text.shape_without_number(), ..insn }.with_operand(Usage::High, number),
        "ldr" | "ldrsw" | "prfm" if !text.has("[") => {
            Insn { shape: literal_shape(text), ..insn }.with_operand(Usage::Access, number)
        }
        "add" if text.words().count() == 3 && text.has("#") && !text.has("w") => {
            Insn { shape: text.shape_without_number(), ..insn }.with_operand(Usage::Low, number)
        }
        _ => insn,
    }
}
