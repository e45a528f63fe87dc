//! AArch64.

pub mod dispatch;

use capstone::Capstone;
use capstone::arch::BuildsCapstone;
use capstone::arch::arm64::ArchMode;

use super::probe::{Forms, StackStep};
use super::text::{Text, shape};
use super::{Decoder, Dispatch, Flow, History, Insn, Memo, Operand, Pairing, Registers, Usage};
use crate::verify::image::{Image, Relocation, sign_extend};

const LINKAGE: Registers = 1 << 16 | 1 << 17;
const LR: Registers = 1 << 30;

const OPPOSITES: &[[&str; 2]] = &[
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

static PROBES: Forms = Forms {
    counters: &[&["adrp", "ldr", "add", "str"], &["adrp", "add", "ldxr", "add", "stxr", "cbnz"]],
    stack_pointer: 1 << 31,
    red_zone: 0,
    flags: (0, ""),
    thunk_registers: LINKAGE,
    stack_step,
};

pub struct AArch64 {
    capstone: Capstone,
    memo: Memo,
}

impl AArch64 {
    pub fn new() -> Self {
        let capstone = Capstone::new().arm64().mode(ArchMode::Arm).build();
        AArch64 { capstone: capstone.expect("AArch64 is built in"), memo: Memo::default() }
    }

    fn text(&self, image: &Image, address: u64) -> Option<Text> {
        Text::read(&self.capstone, image.memory(address), address)
    }

    fn single(&mut self, image: &Image, address: u64) -> Insn {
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
    fn long_address(&mut self, image: &Image, first: Insn) -> Option<Insn> {
        let page = first.operand(Usage::High)?;
        let second = self.single(image, first.end());
        let offset =
            second.operand(Usage::Low).filter(|_| [second.reads, second.writes] == [first.writes; 2])?;
        let adr = Insn { len: 8, shape: shape(("adr", first.writes)), ..first };
        Some(adr.with_operand(Usage::Address, page.wrapping_add(offset)))
    }

    /// `adrp; add; ldr`, as the literal load that it stands for.
    fn long_load(&mut self, image: &Image, address: Insn) -> Option<Insn> {
        let (load, text) = (self.single(image, address.end()), self.text(image, address.end())?);
        let is_plain = text.is_any(&["ldr", "ldrsw", "prfm"]) && text.words().count() == 2 && text.has("[");
        let (shape, scratch) = (literal_shape(&text), address.writes & !load.writes);
        (is_plain && load.reads == address.writes).then_some(())?;
        let literal = Insn { len: 12, shape, scratch, writes: load.writes, ..address };
        Some(literal.with_operand(Usage::Access, address.operand(Usage::Address)?))
    }

    /// A jump through x16 or x17 to an address that the instructions just before it load.
    fn long_jump(&mut self, image: &Image, first: Insn) -> Option<Insn> {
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
        let needs_mark = self.text(image, jump.address)?.mnemonic != "ret";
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

fn register(word: &str) -> Option<Registers> {
    match word {
        "fp" => Some(1 << 29),
        "lr" => Some(LR),
        "sp" | "wsp" => Some(1 << 31),
        _ => word.strip_prefix(['x', 'w'])?.parse::<u32>().ok().and_then(|number| 1u32.checked_shl(number)),
    }
}

fn stack_step(text: &Text) -> Option<StackStep> {
    let offset = text.last_number().unwrap_or(0);
    match (text.mnemonic.as_str(), text.words().collect::<Vec<_>>().as_slice()) {
        ("add", ["sp", "sp", _]) => Some(StackStep::Adjust(offset)),
        ("sub", ["sp", "sp", _]) => Some(StackStep::Adjust(offset.wrapping_neg())),
        ("str", [name, "sp", ..]) => Some(StackStep::Save(register(name)?, offset)),
        ("ldr", [name, "sp", ..]) => Some(StackStep::Restore(register(name)?, offset)),
        _ => None,
    }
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

fn classify(text: &Text, raw: Insn) -> Insn {
    let (mut insn, results) = (raw, results(text));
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
        "paciasp" | "pacibsp" => Insn { accepts: 1, ..insn },
        "brk" | "udf" => with_flow(Flow::Trap),
        "b" | "b.al" | "b.nv" => Insn { shape: 0, target: number, ..with_flow(Flow::Jump) },
        "bl" => Insn { shape: 0, target: number, writes: LR, ..with_flow(Flow::Call) },
        "ret" if insn.reads & !LR != 0 => with_flow(Flow::IndirectJump),
        "ret" | "retaa" | "retab" => with_flow(Flow::Return),
        "br" | "braa" | "brab" | "braaz" | "brabz" => with_flow(Flow::IndirectJump),
        _ if mnemonic.starts_with("blr") => with_flow(Flow::IndirectCall),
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

impl Decoder for AArch64 {
    fn decode(&mut self, image: &Image, address: u64) -> Insn {
        let first = self.single(image, address);
        let may_jump = first.operands[0].is_some() && first.writes & LINKAGE != 0;
        may_jump.then(|| self.long_jump(image, first)).flatten().unwrap_or(first)
    }

    fn probes(&self) -> &'static Forms {
        &PROBES
    }

    fn capstone(&self) -> &Capstone {
        &self.capstone
    }

    fn linkage_registers(&self) -> Registers {
        LINKAGE
    }

    fn pairing(&self, relocation: &Relocation, half: &Operand) -> Option<Pairing> {
        let mask = if half.usage == Usage::High { !0xfff } else { 0xfff };
        (relocation.target & mask == half.value).then_some(Pairing::Target(relocation.target))
    }

    fn widened(&mut self, image: &Image, address: u64, usage: Usage) -> Option<Insn> {
        let first = self.single(image, address);
        let address = self.long_address(image, first)?;
        if usage == Usage::Access { self.long_load(image, address) } else { Some(address) }
    }

    fn is_dispatch_edit(&self, old: (&Image, u64), new: (&Image, u64)) -> bool {
        let texts = self.text(old.0, old.1).zip(self.text(new.0, new.1));
        texts.is_some_and(|(old, new)| dispatch::is_edit(&old, &new))
    }

    fn dispatches(&mut self, history: &History, jump: &Insn) -> Vec<Vec<Dispatch>> {
        dispatch::find(self, history, jump)
    }
}
