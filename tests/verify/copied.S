// Twins for a rewrite without relocations, where a jump to the copy covers the first instructions of a function.
// In each harmful variant, control comes to the second of them. The program is never run.

#define FUNCTION(name) .text; .p2align 4; .globl name; .type name, %function; name: .cfi_startproc
#define END(name) .cfi_endproc; .size name, . - name

#if defined __x86_64__
#define WORK add $1, %eax
#define CALL call
#define JUMP .byte 0xe9; .long BRANCH_TARGET - . - 4
#define DISPATCH lea table(%rip), %rdx; movslq (%rdx, %rdi, 4), %rax; add %rdx, %rax; jmp *%rax
#else
        .option norelax
#define WORK addi a0, a0, 1
#define CALL call
#define JUMP .option push; .option norvc; j BRANCH_TARGET; .option pop
#define DISPATCH lla a1, table; slli a0, a0, 2; add a0, a0, a1; lw a0, 0(a0); add a0, a0, a1; jr a0
#endif

#ifndef BRANCH_TARGET
#define BRANCH_TARGET jumper
#endif
#ifndef CASE
#define CASE .Lsafe
#endif
#ifndef LANDING_PAD
#define LANDING_PAD .Lsafe
#endif

FUNCTION(_start)
        CALL covered
        CALL jumper
        ret
END(_start)

FUNCTION(covered)
        .cfi_personality 0x1b, _start
        .cfi_lsda 0x1b, .Lhandlers
        WORK
.Lsecond:
        WORK; WORK; WORK; WORK
.Lsafe:
        WORK
        DISPATCH
.Lcase:
        WORK
.Llast:
        ret
END(covered)

FUNCTION(jumper)
        JUMP
END(jumper)

        .section .rodata
        .p2align 2
table:  .long .Lcase - table, .Llast - table, CASE - table

        // One call site, too short to hold the end of any instruction.
        .section .gcc_except_table, "a"
.Lhandlers:
        .byte 0xff, 0xff, 1, 4
        .byte 0, 1, LANDING_PAD - covered, 0
