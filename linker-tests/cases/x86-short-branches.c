// jrcxz and loop have no long form and no opposite, and a short jump leaves for the next function.
// arch: x86_64
// cflags: -O2
// moved: count finish
#include <stdio.h>
typedef unsigned long long u64;

u64 count(u64);
__asm__(
  ".pushsection .text; .p2align 4\n"
  ".globl count; .type count, @function\n"
  "count: .cfi_startproc\n"
  "  mov %rdi, %rax; mov %edi, %ecx; and $7, %ecx\n"
  "  jrcxz 3f\n"
  "1: lea (%rax,%rax,2), %rax; test $4, %al; jz 2f\n"
  "  xor %rcx, %rax\n"
  "2: loop 1b\n"
  "  mov $3, %ecx\n"
  "4: add $5, %rax; test $8, %al; loopne 4b\n"
  "  test $1, %al; jnz finish\n"
  "3: inc %rax; jmp finish\n"
  ".cfi_endproc; .size count, . - count\n"
  ".type finish, @function\n"
  "finish: .cfi_startproc; rol $7, %rax; add $1, %rax; ret; .cfi_endproc; .size finish, . - finish\n"
  ".popsection\n");

int main(void) {
  u64 sum = 0;
  for (u64 v = 0; v < 1000; v++) sum = sum * 31 + count(v * 2654435761u);
  printf("%016llx\n", sum);
}
