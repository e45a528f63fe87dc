//! x86-64. Everything before an instruction's displacement and immediate fixes its form, so those bytes are
//! the key under which capstone's answer is remembered.

use capstone::arch::BuildsCapstone;
use capstone::arch::x86::ArchMode;
use capstone::{Capstone, RegId};

use super::convention::Convention;
use super::decoder::{InsnDecoder, ProbeForms};
use super::form::Form;
use super::insn::{Flow, Insn, Move, Operand, Registers, Usage};
use super::text::{Text, number, shape};
use crate::verify::read::{ElfFile, sign_extend};

const OPPOSITES: &[[&str; 2]] = &[
    ["jo", "jno"],
    ["jb", "jae"],
    ["je", "jne"],
    ["jbe", "ja"],
    ["js", "jns"],
    ["jp", "jnp"],
    ["jl", "jge"],
    ["jle", "jg"],
    ["jrcxz", ""],
    ["jecxz", ""],
    ["loop", ""],
    ["loope", ""],
    ["loopne", ""],
    ["xbegin", ""],
];

const RSP: Registers = 1 << 4;
const RBP: Registers = 1 << 5;
/// rax, rdx, rsi, rdi and r8 to r10.
const SYSTEM_CALL_ARGUMENTS: Registers = 0x7c5;

/// The status flags other than the carry, which no probe changes.
const FLAGS: Registers = 1 << 16;

static PROBES: ProbeForms = ProbeForms {
    counters: &[
        &["inc"],
        &["lock inc"],
        &["mov", "lea", "mov"],
        &["lahf", "seto", "lock inc", "add", "sahf"],
        &["cmp", "jne", "inc", "mov", "mov"],
        &["mov", "jrcxz", "jmp", "mov", "lea", "mov", "mov"],
    ],
    red_zone: 128,
    flags: (FLAGS, "sahf"),
    thunk_registers: 0,
};

static CONVENTION: Convention = Convention {
    preserved: 0xf028,
    link: 0,
    second_link: 0,
    // rsi, rdi and r9 to r11.
    expendable: 0xec0,
    arguments: 0x3c7,
    padding: 1,
    dwarf_numbers: &[0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15],
};

#[derive(Clone, Copy, Default)]
struct Pattern {
    insn: Insn,
    /// How many bytes are the same in all instructions of this pattern.
    key_len: u8,
    /// The offset, size and usage of the displacement and of the immediate.
    fields: [Option<(u8, u8, Usage)>; 2],
}

pub struct X86_64 {
    capstone: Capstone,
    /// A trie over keys. An entry is 0, a node's index, or the complement of a pattern's index.
    nodes: Vec<[i32; 256]>,
    patterns: Vec<Pattern>,
}

impl X86_64 {
    pub fn new() -> Self {
        let capstone = Capstone::new().x86().mode(ArchMode::Mode64).detail(true).build();
        X86_64 { capstone: capstone.expect("x86 is built in"), nodes: vec![[0; 256]], patterns: Vec::new() }
    }

    fn pattern(&mut self, bytes: &[u8; 16]) -> &Pattern {
        let mut node = 0;
        for &byte in bytes {
            match self.nodes[node][usize::from(byte)] {
                0 => break,
                next @ 1.. => node = next as usize,
                pattern => return &self.patterns[!pattern as usize],
            }
        }
        let pattern = self.ask_capstone(bytes).unwrap_or_else(|| unknown(bytes));
        self.remember(&bytes[..pattern.key_len.into()]);
        self.patterns.push(pattern);
        &self.patterns[self.patterns.len() - 1]
    }

    /// Makes `key` lead to the next pattern.
    fn remember(&mut self, key: &[u8]) {
        let Some((&last, path)) = key.split_last() else { return };
        let mut node = 0;
        for &byte in path {
            if self.nodes[node][usize::from(byte)] <= 0 {
                self.nodes[node][usize::from(byte)] = self.nodes.len() as i32;
                self.nodes.push([0; 256]);
            }
            node = self.nodes[node][usize::from(byte)] as usize;
        }
        self.nodes[node][usize::from(last)] = !(self.patterns.len() as i32);
    }

