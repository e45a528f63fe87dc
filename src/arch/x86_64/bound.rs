//! Finds the check that bounds the index of a jump table, by reading back from the jump.
//!
//! A compiler compares only as many bytes as the index has, and knows the others to be zero.

use iced_x86::{ConditionCode, Instruction, InstructionInfoFactory, Mnemonic, OpKind};

use super::decode::decoder;
use super::effects;
use crate::arch::{Passed, Register, Registers};

/// Where a value is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Register(Register),
    /// Its base, its index with the scale, and its displacement.
    Memory(Option<Register>, Option<(Register, u32)>, u64),
}

impl Holder {
    fn of(instruction: &Instruction, operand: u32) -> Option<Holder> {
        use iced_x86::Register::{AH, BH, CH, DH};
        match instruction.op_kind(operand) {
            OpKind::Register if [AH, BH, CH, DH].contains(&instruction.op_register(operand)) => None,
            OpKind::Register => effects::register(instruction.op_register(operand)).map(Holder::Register),
            // Here no instruction has an address to be relative to.
            OpKind::Memory if !instruction.is_ip_rel_memory_operand() => {
                let index = effects::register(instruction.memory_index())
                    .map(|index| (index, instruction.memory_index_scale()));
                Some(Holder::Memory(
                    effects::register(instruction.memory_base()),
                    index,
                    instruction.memory_displacement64(),
                ))
            }
            _ => None,
        }
    }

    fn is_changed_by(self, clobbers: Registers) -> bool {
        match self {
            Holder::Register(register) => clobbers.contains(register),
            Holder::Memory(base, index, _) => {
                base.into_iter().chain(index.map(|index| index.0)).any(|register| clobbers.contains(register))
            }
        }
    }
}

pub(super) fn largest(path: &mut dyn Iterator<Item = Passed>, index: Register) -> Option<u64> {
    let mut factory = InstructionInfoFactory::new();
    // What the index is a copy of, and the bound that its width gives.
    let (mut source, mut by_width) = (Holder::Register(index), None);
    // How far below its operand the next comparison has found its subject; and the latest comparison of something else.
    let (mut margin, mut checked) = (None, None::<(Holder, u64)>);
    for Passed { bytes, is_taken } in path {
        let instruction = decoder(bytes, 0).decode();
        let clobbers = effects::of(&instruction, &mut factory).clobbers;
        let constant = instruction.try_immediate(1).ok();
        if instruction.is_jcc_short_or_near() {
            margin = match (instruction.condition_code(), is_taken) {
                (ConditionCode::a, false) | (ConditionCode::be, true) => Some(0),
                (ConditionCode::ae, false) | (ConditionCode::b, true) => Some(1),
                _ => margin,
            };
        } else if instruction.is_call_near() || instruction.is_call_near_indirect() {
            break;
        } else if instruction.rflags_modified() != 0
            && let Some(margin) = margin.take()
            && instruction.mnemonic() == Mnemonic::Cmp
        {
            let width = match instruction.op0_kind() {
                OpKind::Register => instruction.op0_register().size(),
                _ => instruction.memory_size().size(),
            };
            let bound =
                constant.and_then(|constant| (constant & u64::MAX >> (64 - 8 * width)).checked_sub(margin));
            checked = Holder::of(&instruction, 0).zip(bound).or(checked);
        }
        if let Some((_, bound)) = checked.filter(|&(subject, _)| subject == source) {
            return Some(bound);
        }
        if source.is_changed_by(clobbers) {
            match (instruction.mnemonic(), Holder::of(&instruction, 1), source) {
                (Mnemonic::And, None, Holder::Register(_)) if instruction.op0_register().size() >= 4 => {
                    return constant.or(by_width);
                }
                (mnemonic @ (Mnemonic::Mov | Mnemonic::Movzx), from, Holder::Register(_))
                    if instruction.op0_register().size() >= 4 =>
                {
                    let is_byte =
                        instruction.op1_register().is_gpr8() || instruction.memory_size().size() == 1;
                    by_width =
                        by_width.or((mnemonic == Mnemonic::Movzx && is_byte).then_some(u8::MAX.into()));
                    let Some(from) = from else { break };
                    source = from;
                }
                _ => break,
            }
        }
        checked = checked.filter(|(subject, _)| !subject.is_changed_by(clobbers));
        if let Some((_, bound)) = checked.filter(|&(subject, _)| subject == source) {
            return Some(bound);
        }
    }
    by_width
}
