//! RISC-V. Capstone knows RV64GC; the other extensions add no control flow and no pc-relative operand.

use capstone::Capstone;
use capstone::arch::riscv::{ArchExtraMode, ArchMode};
use capstone::arch::{BuildsCapstone, BuildsCapstoneExtraMode};
use object::elf;

use super::convention::{Convention, IN_ORDER};
use super::decoder::{InsnDecoder, ProbeForms};
use super::form::Form;
use super::insn::{Flow, Insn, Move, Operand, Partner, Registers, Usage};
use super::memo::Memo;
use super::text::{self, Text, shape};
use crate::verify::read::{ElfFile, Relocation, sign_extend};

const NAMES: [&str; 32] = [
    "zero", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0", "s1", "a0", "a1", "a2", "a3", "a4", "a5", "a6",
    "a7", "s2", "s3", "s4", "s5", "s6", "s7", "s8", "s9", "s10", "s11", "t3", "t4", "t5", "t6",
];
const RA: Registers = 1 << 1;
const SP: Registers = 1 << 2;
const T1: Registers = 1 << 6;
/// a0 to a7.
const SYSTEM_CALL_ARGUMENTS: Registers = 0xff << 10;

const OPERATION: u128 = 0x707f;
const ADDI: u128 = 0x13;

const OPPOSITES: &[[&str; 2]] =
    &[["beq", "bne"], ["blt", "bge"], ["bltu", "bgeu"], ["beqz", "bnez"], ["bltz", "bgez"], ["blez", "bgtz"]];
const STORES: &[&str] = &["sb", "sh", "sw", "sd", "fsw", "fsd", "c.sw", "c.sd", "c.swsp", "c.sdsp"];
const LOADS: &[&str] = &["lb", "lbu", "lh", "lhu", "lw", "lwu", "ld", "flw", "fld"];

static PROBES: ProbeForms = ProbeForms {
    counters: &[
        &["auipc", "ld", "addi", "sd"],
        &["auipc", "addi", "addi", "amoadd.d"],
        &["auipc", "mv", "addi", "amoadd.d"],
        &["auipc", "ld", "bnez", "auipc", "ld", "addi", "sd", "auipc", "sd"],
    ],
    red_zone: 0,
    flags: (0, ""),
    thunk_registers: 0,
};

static CONVENTION: Convention = Convention {
    preserved: 0x0ffc_0300,
    link: RA,
    second_link: 1 << 5,
    // t2, a2 to a7, and t3 to t6.
    expendable: 0xf003_f080,
    arguments: SYSTEM_CALL_ARGUMENTS,
    padding: 0,
    dwarf_numbers: IN_ORDER,
};

pub struct RiscV {
    capstone: Capstone,
    memo: Memo,
}

impl RiscV {
    pub fn new() -> Self {
        let builder = Capstone::new().riscv().mode(ArchMode::RiscV64);
        let capstone = builder.extra_mode([ArchExtraMode::RiscVC].into_iter()).build();
        RiscV { capstone: capstone.expect("RISC-V is built in"), memo: Memo::default() }
    }

    fn single(&mut self, image: &ElfFile, address: u64) -> Insn {
        let (len, word) = match *image.memory(address) {
            [a, b, ..] if a & 3 != 3 => (2, [a, b, 0, 0]),
            [a, b, c, d, ..] => (4, [a, b, c, d]),
            _ => return Insn::missing(address),
        };
        let capstone = &self.capstone;
        self.memo.get(u32::from_le_bytes(word), address, || {
            let raw = Insn { len, shape: u32::from_le_bytes(word).into(), ..Insn::default() };
            match Text::read(capstone, &word, 0) {
                Some(text) => classify(&text, raw),
                None => Insn {
                    flow: Flow::Unknown,
                    ..arithmetic(raw.shape as u32).map_or(raw, |text| classify(&text, raw))
                },
            }
        })
    }
}

fn register(word: &str) -> Option<Registers> {
    NAMES.iter().position(|&name| name == word).map(|number| 1 << number & !1)
}

/// Capstone lacks the arithmetic of later extensions, but that has its registers where all other does.
fn arithmetic(word: u32) -> Option<Text> {
    let fields: &[u32] = match word & 0x7f {
        0x13 | 0x1b => &[7, 15],
        0x33 | 0x3b => &[7, 15, 20],
        _ => return None,
    };
    let names: Vec<_> = fields.iter().map(|start| NAMES[(word >> start & 31) as usize]).collect();
    let rest = fields.iter().fold(word, |rest, start| rest & !(31 << start));
    Some(Text { mnemonic: format!("op.{rest:x}"), operands: names.join(", ") })
}

