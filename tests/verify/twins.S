// One program with harmless variants and harmful ones, which differ only in bytes that stay where they are.
// A macro chooses each harmful variant. Functions named fixed_* do not move. The program is never run.

#define FUNCTION(name) .text; .p2align 4; .globl name; .type name, %function; name: .cfi_startproc
#define END(name) .cfi_endproc; .size name, . - name

#if defined __x86_64__
#define WORK add $1, %eax; add $2, %eax; add $3, %eax
#define CALL call
#define JUMP jmp
#define ENTER
#define LEAVE ret
#define ADDRESS(name) lea name(%rip), %rax
#define FROM_GOT(name) mov name@GOTPCREL(%rip), %rax
#define DISPATCH jmp *(%rdi)
#elif defined __aarch64__
#define WORK add x0, x0, 1; add x0, x0, 2; add x0, x0, 3
#define CALL bl
#define JUMP b
#define ENTER stp x29, x30, [sp, -16]!
#define LEAVE ldp x29, x30, [sp], 16; ret
#define ADDRESS(name) adrp x0, name; add x0, x0, :lo12:name
#define FROM_GOT(name) adrp x0, :got:name; ldr x0, [x0, :got_lo12:name]
#define DISPATCH ldr x1, [x1]; br x1
#else
        .option norelax
        .option norvc
#define WORK addi a0, a0, 1; addi a0, a0, 2; addi a0, a0, 3
#define CALL call
#define JUMP j
#define ENTER addi sp, sp, -16; sd ra, 8(sp)
#define LEAVE ld ra, 8(sp); addi sp, sp, 16; ret
#define ADDRESS(name) lla a0, name
#define FROM_GOT(name) lga a0, name
#define DISPATCH ld a1, 0(a1); jr a1
#endif

FUNCTION(_start)
        ENTER
        CALL caller
        CALL tagged
        CALL lists_return
        LEAVE
END(_start)

FUNCTION(fixed_other)
        WORK
        ret
END(fixed_other)

// A leaf that is inlined, unless the program uses its address.
FUNCTION(leaf)
        WORK
        ret
END(leaf)

FUNCTION(caller)
        ENTER
        CALL leaf
        CALL leaf
        CALL leaf
        LEAVE
END(caller)

FUNCTION(fixed_taker)
#ifdef COMPUTES_LEAF
        ADDRESS(leaf)
#else
        ADDRESS(fixed_other)
#endif
#ifdef LOADS_LEAF
        FROM_GOT(leaf)
#else
        FROM_GOT(fixed_other)
#endif
        ret
END(fixed_taker)

// Calls whose callee may read what follows them: a no-op with an operand, and a call that is encoded anew.
FUNCTION(tagged)
        ENTER
#ifdef __x86_64__
        CALL fixed_tag_reader
        nopl 0x1234(%rax)
#endif
        CALL fixed_code_reader
        CALL fixed_other
        LEAVE
END(tagged)

#ifdef __x86_64__
FUNCTION(fixed_tag_reader)
#if defined READS_TAG
        mov (%rsp), %rax
        mov 3(%rax), %eax
#elif defined HANDS_ON_RETURN_ADDRESS
        mov (%rsp), %rax
        mov 3(%rdi), %edx
#else
        mov (%r12), %rax
        mov 3(%rax), %eax
#endif
        ret
END(fixed_tag_reader)
#endif

// It goes through the stack, as unoptimized code does.
FUNCTION(fixed_code_reader)
#if defined __x86_64__
#ifdef READS_CODE
#define OFFSET 8
#else
#define OFFSET 16
#endif
        push %rbp
        mov %rsp, %rbp
        mov OFFSET(%rbp), %rax
        mov %rax, -8(%rbp)
        mov -8(%rbp), %rdx
        mov 1(%rdx), %eax
        pop %rbp
#else
#ifdef READS_CODE
#define OFFSET 8
#else
#define OFFSET 0
#endif
        ENTER
#ifdef __aarch64__
        ldr x1, [sp, OFFSET]
        ldr w0, [x1]
        ldp x29, x30, [sp], 16
#else
        ld a1, OFFSET(sp)
        ld a0, 0(a1)
        addi sp, sp, 16
#endif
#endif
        ret
