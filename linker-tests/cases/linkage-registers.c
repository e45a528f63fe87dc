// A caller keeps a value across calls in the register that a long jump would like to use, as gcc's -fipa-ra may.
// The large array puts new code out of a short jump's reach.
// arch: aarch64 riscv64
// cflags: -O2
// moved: main
#include <stdio.h>

#define FUNCTION(name, code) \
  __asm__(".pushsection .text; .p2align 2; .globl " #name "; .hidden " #name "; .type " #name ", %function\n" \
          #name ": " code "\n.size " #name ", . - " #name "; .popsection")

char large[200 << 20];
long keeps(long);

#ifdef __aarch64__
FUNCTION(inner, "add x0, x0, 1; add x0, x0, 2; add x0, x0, 3; ret");
FUNCTION(middle, "str x30, [sp, -16]!; bl inner; ldr x30, [sp], 16; b inner");
FUNCTION(keeps, "str x30, [sp, -16]!; mov x16, 100; mov x17, 1000; bl middle\n"
                "add x0, x0, x16; add x0, x0, x17; ldr x30, [sp], 16; ret");
#else
FUNCTION(inner, "addi a0, a0, 1; addi a0, a0, 2; addi a0, a0, 3; ret");
FUNCTION(middle, "addi sp, sp, -16; sd ra, 0(sp); call inner; ld ra, 0(sp); addi sp, sp, 16; j inner");
FUNCTION(keeps, "addi sp, sp, -16; sd ra, 0(sp); li t1, 1100; call middle\n"
                "add a0, a0, t1; ld ra, 0(sp); addi sp, sp, 16; ret");
#endif

int main(void) {
  long sum = 0;
  for (int i = 0; i < 1000; i++) sum += keeps(i) - i;
  printf("%ld\n", sum);
  return sum != 1112000 || large[sum];
}
