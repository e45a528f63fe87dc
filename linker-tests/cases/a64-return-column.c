// Like glibc's rawmemchr, `keep` has its return address in x15. Large data makes the call to it need a thunk.
// arch: aarch64
// cc: clang
// host: lld
// cflags: -O2
// moved: main
#include <stdio.h>

char gap[160 << 20];
long keep(long);
__asm__(
  ".pushsection kept, \"ax\", %progbits; .p2align 2\n"
  ".globl keep; .type keep, %function\n"
  "keep: .cfi_startproc; .cfi_return_column x15\n"
  "  mov x15, x30\n"
  "  add x0, x0, #1\n"
  "  ret x15\n"
  ".cfi_endproc; .size keep, . - keep\n"
  ".popsection\n");

int main(int count, char **words) { return printf("%ld\n", keep(gap[count])) < 0; }
