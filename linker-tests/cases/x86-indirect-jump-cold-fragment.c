// A function jumps to a computed slot (no table), and its .cold fragment jumps back into it twice.
// The slots must keep their spacing, and the fragment must follow the parent if either one moves.
// arch: x86_64
// cflags: -O2
// moved: main
#include <stdio.h>
typedef unsigned long long u64;

u64 step(u64);
__asm__(
  ".pushsection .text; .p2align 4\n"
  ".globl step; .type step, %function\n"
  "step: .cfi_startproc\n"
  "  push %rbx; .cfi_def_cfa_offset 16; .cfi_offset %rbx, -16\n"
  "  mov %rdi, %rbx\n"
  "  mov %edi, %eax\n"
  "  and $3, %eax\n"
  "  shl $4, %eax\n"
  "  lea .Lslots(%rip), %rcx\n"
  "  add %rcx, %rax\n"
  "  jmp *%rax\n"
  ".p2align 4\n"
  ".Lslots:\n"
  "  add $11, %rbx; jmp .Ljoin\n"
  ".p2align 4\n"
  "  not %rbx; jmp .Ljoin\n"
  ".p2align 4\n"
  "  shl $3, %rbx; jmp .Ljoin\n"
  ".p2align 4\n"
  "  neg %rbx\n"
  ".Ljoin:\n"
  "  test $0x70, %dil\n"
  "  jz step.cold\n"
  ".Lback:\n"
  "  lea (%rbx,%rbx,4), %rbx\n"
  ".Lout:\n"
  "  mov %rbx, %rax\n"
  "  pop %rbx; .cfi_def_cfa_offset 8\n"
  "  ret\n"
  ".cfi_endproc; .size step, . - step\n"
  ".popsection\n"
  ".pushsection .text.unlikely, \"ax\", %progbits\n"
  ".type step.cold, %function\n"
  "step.cold: .cfi_startproc\n"
  "  .cfi_def_cfa_offset 16; .cfi_offset %rbx, -16\n"
  "  xor $0x5a5a, %rbx\n"
  "  test $4, %dil\n"
  "  jnz .Lout\n"
  "  inc %rbx\n"
  "  jmp .Lback\n"
  ".cfi_endproc; .size step.cold, . - step.cold\n"
  ".popsection\n");

static u64 model(u64 v) {
  u64 slot[4] = {v + 11, ~v, v << 3, -v}, r = slot[v & 3];
  if (v & 0x70) return r * 5;
  r ^= 0x5a5a;
  return v & 4 ? r : (r + 1) * 5;
}

int main(void) {
  u64 x = 1, sum = 0, bad = 0;
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    u64 v = x >> 20, got = step(v);
    bad += got != model(v);
    sum = sum * 31 + got;
  }
  printf("%016llx\n", sum);
  return bad != 0;
}
