// At -O0, clang follows a call that never returns with a jump to the function's end. mold pads there with zeros.
// arch: x86_64
// cc: clang
// cflags: -O2
// moved: check
#include <stdio.h>

int check(int);
__asm__(
  ".pushsection .text.first, \"ax\", @progbits; .p2align 6\n"
  ".globl check; .type check, @function\n"
  "check: .cfi_startproc\n"
  "  mov %edi, %eax\n"
  "  test %edi, %edi\n"
  "  jns 1f\n"
  "  call abort@PLT\n"
  "  jmp 2f\n"
  "1: inc %eax\n"
  "  ret\n"
  "2: .cfi_endproc; .size check, . - check\n"
  ".popsection\n"
  ".pushsection .text.second, \"ax\", @progbits; .p2align 6\n"
  ".globl next; .type next, @function\n"
  "next: .cfi_startproc\n"
  "  lea 7(%rdi), %eax\n"
  "  add %eax, %eax\n"
  "  ret\n"
  ".cfi_endproc; .size next, . - next\n"
  ".popsection\n");

int main(int count, char **words) { return printf("%d\n", check(count)) < 0; }
