//! Finds control flow and address operands in x86-64 code.

use std::ops::Range;

use iced_x86::{
    Code as Opcode, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};
use object::elf;

use super::lengths::{Field, Known, Lengths};
use crate::arch::{Code, Flaw, Flow, Insn, Operand, Usage};
use crate::elf::{Image, Relocation, integer};

pub(super) fn decoder(bytes: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE)
}

pub(super) fn classify(instruction: &Instruction) -> Insn {
    let flow = match instruction.flow_control() {
        FlowControl::Next => match instruction.mnemonic() {
            Mnemonic::Nop => Flow::Nop,
            Mnemonic::Endbr64 => Flow::Mark,
            Mnemonic::Hlt => Flow::Trap,
            _ => Flow::Next,
        },
        FlowControl::UnconditionalBranch => Flow::Jump,
        FlowControl::ConditionalBranch => Flow::Branch,
        FlowControl::Call if instruction.is_call_near() => Flow::Call,
        FlowControl::IndirectCall => Flow::IndirectCall,
        FlowControl::IndirectBranch => Flow::IndirectJump,
        FlowControl::Return => Flow::Return,
        FlowControl::Exception => Flow::Trap,
        FlowControl::Interrupt if instruction.code() == Opcode::Int3 => Flow::Trap,
        FlowControl::Call | FlowControl::Interrupt | FlowControl::XbeginXabortXend => Flow::Next,
    };
    Insn {
        address: instruction.ip(),
        target: instruction.near_branch_target(),
        len: instruction.len() as u8,
        flow,
    }
}

pub(super) fn decode(lengths: &Lengths, image: &Image, range: Range<u64>, code: &mut Code) {
    let (bytes, ahead) = (image.bytes_in(range.clone()), image.bytes_from(range.start));
    let mut decoder = decoder(bytes, range.start);
    let mut relocations = image.relocations_in(range.clone());
    let mut instruction = Instruction::default();
    let guesses = !image.has_emitted_relocations() && !image.is_position_independent();
    let mut follows_tls = false;
    let mut address = range.start;
    while address < range.end {
        let offset = (address - range.start) as usize;
        // The table looks past a short instruction, so it is given what follows in the section.
        let known = lengths.get(&ahead[offset..], address).filter(|Known { insn, .. }| {
            insn.end() <= range.end && !(guesses && insn.len >= 5 && !insn.is_direct())
        });
        if let Some(known @ Known { insn, field, .. }) = known {
            let mut own = relocations.sites_and_kinds().take_while(|&(site, _)| site < insn.end()).peekable();
            let (is_relocated, is_relative) =
                (own.peek().is_some(), matches!(field, Field::Target | Field::Relative));
            if own.all(|(_, kind)| is_relative && matches!(role(kind), Role::Relative | Role::Got)) {
                if is_relocated {
                    relocations.skip_to(insn.end());
                    follows_tls = false;
                }
                if field == Field::Relative {
                    code.operands.push(relative_operand(&known, &ahead[offset..]));
                }
                code.insns.push(insn);
                address = insn.end();
                continue;
            }
        }

        decoder.set_position(offset).expect("the offset is in the range");
        decoder.set_ip(address);
        decoder.decode_out(&mut instruction);
        let insn = classify(&instruction);
        lengths.learn(&ahead[offset..], &instruction, insn);
        code.insns.push(insn);
        address = insn.end();
        if instruction.is_invalid() {
            code.flag(Flaw::Undecodable);
        } else if instruction.mnemonic() == Mnemonic::Xbegin {
            code.flag(Flaw::Unsupported);
            code.strays.push(insn.target);
        } else if insn.flow == Flow::Branch && !instruction.is_jcc_short_or_near() && insn.len != 2 {
            code.flag(Flaw::Unsupported);
        }

        let is_relative = instruction.is_ip_rel_memory_operand();
        let memory_usage = if instruction.mnemonic() == Mnemonic::Lea { Usage::Whole } else { Usage::Access };
        if is_relative {
            let offset = decoder.get_constant_offsets(&instruction).displacement_offset();
            let operand =
                Operand::new(&insn, memory_usage, insn.address, instruction.ip_rel_memory_address());
            code.operands.push(Operand { field: (offset as u8, 4), ..operand });
            if instruction.memory_base() == Register::EIP {
                code.flag(Flaw::Unsupported);
            }
        }

        if guesses && !insn.is_direct() {
            guess_addresses(image, &decoder, &instruction, &insn, code);
        }

        while let Some(relocation) = relocations.next_before(insn.end()) {
            // Relaxing a dynamic TLS access removes the call, but not the call's relocation.
            let was_tls_call = std::mem::replace(&mut follows_tls, is_dynamic_tls(&relocation));
            let role = role(relocation.kind);
            let is_explained = match role {
                Role::Inert => true,
                Role::Relative | Role::Got => is_relative || insn.is_direct() || was_tls_call,
                Role::Absolute(_) | Role::Offset | Role::Unknown => false,
            };
            if is_explained {
                continue;
            }
            let start = (relocation.site - insn.address) as usize;
            let offsets = decoder.get_constant_offsets(&instruction);
            let (usage, size) = if offsets.has_immediate() && start == offsets.immediate_offset() {
                (Usage::Whole, offsets.immediate_size())
            } else if offsets.has_displacement() && start == offsets.displacement_offset() && !is_relative {
                (memory_usage, offsets.displacement_size())
            } else {
                (Usage::Access, 0)
            };
            // In a file that is not position-independent, linkers relax a GOT load to an immediate.
            if role == Role::Absolute(size) || (role == Role::Got && size == 4 && has_immediate(&instruction))
            {
                let target = integer(&bytes[(relocation.site - range.start) as usize..][..size], false);
                let operand = Operand::new(&insn, usage, 0, target);
                code.operands.push(Operand { field: (start as u8, size as u8), ..operand });
                continue;
            }
            code.strays.extend([relocation.target(), relocation.symbol.address]);
            match role {
                Role::Relative => code.strays.push(relocation.target().wrapping_add(4)),
                Role::Offset => continue,
                _ => {}
            }
            code.flag(Flaw::Unsupported);
        }
    }
}