    fn ask_capstone(&self, bytes: &[u8; 16]) -> Option<Pattern> {
        let insns = self.capstone.disasm_count(bytes, 0, 1).ok()?;
        let (raw, text) = (insns.first()?, Text::read(&self.capstone, bytes, 0)?);
        if text.is_any(&["ud0", "ud1", "ud2b"]) {
            // Capstone leaves out their operands, in which clang says which check has failed.
            let pattern = unknown(bytes);
            return Some(Pattern { insn: Insn { flow: Flow::Trap, ..pattern.insn }, ..pattern });
        }
        let detail = self.capstone.insn_detail(raw).ok()?;
        let encoding = detail.arch_detail().x86()?.encoding();
        let len = raw.len() as u8;
        let start = |field: Option<capstone::arch::InsnOffsetSpan>| {
            field.map(|field| field.offset).filter(|&offset| offset < len)
        };
        let immediate = start(encoding.imm).unwrap_or(len);
        let displacement = start(encoding.disp).unwrap_or(len).min(immediate);

        let mnemonic = text.mnemonic.rsplit(' ').next()?;
        let is_direct = immediate < len && displacement == immediate;
        let flow = match mnemonic {
            "nop" => Flow::Nop,
            "endbr64" => Flow::Mark,
            "int3" | "ud2" | "hlt" => Flow::Trap,
            "jmp" if is_direct => Flow::Jump,
            "call" if is_direct => Flow::Call,
            "jmp" | "ljmp" => Flow::IndirectJump,
            "call" | "lcall" => Flow::IndirectCall,
            "ret" | "retf" | "retfq" | "iretq" => Flow::Return,
            _ => Flow::Next,
        };
        let accepts = if flow == Flow::Mark { 0b11 } else { 0 };
        let plain = Insn { flow, accepts, shape: shape(mnemonic), ..Insn::default() };
        let mut insn = Insn { len: len.into(), ..text.branch(mnemonic, OPPOSITES).unwrap_or(plain) };
        let named = |ids: &[RegId]| {
            ids.iter().filter_map(|&id| register(&self.capstone.reg_name(id)?)).collect::<Vec<_>>()
        };
        insn.reads = named(detail.regs_read()).iter().fold(0, |all, (register, _)| all | register);
        for (register, is_whole) in named(detail.regs_write()) {
            *(if is_whole { &mut insn.writes } else { &mut insn.updates }) |= register;
        }
        correct_effects(&mut insn, &text, mnemonic);

        let usage = match (text.has("[rip"), mnemonic) {
            (true, "lea") => Usage::Address,
            (true, _) => Usage::Access,
            (false, _) => Usage::Constant,
        };
        // Capstone's own sizes are wrong after an operand-size prefix.
        let field = |start: u8, end: u8, usage| {
            [8, 4].into_iter().find(|&size| end - start >= size).map(|size| (start, size, usage))
        };
        let fields = [field(displacement, immediate, usage), field(immediate, len, Usage::Constant)];
        Some(Pattern { insn, key_len: displacement, fields })
    }
}

/// A register's bit, and whether writing it under this name replaces all of it.
fn register(name: &str) -> Option<(Registers, bool)> {
    const LEGACY: [&str; 8] = ["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"];
    let numbered =
        name.strip_prefix('r').and_then(|rest| rest.trim_end_matches(['d', 'w', 'b']).parse::<u8>().ok());
    let is_part = |legacy: &&str| {
        name.strip_suffix(['l', 'h']).is_some_and(|stem| stem == legacy.trim_end_matches('x'))
    };
    match numbered {
        _ if name == "rflags" => Some((FLAGS, true)),
        Some(number) => Some((1 << number, !name.ends_with(['w', 'b']))),
        None => {
            let number = LEGACY
                .iter()
                .position(|legacy| name.trim_start_matches(['r', 'e']) == *legacy || is_part(legacy))?;
            Some((1 << number, name.starts_with(['r', 'e'])))
        }
    }
}

