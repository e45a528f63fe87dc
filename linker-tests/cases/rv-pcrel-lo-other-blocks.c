// One auipc feeds %pcrel_lo loads, a store and an addi in other blocks, before and after it.
// Each low part must be recomputed from the new address of that auipc, wherever the blocks go.
// arch: riscv64
// cflags: -O2
// moved: pick
#include <stdio.h>
typedef unsigned long long u64;

u64 cell[2] = {0x1234, 0x9e3779b9};
u64 pick(u64, u64 *spills);
__asm__(
  ".pushsection .text; .p2align 2\n"
  ".globl pick; .type pick, %function\n"
  "pick: .cfi_startproc\n"
  "  j .Lhi\n"
  ".Lbefore:\n"
  "  ld t1, %pcrel_lo(.Lhi)(t0)\n"
  "  xor a0, a0, t1\n"
  "  andi t2, a0, 4\n"
  "  beqz t2, .Lstore\n"
  "  ret\n"
  ".Lhi:\n"
  "  auipc t0, %pcrel_hi(cell)\n"
  "  sd t0, 8(a1)\n" // a spill, whose offset is no low part
  "  andi t2, a0, 1\n"
  "  bnez t2, .Lbefore\n"
  "  andi t2, a0, 2\n"
  "  bnez t2, .Laddress\n"
  "  ld t1, %pcrel_lo(.Lhi)(t0)\n"
  "  add a0, a0, t1\n"
  ".Lstore:\n"
  "  sd a0, %pcrel_lo(.Lhi)(t0)\n"
  "  ret\n"
  ".Laddress:\n"
  "  addi t1, t0, %pcrel_lo(.Lhi)\n"
  "  ld t1, 8(t1)\n"
  "  sub a0, a0, t1\n"
  "  j .Lstore\n"
  ".cfi_endproc; .size pick, . - pick\n"
  ".popsection\n");

static u64 model(u64 v) {
  static u64 c = 0x1234;
  if (v & 1) {
    v ^= c;
    return v & 4 ? v : (c = v);
  }
  return c = v & 2 ? v - 0x9e3779b9 : v + c;
}

int main(void) {
  u64 x = 1, sum = 0, bad = 0;
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    u64 v = x >> 20, spills[2], got = pick(v, spills);
    bad += got != model(v);
    sum = sum * 31 + got;
  }
  printf("%016llx\n", sum);
  return bad != 0;
}
