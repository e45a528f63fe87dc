//! Register effects of x86-64 instructions.

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, OpKind,
    RflagsBits,
};

use super::{CARRY, OTHER_FLAGS, RAX, RDX, RSP};
use crate::arch::{Effects, Memory, Op, Register, Registers, Traffic, Width};

pub(super) fn register(register: iced_x86::Register) -> Option<Register> {
    register.is_gpr().then(|| Register(register.full_register().number() as u8))
}

pub(super) fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Effects {
    let mut effects = Effects { op: operation(instruction).unwrap_or_default(), ..Effects::default() };
    // With a source of zero, these leave their destination as it was.
    let may_keep = matches!(instruction.mnemonic(), Mnemonic::Bsf | Mnemonic::Bsr);
    for used in factory.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE).used_registers() {
        let Some(whole) = register(used.register()).map(Registers::from) else { continue };
        match used.access() {
            OpAccess::Write if used.register().size() >= 4 && !may_keep => effects.writes |= whole,
            OpAccess::Read | OpAccess::CondRead => effects.reads |= whole,
            OpAccess::None | OpAccess::NoMemAccess => {}
            _ => {
                effects.reads |= whole;
                effects.clobbers |= whole;
            }
        }
    }
    add_flags(instruction, &mut effects);
    // The shadow stack's pointer tells the depth of calls too.
    if matches!(
        instruction.mnemonic(),
        Mnemonic::Rdsspd | Mnemonic::Rdsspq | Mnemonic::Incsspd | Mnemonic::Incsspq
    ) {
        effects.reads |= Registers::of(&[RSP]);
    }
    // A function that is called through a pointer, or through the GOT, follows the ABI and takes no flags.
    if instruction.is_call_near_indirect()
        || (instruction.is_jmp_near_indirect() && instruction.is_ip_rel_memory_operand())
    {
        effects.writes |= Registers::of(&[CARRY, OTHER_FLAGS]);
    }
    match instruction.flow_control() {
        FlowControl::Call | FlowControl::IndirectCall | FlowControl::Interrupt => {
            let is_system_call = !instruction.is_call_near() && !instruction.is_call_near_indirect();
            if is_system_call {
                (effects.reads, effects.writes) = (Registers::ALL, Registers::NONE);
            }
            Effects { op: Op::Fetch, ..effects }.clobbering(effects.writes | Registers::of(&[RAX, RDX]))
        }
        _ => effects.clobbering(effects.writes),
    }
}

fn add_flags(instruction: &Instruction, effects: &mut Effects) {
    const OTHERS: u32 = RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF;
    // A shift or a repeated comparison with a count of zero leaves the flags as they were.
    let is_counted = (0..instruction.op_count())
        .any(|index| instruction.op_register(index) == iced_x86::Register::CL)
        || instruction.is_string_instruction();
    for (bits, flags) in [(RflagsBits::CF, Registers::of(&[CARRY])), (OTHERS, Registers::of(&[OTHER_FLAGS]))]
    {
        if instruction.rflags_read() & bits != 0 {
            effects.reads |= flags;
        }
        if instruction.rflags_modified() & bits == bits && !is_counted {
            effects.writes |= flags;
        }
    }
}

fn operation(instruction: &Instruction) -> Option<Op> {
    let operand = |index| register(instruction.op_register(index));
    let is_word = |index| instruction.op_register(index).is_gpr64();
    let memory = memory_operand(instruction);
    let source_kind = instruction.op1_kind();
    Some(match instruction.mnemonic() {
        Mnemonic::Jmp => operand(0).map_or(Op::Fetch, Op::JumpTo),
        Mnemonic::Cdqe => Op::Move { to: Register(RAX as u8), from: Register(RAX as u8), width: Width::I32 },
        Mnemonic::Mov if instruction.op0_kind() == OpKind::Memory && is_word(1) => {
            Op::Store { from: operand(1)?, to: memory }
        }
        Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsx | Mnemonic::Movsxd => {
            let to = operand(0).filter(|_| instruction.op0_register().size() >= 4)?;
            let signed = matches!(instruction.mnemonic(), Mnemonic::Movsx | Mnemonic::Movsxd);
            let width = |size: usize| Width { bytes: size as u8, signed };
            match source_kind {
                OpKind::Memory => {
                    Op::Load { to, from: memory, width: width(instruction.memory_size().size()) }
                }
                OpKind::Register => {
                    Op::Move { to, from: operand(1)?, width: width(instruction.op1_register().size()) }
                }
                _ => Op::Constant { to },
            }
        }
        Mnemonic::Lea => match (operand(0)?, memory) {
            (to, Memory { base: None, index: None, .. }) => Op::Constant { to },
            (to, Memory { base: Some(from), index: None, .. }) => Op::AddImmediate { to, from },
            (to, Memory { base: Some(left), index: Some(right), offset: 0 }) => Op::Add {
                to,
                left,
                right,
                width: Width::WORD,
                shift: instruction.memory_index_scale().ilog2() as u8,
            },
            _ => return None,
        },
        Mnemonic::Add if is_word(0) => match (operand(0)?, source_kind) {
            (to, OpKind::Register) => {
                Op::Add { to, left: to, right: operand(1)?, width: Width::WORD, shift: 0 }
            }
            (to, _) => Op::AddImmediate { to, from: to },
        },
        Mnemonic::Pop | Mnemonic::Xchg | Mnemonic::Movq => Op::Fetch,
        _ if instruction.condition_code() != iced_x86::ConditionCode::None && is_word(0) => Op::Fetch,
        _ => return None,
    })
}

fn memory_operand(instruction: &Instruction) -> Memory {
    Memory {
        base: register(instruction.memory_base()),
        index: register(instruction.memory_index()),
        offset: instruction.memory_displacement64() as i64,
    }
}

pub(super) fn traffic(instruction: &Instruction) -> Traffic {
    let (mnemonic, pushed) = (instruction.mnemonic(), instruction.stack_pointer_increment().into());
    let is_stored_to = instruction.op0_kind() == OpKind::Memory && mnemonic == Mnemonic::Mov;
    let reads_operand = instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && !is_stored_to
        && !matches!(mnemonic, Mnemonic::Lea | Mnemonic::Nop);
    let top = Memory { base: Some(Register(RSP as u8)), ..Memory::default() };
    let amount = || {
        instruction.try_immediate(1).ok().filter(|_| instruction.op0_register() == iced_x86::Register::RSP)
    };
    Traffic {
        reads: if mnemonic == Mnemonic::Pop {
            Some(top)
        } else {
            reads_operand.then(|| memory_operand(instruction))
        },
        stack_step: match mnemonic {
            Mnemonic::Add => amount().unwrap_or(0) as i64,
            Mnemonic::Sub => -(amount().unwrap_or(0) as i64),
            Mnemonic::Push | Mnemonic::Pop => pushed,
            _ => 0,
        },
    }
}
