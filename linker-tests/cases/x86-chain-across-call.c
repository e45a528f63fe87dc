// A nested function keeps its static chain in r10 across a call. Elsewhere, that callee is a function's last call.
// arch: x86_64
// cflags: -O2
// moved: nested
#include <stdio.h>

long nested_in(long *chain, long value);
__asm__(".text\n"
        ".type leaf, @function; leaf: .cfi_startproc\n"
        "mov %rdi, -8(%rsp); lea 1(%rdi), %rax; ret; .cfi_endproc; .size leaf, . - leaf\n"

        ".type spoils, @function; spoils: .cfi_startproc\n"
        "mov %rdi, %r10; sub %r10, %rax; ret; .cfi_endproc; .size spoils, . - spoils\n"

        ".globl gives_up; .type gives_up, @function; gives_up: .cfi_startproc\n"
        "push %rax; .cfi_adjust_cfa_offset 8; call leaf; .cfi_endproc; .size gives_up, . - gives_up\n"

        ".type nested, @function; nested: .cfi_startproc\n"
        "push %rbx; .cfi_adjust_cfa_offset 8; .cfi_offset %rbx, -16\n"
        "lea (%rdi, %rdi, 2), %rbx; lea 7(%rdi), %rax; test %rdi, %rdi; js 3f; test $15, %dil; jz 2f\n"
        "1: add %rbx, %rax; pop %rbx; .cfi_remember_state; .cfi_adjust_cfa_offset -8; .cfi_restore %rbx; ret\n"
        "2: .cfi_restore_state; call leaf; mov (%r10), %r10; add %r10, %rax; jmp 1b\n"
        "3: call spoils; jmp 1b\n"
        ".cfi_endproc; .size nested, . - nested\n"

        ".type nested_in, @function; nested_in: .cfi_startproc\n"
        "mov %rdi, %r10; mov %rsi, %rdi; jmp nested; .cfi_endproc; .size nested_in, . - nested_in");

int main(void) {
  long outer = 1000, sum = 0;
  for (long i = 0; i < 3000; i++) sum += nested_in(&outer, i);
  printf("%ld\n", sum);
}