END(fixed_code_reader)

// A return address that a table lists, as a collector's does.
FUNCTION(lists_return)
        ENTER
        CALL fixed_other
.Lreturn:
        WORK
        LEAVE
END(lists_return)

        .data
        .p2align 3
#ifdef LISTS_DISTANCE
        .long .Lreturn - .
#else
        .long 0
#endif

// A label of a function with an indirect jump, which may be a return address as well.
FUNCTION(has_labels)
        ENTER
        CALL fixed_other
.Lafter_call:
        nop
.Lafter_nop:
        WORK
        DISPATCH
END(has_labels)

        .data
        .p2align 3
        .globl label
label:
#ifdef LISTS_POINTER
        .quad .Lafter_call
#else
        .quad .Lafter_nop
#endif

#ifdef __aarch64__
#define SIGNED_BODY hint 27; .cfi_negate_ra_state; WORK; hint 31; .cfi_negate_ra_state; ret

FUNCTION(names_its_key)
        .cfi_b_key_frame
        SIGNED_BODY
END(names_its_key)

FUNCTION(may_name_its_key)
#ifdef SECOND_KEY
        .cfi_b_key_frame
#endif
        SIGNED_BODY
END(may_name_its_key)
#endif

// A function that needs no stub, unless something names it in a way that cannot be updated.
FUNCTION(fixed_neighbour)
#ifdef RUNS_ON
        CALL fixed_other
#elif defined __x86_64__
        ret; nop; nop; nop; ret
#elif defined __aarch64__
        ret
#else
        ret; ret
#endif
END(fixed_neighbour)

FUNCTION(stubless)
        WORK; WORK; WORK; WORK; WORK; WORK
        ret
END(stubless)

// The tests pass its address, as a number.
#ifndef STUBLESS
#define STUBLESS 0
#endif
#ifdef ABSOLUTE_SYMBOL
        .globl absolute
        .set absolute, STUBLESS
#endif
        .section .rodata
        .byte 1
#ifdef STORED_WORD
        .quad STUBLESS
#else
        .quad 0
#endif

// Bytes between functions that hide a call: it starts in the operand of what looks like another instruction.
#ifdef __x86_64__
        .text
FUNCTION(fixed_before_gap)
        ret
END(fixed_before_gap)
        .byte 0x48, 0xb8
#ifdef HIDDEN_CALL
        .byte 0xe8
        .long stubless - . - 4
#else
        .byte 0xe8
        .long fixed_before_gap - . - 4
#endif
        .byte 0, 0, 0, 0xc3
#endif

// Callees whose stubs need a register, because the new code lies beyond a large .bss. Each frees one itself.
#ifndef __x86_64__
#ifdef __aarch64__
#define FREE_ONE mov x17, 1
#define KEPT x16
#define OTHER x3
#define USE(register) mov x0, register
#define RELEASE mov x16, 0
#else
#define FREE_ONE li t3, 1
#define KEPT t1
#define OTHER a3
#define USE(register) mv a0, register
#define RELEASE li t1, 0
#endif

FUNCTION(keeper)
        FREE_ONE
        WORK
        ret
END(keeper)

FUNCTION(fixed_forwarder)
        JUMP keeper
END(fixed_forwarder)

FUNCTION(fixed_middle)
        ENTER
        CALL fixed_forwarder
        LEAVE
END(fixed_middle)

FUNCTION(fixed_user)
        ENTER
        CALL keeper
        CALL fixed_other
#ifdef KEEPS_ACROSS_CALL
        USE(KEPT)
#else
        USE(OTHER)
#endif
        RELEASE
        CALL fixed_middle
#ifdef KEEPS_ACROSS_TWO_CALLS
        USE(KEPT)
#else
        USE(OTHER)
#endif
        RELEASE
#ifdef __riscv
        jal t0, outlined
#ifdef KEEPS_ACROSS_OUTLINED
        USE(KEPT)
#else
        USE(OTHER)
#endif
        RELEASE
#endif
        LEAVE
END(fixed_user)

#ifdef __riscv
FUNCTION(outlined)
        FREE_ONE
        WORK
        jr t0
END(outlined)
#endif

#ifdef TEST_keeps
        .bss
        .zero 200 << 20
#endif
#endif
