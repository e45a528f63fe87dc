//! Frames and renaming on x86-64.

use iced_x86::{
    Code, Encoder, EncodingKind, Instruction, InstructionInfoFactory, MemoryOperand, Mnemonic, OpKind,
    Register as Named,
};

use super::decode::decoder;
use super::effects::{self, register};
use super::{CARRY, OTHER_FLAGS, RCX, X86_64};
use crate::arch::{Arch, Bytes, Condition, FrameOp, Reframe, Register, Registers, Rename, Slots, bytes};

fn whole(register: Register) -> Named {
    Named::RAX + u32::from(register.0)
}

/// The part of `to` that `part` is of its own register.
fn same_part(part: Named, to: Register) -> Option<Named> {
    let number = u32::from(to.0);
    match part.size() {
        _ if (Named::AH..=Named::BH).contains(&part) => (number < 4).then(|| Named::AH + number),
        1 => Some(Named::AL + if number < 4 { number } else { number + 4 }),
        2 => Some(Named::AX + number),
        4 => Some(Named::EAX + number),
        _ => Some(whole(to)),
    }
}

fn encode(instruction: &Instruction) -> Option<Bytes> {
    let mut encoder = Encoder::new(64);
    encoder.encode(instruction, 0).ok()?;
    Some(bytes(&encoder.take_buffer()))
}

fn has_memory_operand(instruction: &Instruction) -> bool {
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
}

impl Reframe for X86_64 {
    fn frame_op(&self, insn: &[u8]) -> Option<FrameOp> {
        let instruction = decoder(insn, 0).decode();
        let named = |index| Some(instruction.op_register(index)).filter(|named| named.is_gpr64());
        let general = |index| named(index).filter(|&named| named != Named::RSP).and_then(register);
        let is_stack_pointer = |index| named(index) == Some(Named::RSP);
        let is_on_stack =
            (instruction.memory_base(), instruction.memory_index(), instruction.segment_prefix())
                == (Named::RSP, Named::None, Named::None);
        let offset = is_on_stack.then_some(instruction.memory_displacement64() as i64);
        let amount = || instruction.try_immediate(1).ok().map(|amount| amount as i64);
        Some(match instruction.mnemonic() {
            Mnemonic::Push => FrameOp::Store { step: -8, slots: Slots::one(general(0)?, 0) },
            Mnemonic::Pop => FrameOp::Load { slots: Slots::one(general(0)?, 0), step: 8 },
            Mnemonic::Add if is_stack_pointer(0) => FrameOp::Step(amount()?),
            Mnemonic::Sub if is_stack_pointer(0) => FrameOp::Step(-amount()?),
            Mnemonic::Lea if is_stack_pointer(0) => FrameOp::Step(offset?),
            Mnemonic::Lea => FrameOp::Point { to: general(0)?, offset: offset? },
            Mnemonic::Mov => match (instruction.op0_kind(), instruction.op1_kind()) {
                (OpKind::Memory, _) => FrameOp::Store { step: 0, slots: Slots::one(general(1)?, offset?) },
                (_, OpKind::Memory) => FrameOp::Load { slots: Slots::one(general(0)?, offset?), step: 0 },
                _ if is_stack_pointer(1) => FrameOp::Point { to: general(0)?, offset: 0 },
                _ => FrameOp::Copy { to: general(0)?, from: general(1)? },
            },
            _ => return None,
        })
    }

    fn encode_frame_op(&self, op: FrameOp) -> Option<Bytes> {
        let above = |offset| MemoryOperand::with_base_displ(Named::RSP, offset);
        let instruction = match op {
            FrameOp::Step(step) => Instruction::with2(Code::Lea_r64_m, Named::RSP, above(step)),
            FrameOp::Point { to, offset: 0 } => Instruction::with2(Code::Mov_rm64_r64, whole(to), Named::RSP),
            FrameOp::Point { to, offset } => Instruction::with2(Code::Lea_r64_m, whole(to), above(offset)),
            FrameOp::Copy { to, from } => Instruction::with2(Code::Mov_rm64_r64, whole(to), whole(from)),
            FrameOp::Store { step, slots: Slots { first, second: None, offset } } => match (step, offset) {
                (-8, 0) => Instruction::with1(Code::Push_r64, whole(first)),
                (0, _) => Instruction::with2(Code::Mov_rm64_r64, above(offset), whole(first)),
                _ => return None,
            },
            FrameOp::Load { slots: Slots { first, second: None, offset }, step } => match (step, offset) {
                (8, 0) => Instruction::with1(Code::Pop_r64, whole(first)),
                (0, _) => Instruction::with2(Code::Mov_r64_rm64, whole(first), above(offset)),
                _ => return None,
            },
            _ => return None,
        };
        encode(&instruction.ok()?)
    }

    fn rename(&self, insn: &[u8], rename: Rename) -> Option<Bytes> {
        let old = decoder(insn, 0).decode();
        matches!(old.encoding(), EncodingKind::Legacy | EncodingKind::VEX).then_some(())?;
        let renamed = |part| register(part).map_or(Some(part), |whole| same_part(part, rename(whole)));
        let mut new = old;
        for index in (0..old.op_count()).filter(|&index| old.op_kind(index) == OpKind::Register) {
            new.set_op_register(index, renamed(old.op_register(index))?);
        }
        if has_memory_operand(&old) {
            new.set_memory_base(renamed(old.memory_base())?);
            new.set_memory_index(renamed(old.memory_index())?);
        }

        // Some registers are implied, and the same one may be both implied and named.
        let before = self.describe(insn, 0).1;
        let after = if new == old { before } else { effects::of(&new, &mut InstructionInfoFactory::new()) };
        let all_renamed = |registers: Registers| registers.iter().map(rename).collect::<Registers>();
        if after.clobbers != all_renamed(before.clobbers) || after.reads != all_renamed(before.reads) {
            return None;
        }
        if new == old {
            return Some(bytes(insn));
        }
        // `(%rbp)` has a displacement of 0, which other bases do without.
        if new.memory_displ_size() == 1 && new.memory_displacement64() == 0 {
            new.set_memory_displ_size(0);
        }
        encode(&new)
    }

    fn offset_from(&self, insn: &[u8], base: Register) -> Option<i64> {
        let instruction = decoder(insn, 0).decode();
        let is_named =
            (0..instruction.op_count()).any(|index| register(instruction.op_register(index)) == Some(base));
        let is_only_base = has_memory_operand(&instruction)
            && instruction.memory_base() == whole(base)
            && register(instruction.memory_index()) != Some(base)
            && !instruction.is_stack_instruction();
        (is_only_base && !is_named).then_some(instruction.memory_displacement64() as i64)
    }

    fn tested(&self, condition: Condition) -> Registers {
        let counter =
            if super::encode::tests_counter(condition) { Registers::of(&[RCX]) } else { Registers::NONE };
        counter | Registers::of(&[CARRY, OTHER_FLAGS])
    }

    fn rename_condition(&self, condition: Condition, _rename: Rename) -> Condition {
        condition
    }
}
