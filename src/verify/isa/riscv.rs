//! RISC-V. Capstone knows RV64GC; the other extensions add no control flow and no pc-relative operand.

use capstone::Capstone;
use capstone::arch::riscv::{ArchExtraMode, ArchMode};
use capstone::arch::{BuildsCapstone, BuildsCapstoneExtraMode};
use object::elf;

use super::probe::{Forms, StackStep};
use super::text::{Text, shape};
use super::{Decoder, Flow, Insn, Memo, Operand, Pairing, Registers, Usage};
use crate::verify::image::{Image, Relocation, sign_extend};

const NAMES: [&str; 32] = [
    "zero", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0", "s1", "a0", "a1", "a2", "a3", "a4", "a5", "a6",
    "a7", "s2", "s3", "s4", "s5", "s6", "s7", "s8", "s9", "s10", "s11", "t3", "t4", "t5", "t6",
];
const RA: Registers = 1 << 1;
const T1: Registers = 1 << 6;

const OPPOSITES: &[[&str; 2]] =
    &[["beq", "bne"], ["blt", "bge"], ["bltu", "bgeu"], ["beqz", "bnez"], ["bltz", "bgez"], ["blez", "bgtz"]];
const STORES: &[&str] = &["sb", "sh", "sw", "sd", "fsw", "fsd", "c.sw", "c.sd", "c.swsp", "c.sdsp"];
const LOADS: &[&str] = &["lb", "lbu", "lh", "lhu", "lw", "lwu", "ld", "flw", "fld"];

static PROBES: Forms = Forms {
    counters: &[
        &["auipc", "ld", "addi", "sd"],
        &["auipc", "addi", "addi", "amoadd.d"],
        &["auipc", "mv", "addi", "amoadd.d"],
    ],
    stack_pointer: 1 << 2,
    red_zone: 0,
    flags: (0, ""),
    thunk_registers: 0,
    stack_step,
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

    fn single(&mut self, image: &Image, address: u64) -> Insn {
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
                None => Insn { flow: Flow::Unknown, ..raw },
            }
        })
    }
}

fn register(word: &str) -> Option<Registers> {
    NAMES.iter().position(|&name| name == word).map(|number| 1 << number & !1)
}

fn stack_step(text: &Text) -> Option<StackStep> {
    match (text.mnemonic.as_str(), text.words().collect::<Vec<_>>().as_slice()) {
        ("addi", ["sp", "sp", _]) => Some(StackStep::Adjust(text.last_number()?)),
        ("sd", [name, _, "sp"]) => Some(StackStep::Save(register(name)?, text.last_number()?)),
        ("ld", [name, _, "sp"]) => Some(StackStep::Restore(register(name)?, text.last_number()?)),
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

impl Decoder for RiscV {
    fn decode(&mut self, image: &Image, address: u64) -> Insn {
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

    fn probes(&self) -> &'static Forms {
        &PROBES
    }

    fn capstone(&self) -> &Capstone {
        &self.capstone
    }

    fn linkage_registers(&self) -> Registers {
        T1
    }

    fn pairing(&self, relocation: &Relocation, half: &Operand) -> Option<Pairing> {
        let low = sign_extend(relocation.target, 12);
        match relocation.kind {
            elf::R_RISCV_PCREL_HI20
            | elf::R_RISCV_GOT_HI20
            | elf::R_RISCV_TLS_GOT_HI20
            | elf::R_RISCV_TLS_GD_HI20
                if half.usage == Usage::Anchor =>
            {
                Some(Pairing::Anchor(relocation.site))
            }
            _ if half.usage == Usage::Anchor => None,
            elf::R_RISCV_PCREL_LO12_I
            | elf::R_RISCV_PCREL_LO12_S
            | elf::R_RISCV_TLSDESC_LOAD_LO12
            | elf::R_RISCV_TLSDESC_ADD_LO12 => Some(Pairing::Anchor(relocation.target)),
            elf::R_RISCV_LO12_I | elf::R_RISCV_LO12_S if half.value == low => {
                Some(Pairing::Target(relocation.target))
            }
            elf::R_RISCV_HI20 if half.value.wrapping_add(low) == relocation.target => {
                Some(Pairing::Target(relocation.target))
            }
            _ => None,
        }
    }
}