/// Spells a compressed instruction or an alias as the one that it stands for.
fn in_full(text: Text) -> Text {
    let mnemonic = text.mnemonic.trim_start_matches("c.");
    let (first, rest) = text.operands.split_once(", ").unwrap_or_default();
    let (mnemonic, operands) = match mnemonic {
        "mv" => ("addi", format!("{}, 0", text.operands)),
        "sext.w" => ("addiw", format!("{}, 0", text.operands)),
        "li" => ("addi", format!("{first}, zero, {rest}")),
        "addi4spn" => ("addi", text.operands.clone()),
        "lwsp" | "ldsp" | "swsp" | "sdsp" | "fldsp" | "fsdsp" => {
            (&mnemonic[..mnemonic.len() - 2], text.operands.clone())
        }
        "add" | "addi" | "addiw" | "addw" | "sub" | "subw" | "and" | "andi" | "or" | "xor" | "slli"
        | "srli" | "srai"
            if text.mnemonic.starts_with("c.") =>
        {
            (mnemonic, format!("{first}, {}", text.operands))
        }
        _ => (mnemonic, text.operands.clone()),
    };
    Text { mnemonic: mnemonic.into(), operands }
}

fn simple_move(text: &Text) -> Option<Move> {
    let names: Vec<_> = text.words().filter(|word| text::number(word).is_none()).collect();
    let (first, last) = (register(names.first()?).unwrap_or(0), register(names.last()?)?);
    let (mnemonic, offset) = (text.mnemonic.trim_start_matches("c."), text.last_number().unwrap_or(0));
    if mnemonic == "mv" || mnemonic.starts_with("addi") && mnemonic != "addiw" {
        return Some(Move::Add { to: first, from: last, amount: offset });
    }
    let [direction, width, ..] = *mnemonic.trim_start_matches('f').as_bytes() else { return None };
    let size = 1 << b"bhwd".iter().position(|&letter| letter == width).filter(|_| text.has("("))?;
    let value = if size == 8 { first } else { 0 };
    match direction {
        b'l' => Some(Move::Load { to: value, base: last, offset, size }),
        b's' => Some(Move::Store { from: value, base: last, offset }),
        _ => None,
    }
}

fn classify(text: &Text, raw: Insn) -> Insn {
    let mnemonic = text.mnemonic.trim_start_matches("c.");

    let registers: Vec<Registers> = text.words().filter_map(register).collect();
    let union = |some: &[Registers]| some.iter().fold(0, |all, one| all | one);
    let number = text.last_number().unwrap_or(0);
    let reading = Insn { reads: union(&registers), ..raw };
    if let Some(branch) = text.branch(mnemonic, OPPOSITES) {
        return Insn { len: raw.len, reads: reading.reads, ..branch };
    }
    let computing = match (text.words().next().and_then(register), registers.get(1..)) {
        (Some(result), Some(sources))
            if !text.is_any(STORES) && !text.starts_with_any(&["csrw", "csrs", "csrc"]) =>
        {
            let updates = raw.len == 2 && !text.starts_with_any(&["c.l", "c.mv", "c.addi4spn"]);
            Insn { writes: result, reads: if updates { reading.reads } else { union(sources) }, ..raw }
        }
        _ => reading,
    };
    let with_low = |insn: Insn| {
        let field = if text.is_any(STORES) { 0xfe00_0f80 } else { 0xfff0_0000 };
        if raw.len == 4 {
            Insn { shape: raw.shape & !field, ..insn }.with_operand(Usage::Low, number)
        } else {
            insn
        }
    };
    let with_high = |usage| {
        Insn { shape: raw.shape & 0xfff, ..computing }.with_operand(usage, sign_extend(number << 12, 32))
    };
    let linking = |link: Registers, base: Registers| {
        let flow = if link == 0 { Flow::IndirectJump } else { Flow::IndirectCall };
        with_low(Insn { flow, reads: base, writes: link, ..raw })
    };
    match (mnemonic, registers.as_slice()) {
        ("nop", _) => Insn { flow: Flow::Nop, ..raw },
        ("unimp" | "ebreak", _) => Insn { flow: Flow::Trap, ..raw },
        ("ecall", _) => Insn { reads: SYSTEM_CALL_ARGUMENTS, ..raw },
        ("j", _) => direct(raw, 0, number),
        ("jal", link) => direct(raw, link.first().copied().unwrap_or(RA), number),
        ("ret", _) | ("jr", [RA]) if number == 0 => Insn { flow: Flow::Return, reads: RA, ..raw },
        ("jr", &[base]) => linking(0, base),
        ("jalr", &[base]) => linking(RA, base),
        ("jalr", &[link, base]) => linking(link, base),
        ("auipc", _) => with_high(Usage::Anchor),
        ("lui", _) if raw.len == 4 => with_high(Usage::High),
        ("addi" | "addiw" | "mv" | "sext.w", _) => with_low(computing),
        _ if text.is_any(LOADS) || text.is_any(STORES) => with_low(computing),
        _ => computing,
    }
}