/// Capstone lists what an instruction names, and treats the flags as one register.
fn correct_effects(insn: &mut Insn, text: &Text, mnemonic: &str) {
    let condition = ["j", "set", "cmov"].iter().find_map(|prefix| mnemonic.strip_prefix(prefix));
    let tests_flags =
        condition.is_some_and(|condition| !["b", "ae", "mp", "rcxz", "ecxz"].contains(&condition));
    let reads_flags = tests_flags || ["lahf", "pushfq", "adox", "loope", "loopne"].contains(&mnemonic);
    insn.reads = insn.reads & !FLAGS | if reads_flags { FLAGS } else { 0 };
    let words: Vec<_> = text.words().collect();
    if insn.flow == Flow::Nop
        || ["xor", "sub"].contains(&mnemonic) && words.len() == 2 && words[0] == words[1]
    {
        insn.reads = 0;
    }
    if ["test", "cmp", "bt"].contains(&mnemonic) {
        (insn.writes, insn.updates) = (insn.writes & FLAGS, 0);
    }
    if mnemonic == "syscall" {
        insn.reads |= SYSTEM_CALL_ARGUMENTS;
    }
    // The ABI passes nothing in the flags to a function that is called through a pointer.
    let obeys_abi = insn.flow == Flow::IndirectCall || insn.flow == Flow::IndirectJump && text.has("rip");
    const SETTERS: [&str; 12] =
        ["test", "cmp", "add", "sub", "and", "or", "xor", "neg", "inc", "dec", "xadd", "cmpxchg"];
    if obeys_abi
        || SETTERS.contains(&mnemonic)
        || ["comis", "ptest", "ortest"].iter().any(|part| mnemonic.contains(part))
    {
        insn.writes |= FLAGS;
    }
}

/// A register under its 64-bit name.
fn full_register(name: &str) -> Registers {
    let is_full = name.starts_with('r') && !name.ends_with(['d', 'w', 'b']);
    register(name).filter(|_| is_full).map_or(0, |(register, _)| register)
}

/// The base, offset and size of an operand such as `qword ptr [rsp + 8]`. With an index, there is no base.
fn memory_operand(operand: &str) -> Option<(Registers, u64, u8)> {
    const SIZES: [&str; 7] = ["byte", "word", "dword", "qword", "xmmword", "ymmword", "zmmword"];
    let (prefix, address) = operand.strip_suffix(']')?.split_once('[')?;
    let size = SIZES.iter().position(|size| prefix.split(' ').next() == Some(size)).map_or(0, |log| 1 << log);
    let (base, offset) = match address.split(' ').collect::<Vec<_>>()[..] {
        [base] => (base, Some(0)),
        [base, "+", offset] => (base, number(offset)),
        [base, "-", offset] => (base, number(offset).map(u64::wrapping_neg)),
        _ => ("", None),
    };
    Some(
        offset
            .filter(|_| !prefix.contains(':'))
            .map_or((0, 0, size), |offset| (full_register(base), offset, size)),
    )
}

fn moves(text: &Text) -> Vec<Move> {
    let add = |to, from, amount| Move::Add { to, from, amount };
    let pop = |to| [Move::Load { to, base: RSP, offset: 0, size: 8 }, add(RSP, RSP, 8)];
    let (first, second) = text.operands.split_once(", ").unwrap_or((&text.operands, ""));
    let (one, other) = (full_register(first), full_register(second));
    let memory = text.operands.split(", ").find_map(memory_operand);
    let load = |to| memory.map(|(base, offset, size)| Move::Load { to, base, offset, size });
    match (text.mnemonic.as_str(), memory, number(second)) {
        ("nop", ..) => Vec::new(),
        ("push", ..) => {
            let push = [add(RSP, RSP, 8u64.wrapping_neg()), Move::Store { from: one, base: RSP, offset: 0 }];
            load(0).into_iter().chain(push).collect()
        }
        ("pop", ..) => pop(one).into(),
        ("leave", ..) => [add(RSP, RBP, 0)].into_iter().chain(pop(RBP)).collect(),
        ("lea", Some((base, offset, _)), _) => vec![add(one, base, offset)],
        ("mov", None, _) => vec![add(one, other, 0)],
        ("add", None, Some(amount)) => vec![add(one, one, amount)],
        ("sub", None, Some(amount)) => vec![add(one, one, amount.wrapping_neg())],
        (name, Some((base, offset, _)), _) if name.contains("mov") && first.ends_with(']') => {
            vec![Move::Store { from: other, base, offset }]
        }
        (name, ..) => load(if name == "mov" { one } else { 0 }).into_iter().collect(),
    }
}

