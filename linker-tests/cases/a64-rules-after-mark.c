// As in glibc's `_start`, the unwind rules change right after the landing mark, where an entry jump goes.
// arch: aarch64
// cflags: -O2
// moved: step
#include <stdio.h>

long step(long);
__asm__(
  ".pushsection .text; .p2align 2\n"
  ".globl step; .type step, %function\n"
  "step: .cfi_startproc\n"
  "  hint 34\n"
  "  .cfi_undefined x30\n"
  "  add x0, x0, #1\n"
  "  lsl x0, x0, #1\n"
  "  ret\n"
  ".cfi_endproc; .size step, . - step\n"
  ".popsection\n");

long (*volatile taken)(long) = step;

int main(int count, char **words) { return printf("%ld\n", taken(count)) < 0; }
