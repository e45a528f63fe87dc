// Two calls to leaves that cannot be inlined. One caller goes on to use the return address. The other leaf jumps to
// a mark for jumps, on which a call may not land.
// arch: aarch64
// host: lld ld
// cflags: -O2 -mbranch-protection=bti
// ldflags: -nostartfiles -Wl,-z,force-bti
// moved: loops dispatches
#include <stdio.h>
#include <stdlib.h>

#define FUNCTION(name, code) \
  __asm__(".pushsection .text; .p2align 2; .globl " #name "; .type " #name ", %function\n" #name \
          ": .cfi_startproc\n" code "\n.cfi_endproc; .size " #name ", . - " #name "; .popsection")

FUNCTION(_start, "hint #34; bl main; bl exit; brk #0");

long loops(void), dispatches(void);
FUNCTION(three, "mov x2, #3; ret");
FUNCTION(loops, "mov x15, x30; mov x0, #0; bl three\n"
                "add x0, x0, #14; subs x2, x2, #1; b.eq 1f; ret\n"
                "1: mov x30, x15; ret");
FUNCTION(kernel, "hint #36; add x0, x0, #2; ret");
FUNCTION(onward, "mov x0, #40; br x1");
FUNCTION(dispatches, "stp x29, x30, [sp, #-16]!; adrp x1, kernel; add x1, x1, :lo12:kernel\n"
                     "bl onward; ldp x29, x30, [sp], #16; ret");

int main(void) {
  long a = loops(), b = dispatches();
  printf("%ld %ld\n", a, b);
  return a != 42 || b != 42;
}