fn direct(raw: Insn, link: Registers, target: u64) -> Insn {
    let flow = if link == 0 { Flow::Jump } else { Flow::Call };
    Insn {
        address: raw.address,
        len: raw.len,
        flow,
        shape: shape(link),
        target,
        writes: link,
        ..Insn::default()
    }
}

impl InsnDecoder for RiscV {
    fn decode(&mut self, image: &ElfFile, address: u64) -> Insn {
        let first = self.single(image, address);
        let Some(high) = first.operand(Usage::Anchor) else { return first };
        let second = self.single(image, first.end());
        let jumps = matches!(second.flow, Flow::IndirectJump | Flow::IndirectCall | Flow::Return);
        if !jumps || second.len != 4 || second.reads != first.writes {
            return first;
        }
        let target = high.wrapping_add(second.operand(Usage::Low).unwrap_or(0));
        Insn { len: 8, scratch: first.writes & !second.writes, ..direct(first, second.writes, target) }
    }

    fn probes(&self) -> &'static ProbeForms {
        &PROBES
    }

    fn capstone(&self) -> &Capstone {
        &self.capstone
    }

    fn alignment(&self) -> usize {
        2
    }

    fn stack_pointer(&self) -> Registers {
        SP
    }

    fn frame_pointer(&self) -> Registers {
        1 << 8
    }

    fn convention(&self) -> &'static Convention {
        &CONVENTION
    }

    fn form(&self, image: &ElfFile, insn: &Insn) -> Option<Form> {
        let text = self.text(image, insn.address).or_else(|| arithmetic(insn.shape as u32))?;
        Some(Form::new(&in_full(text), insn, OPPOSITES, |name| Some((register(name)?, 'x'))))
    }

    fn moves(&self, text: &Text) -> Vec<Move> {
        simple_move(text).into_iter().collect()
    }

    /// `auipc; addi`. It gives a copy the very value that an `auipc` had in its old place, or stands for the `addi`
    /// that completed an address.
    fn widened(&mut self, image: &ElfFile, address: u64, short: &Insn) -> Option<Insn> {
        let first = self.single(image, address);
        let (high, second) = (first.operand(Usage::Anchor)?, self.text(image, first.end())?);
        let Move::Add { to, from, amount } = simple_move(&second)? else { return None };
        let (value, len) = (high.wrapping_add(amount), first.len + self.single(image, first.end()).len);
        let usage = match short.operands[0].filter(|_| [to, from, first.writes] == [short.writes; 3])? {
            Operand { usage: Usage::Anchor, value: old, .. } if old == value => Usage::Anchor,
            Operand { usage: Usage::Low, .. } if short.shape & OPERATION == ADDI => Usage::Address,
            _ => return None,
        };
        Some(Insn { len, shape: short.shape, ..first }.with_operand(usage, value))
    }

    fn linkage_registers(&self) -> Registers {
        T1
    }

    fn partner(&self, relocation: &Relocation, half: &Operand) -> Option<Partner> {
        let low = sign_extend(relocation.target, 12);
        match relocation.kind {
            elf::R_RISCV_PCREL_HI20
            | elf::R_RISCV_GOT_HI20
            | elf::R_RISCV_TLS_GOT_HI20
            | elf::R_RISCV_TLS_GD_HI20
                if half.usage == Usage::Anchor =>
            {
                Some(Partner::Anchor(relocation.site))
            }
            _ if half.usage == Usage::Anchor => None,
            elf::R_RISCV_PCREL_LO12_I
            | elf::R_RISCV_PCREL_LO12_S
            | elf::R_RISCV_TLSDESC_LOAD_LO12
            | elf::R_RISCV_TLSDESC_ADD_LO12 => Some(Partner::Anchor(relocation.target)),
            elf::R_RISCV_LO12_I | elf::R_RISCV_LO12_S if half.value == low => {
                Some(Partner::Target(relocation.target))
            }
            elf::R_RISCV_HI20 if half.value.wrapping_add(low) == relocation.target => {
                Some(Partner::Target(relocation.target))
            }
            _ => None,
        }
    }
}
