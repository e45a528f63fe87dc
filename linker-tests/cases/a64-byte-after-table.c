// The byte after a jump table looks like one more entry, which leads between the halves of the table's address.
// arch: aarch64
// cflags: -O2
// moved: add_up
#include <stdio.h>

long add_up(long);
__asm__(
  ".pushsection .text; .p2align 2\n"
  ".globl add_up; .type add_up, %function\n"
  "add_up: .cfi_startproc\n"
  "  hint 34\n"
  "  adrp x9, .Ltable\n"
  ".Lbetween: mov x1, #0\n"
  "  add x9, x9, :lo12:.Ltable\n"
  ".Lagain: and w2, w0, #1\n"
  "  ldrb w2, [x9, w2, uxtw]\n"
  "  adr x3, .Leven\n"
  "  add x2, x3, w2, sxtb #2\n"
  "  br x2\n"
  ".Leven: hint 36; add x1, x1, #2\n"
  ".Lodd: hint 36; add x1, x1, #1\n"
  "  subs x0, x0, #1\n"
  "  b.gt .Lagain\n"
  "  adrp x2, .Lnext; add x2, x2, :lo12:.Lnext\n"
  "  ldrb w2, [x2]\n"
  "  add x0, x1, x2\n"
  "  ret\n"
  ".cfi_endproc; .size add_up, . - add_up\n"
  ".section .rodata\n"
  ".Ltable: .byte 0, (.Lodd - .Leven) / 4\n"
  ".Lnext: .byte (.Lbetween - .Leven) / 4, 0x7f\n"
  ".popsection\n");

long (*volatile taken)(long) = add_up;

int main(int count, char **words) { return printf("%ld\n", taken(count + 6)) < 0; }