/// Capstone lacks many AVX-512 instructions and some recent ones. All have a ModRM byte, which gives their
/// length and their pc-relative operand.
fn unknown(bytes: &[u8; 16]) -> Pattern {
    let is_prefix = |byte: &&u8| matches!(byte, 0x2e | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    let start = bytes[..4].iter().take_while(is_prefix).count();
    let (map, opcode) = match bytes[start..] {
        [0xc5, ..] => (1, start + 2),
        [0xc4, map, ..] => (map & 0x1f, start + 3),
        [0x62, map, ..] => (map & 7, start + 4),
        [0x0f, 0x38, ..] => (2, start + 2),
        [0x0f, 0x3a, ..] => (3, start + 2),
        [0x0f, ..] => (1, start + 1),
        _ => {
            return Pattern {
                insn: Insn { len: 1, flow: Flow::Unknown, ..Insn::default() },
                ..Pattern::default()
            };
        }
    };
    let (mode, memory) = (bytes[opcode + 1] >> 6, bytes[opcode + 1] & 7);
    let has_sib = mode != 3 && memory == 4;
    let base = if has_sib { bytes[opcode + 2] & 7 } else { memory };
    let displacement = match (mode, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    let has_immediate = map == 3 || map == 1 && matches!(bytes[opcode], 0x70..=0x73 | 0xc2 | 0xc4..=0xc6);
    let key_len = opcode as u8 + 2 + u8::from(has_sib);
    let len = (key_len + displacement + u8::from(has_immediate)).min(15).into();
    let relative = Some((key_len, 4, Usage::Access)).filter(|_| (mode, memory) == (0, 5));
    Pattern { insn: Insn { len, flow: Flow::Unknown, ..Insn::default() }, key_len, fields: [relative, None] }
}

impl InsnDecoder for X86_64 {
    fn decode(&mut self, image: &ElfFile, address: u64) -> Insn {
        let memory = image.memory(address);
        let bytes = memory
            .first_chunk()
            .copied()
            .unwrap_or_else(|| std::array::from_fn(|index| memory.get(index).copied().unwrap_or(0)));
        let pattern = self.pattern(&bytes);
        let mut insn = Insn { address, ..pattern.insn };
        if usize::from(insn.len) > memory.len() {
            return Insn::missing(address);
        }
        let all = u128::from_le_bytes(bytes);
        let signed = |start: u8, size: u8| sign_extend((all >> (8 * start)) as u64, 8 * u32::from(size));
        if insn.is_direct() {
            insn.target = insn
                .end()
                .wrapping_add(signed(pattern.key_len, (insn.len as u8 - pattern.key_len).clamp(1, 4)));
            return insn;
        }
        insn.shape = all & ((1 << (8 * insn.len)) - 1);
        insn.has_payload = insn.flow == Flow::Nop && insn.shape >> (8 * pattern.key_len) != 0;
        for (index, &(offset, size, usage)) in pattern.fields.iter().flatten().enumerate() {
            let origin = if usage == Usage::Constant { 0 } else { insn.end() };
            let value = origin.wrapping_add(signed(offset, size));
            insn.operands[index] = Some(Operand { usage, value, offset });
            insn.shape &= !(((1 << (8 * size)) - 1) << (8 * offset));
        }
        insn
    }

    fn probes(&self) -> &'static ProbeForms {
        &PROBES
    }

    fn alignment(&self) -> usize {
        1
    }

    fn stack_pointer(&self) -> Registers {
        RSP
    }

    fn frame_pointer(&self) -> Registers {
        RBP
    }

    fn convention(&self) -> &'static Convention {
        &CONVENTION
    }

    fn form(&self, image: &ElfFile, insn: &Insn) -> Option<Form> {
        let sized = |name: &str| {
            let size = match name.as_bytes() {
                [b'r', .., size @ (b'd' | b'w' | b'b')] => *size,
                [b'r', ..] => b'q',
                [b'e', ..] => b'd',
                [.., b'l'] => b'b',
                [.., b'h'] => b'h',
                _ => b'w',
            };
            Some((register(name)?.0, char::from(size)))
        };
        Some(Form::new(&self.text(image, insn.address)?, insn, OPPOSITES, sized))
    }

    fn moves(&self, text: &Text) -> Vec<Move> {
        moves(text)
    }

    fn capstone(&self) -> &Capstone {
        &self.capstone
    }
}