fn relative_operand(known: &Known, bytes: &[u8]) -> Operand {
    let (insn, start) = (known.insn, known.field_range().start);
    let target = insn.end().wrapping_add(integer(&bytes[start.into()..][..4], true));
    let usage = if known.is_lea() { Usage::Whole } else { Usage::Access };
    Operand { field: (start, 4), ..Operand::new(&insn, usage, insn.address, target) }
}

/// In a file with fixed addresses and no relocations, any constant that lies in the image may be an address.
fn guess_addresses(
    image: &Image,
    decoder: &Decoder,
    instruction: &Instruction,
    insn: &Insn,
    code: &mut Code,
) {
    let offsets = decoder.get_constant_offsets(instruction);
    let displacement = (offsets.displacement_offset(), offsets.displacement_size());
    let displacement = Some(displacement).filter(|_| !instruction.is_ip_rel_memory_operand());
    let fields = displacement.into_iter().chain([(offsets.immediate_offset(), offsets.immediate_size())]);
    for (start, size) in fields.filter(|&(_, size)| size >= 4) {
        let target = image.integer_at(insn.address + start as u64, size as u8, false).unwrap_or(0);
        if image.loads().any(|load| (load.address..=load.address + load.memory_size).contains(&target)) {
            code.operands.push(Operand {
                field: (start as u8, size as u8),
                ..Operand::new(insn, Usage::Guess, 0, target)
            });
        }
    }
}

fn has_immediate(instruction: &Instruction) -> bool {
    instruction.op_kinds().any(|kind| matches!(kind, OpKind::Immediate32 | OpKind::Immediate32to64))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Inert,
    Absolute(usize),
    Relative,
    Got,
    /// A distance from the GOT, which does not depend on where the instruction is.
    Offset,
    Unknown,
}

fn is_dynamic_tls(relocation: &Relocation) -> bool {
    matches!(relocation.kind, elf::R_X86_64_TLSGD | elf::R_X86_64_TLSLD)
}

fn role(kind: elf::RelocationType) -> Role {
    match kind {
        elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 | elf::R_X86_64_PC8 | elf::R_X86_64_GOTPC32 => {
            Role::Relative
        }
        elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => Role::Got,
        elf::R_X86_64_32 | elf::R_X86_64_32S => Role::Absolute(4),
        elf::R_X86_64_64 => Role::Absolute(8),
        elf::R_X86_64_GOTOFF64 | elf::R_X86_64_PLTOFF64 | elf::R_X86_64_GOT64 | elf::R_X86_64_GOT32 => {
            Role::Offset
        }
        elf::R_X86_64_NONE
        | elf::R_X86_64_SIZE32
        | elf::R_X86_64_SIZE64
        | elf::R_X86_64_TLSGD
        | elf::R_X86_64_TLSLD
        | elf::R_X86_64_DTPOFF32
        | elf::R_X86_64_DTPOFF64
        | elf::R_X86_64_GOTTPOFF
        | elf::R_X86_64_TPOFF32
        | elf::R_X86_64_TPOFF64
        | elf::R_X86_64_GOTPC32_TLSDESC
        | elf::R_X86_64_TLSDESC_CALL => Role::Inert,
        _ => Role::Unknown,
    }
}
