//! x86-64 instructions as stale profiles know them. LLVM's mnemonics are AT&T's, with size suffixes.

use std::sync::LazyLock;

use iced_x86::{Code as Opcode, Instruction, OpKind};

use crate::arch::Fingerprint;

/// A larger constant may be an address, in a file that is not position-independent.
const LARGEST_PLAIN_CONSTANT: u64 = 0xffff;

static MNEMONICS: LazyLock<Vec<String>> = LazyLock::new(|| Opcode::values().map(llvm_mnemonic).collect());

/// Works from iced's name for the opcode, such as `Movzx_r32_rm8`. To LLVM a condition is an operand, and
/// any fixed text before the first operand belongs to the mnemonic.
fn llvm_mnemonic(opcode: Opcode) -> String {
    let form = format!("{opcode:?}").to_lowercase();
    let name = format!("{:?}", opcode.mnemonic()).to_lowercase();
    let suffix = |operand: Option<&str>| match operand.unwrap_or_default() {
        "r8" | "rm8" | "m8" | "al" => "b",
        "r16" | "rm16" | "m16" | "ax" => "w",
        "r32" | "rm32" | "m32" | "eax" => "l",
        "r64" | "rm64" | "m64" | "rax" => "q",
        _ => "",
    };
    let (first, second) = (suffix(form.split('_').nth(1)), suffix(form.split('_').nth(2)));
    match name.as_str() {
        "cwde" => "cwtl".into(),
        "cdqe" => "cltq".into(),
        "cdq" => "cltd".into(),
        "cqo" => "cqto".into(),
        "ret" | "call" | "push" if !form.contains("rm64") => name + "q",
        "call" | "jmp" if first == "q" => name + "q*",
        "mov" if opcode == Opcode::Mov_r64_imm64 => "movabsq".into(),
        "movzx" | "movsx" | "movsxd" => format!("{}{second}{first}", &name[..4]),
        _ if name.starts_with("cmov") => "cmov".into(),
        _ if name.starts_with("set") => "set".into(),
        _ if form.contains("_xmm") || name.starts_with("prefetch") => name,
        _ if form.ends_with("_cl") => name + first + "%cl,",
        _ => name + first,
    }
}

pub(super) fn of(instruction: &Instruction) -> Fingerprint {
    let plain =
        |value: u64| if (value as i32).unsigned_abs() as u64 <= LARGEST_PLAIN_CONSTANT { value } else { 0 };
    let operand = |index| match instruction.op_kind(index) {
        OpKind::Register => instruction.op_register(index) as u64,
        OpKind::Memory => (instruction.memory_base() as u64) << 8 | instruction.memory_index() as u64,
        _ => instruction.try_immediate(index).map_or(0, plain),
    };
    let bits = (0..instruction.op_count())
        .fold(instruction.mnemonic() as u64, |bits, index| bits.rotate_left(16) ^ operand(index));
    Fingerprint { mnemonic: &MNEMONICS[instruction.code() as usize], bits }
}
