// Calls and tail calls in every form: auipc+jalr kept whole, relaxed to jal or c.j, through the PLT
// and by register. The relocation says "call" for all sizes; the link register must be kept.
// arch: riscv64
// cflags: -O2
// moved: mix main
#include <stdlib.h>
#include <stdio.h>
typedef unsigned long long u64;

__attribute__((used, noinline)) u64 triple(u64 v) { return v & 64 ? v * 3 : v + 3; }
__attribute__((used, noinline)) u64 fold(u64 v) { return v & 128 ? v ^ v >> 7 : ~v; }

u64 mix(u64);
__asm__(
  ".pushsection .text; .p2align 2\n"
  ".globl mix; .type mix, %function\n"
  "mix: .cfi_startproc\n"
  "  addi sp, sp, -16; .cfi_def_cfa_offset 16\n"
  "  sd ra, 8(sp); .cfi_offset ra, -8\n"
  "  sd s0, 0(sp); .cfi_offset s0, -16\n"
  "  mv s0, a0\n"
  "  andi t2, s0, 1; beqz t2, 1f\n"
  "  call triple\n" // relaxed to jal by the linker
  "1: andi t2, s0, 2; beqz t2, 2f\n"
  "  .option push; .option norelax\n"
  "  call fold\n" // stays auipc+jalr
  "  .option pop\n"
  "2: andi t2, s0, 4; beqz t2, 3f\n"
  "  call llabs@plt\n"
  "3: andi t2, s0, 24\n"
  "  ld s0, 0(sp); .cfi_restore s0\n"
  "  ld ra, 8(sp); .cfi_restore ra\n"
  "  addi sp, sp, 16; .cfi_def_cfa_offset 0\n"
  "  beqz t2, 4f\n"
  "  addi t2, t2, -8; beqz t2, 5f\n"
  "  addi t2, t2, -8; beqz t2, 6f\n"
  "  tail llabs@plt\n"
  "4: tail bump\n" // relaxed to c.j
  "5: .option push; .option norelax\n"
  "  tail triple\n" // stays auipc+jalr, with t1 as scratch
  "  .option pop\n"
  "6: lla a5, fold\n"
  "  jr a5\n"
  ".cfi_endproc; .size mix, . - mix\n"
  ".type bump, %function\n"
  "bump: .cfi_startproc\n"
  "  addi a0, a0, 19\n"
  "  ret\n"
  ".cfi_endproc; .size bump, . - bump\n"
  ".popsection\n");

static u64 model(u64 v) {
  u64 r = v;
  if (v & 1) r = triple(r);
  if (v & 2) r = fold(r);
  if (v & 4) r = llabs((long long)r);
  u64 last[4] = {r + 19, triple(r), fold(r), llabs((long long)r)};
  return last[v >> 3 & 3];
}

int main(void) {
  u64 x = 1, sum = 0, bad = 0;
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    u64 v = x >> 20, got = mix(v);
    bad += got != model(v);
    sum = sum * 31 + got;
  }
  printf("%016llx\n", sum);
  return bad != 0;
}
