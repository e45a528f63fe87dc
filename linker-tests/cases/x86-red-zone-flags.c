// A leaf keeps data in the red zone and flags live across block edges, then ends in a tail call.
// A counter that pushes below the stack pointer or changes any flag gives a wrong result.
// arch: x86_64
// cflags: -O2
// moved: leaf
#include <stdio.h>
typedef unsigned long long u64;

__attribute__((used, noinline)) u64 finish(u64 v) { return v % 3 ? v : v / 3; }

u64 leaf(u64, u64);
__asm__(
  ".pushsection .text; .p2align 4\n"
  ".globl leaf; .type leaf, %function\n"
  "leaf: .cfi_startproc\n"
  "  mov %rdi, -8(%rsp)\n"
  "  mov %rsi, -16(%rsp)\n"
  "  movq $99, -128(%rsp)\n"
  "  mov $0, %eax\n"
  "  add %rsi, %rdi\n" // these flags are read in each of the next blocks
  "  jno 1f\n"
  "  lea 1(%rax), %rax\n"
  "1: jns 2f\n"
  "  lea 2(%rax), %rax\n"
  "2: jnp 3f\n"
  "  lea 4(%rax), %rax\n"
  "3: adc -128(%rsp), %rax\n"
  "  test $8, %dil\n"
  "  jz 4f\n"
  "  add -8(%rsp), %rax\n"
  "  ret\n"
  "4: add -16(%rsp), %rax\n"
  "  mov %rax, %rdi\n"
  "  jmp finish\n"
  ".cfi_endproc; .size leaf, . - leaf\n"
  ".popsection\n");

static u64 model(u64 a, u64 b) {
  u64 s = a + b;
  u64 r = (((a ^ s) & (b ^ s)) >> 63) + 2 * (s >> 63) + 4 * !__builtin_parity(s & 0xff);
  r += 99 + (s < a);
  return s & 8 ? r + a : finish(r + b);
}

int main(void) {
  u64 x = 1, sum = 0, bad = 0;
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    u64 v = x >> 20, got = leaf(x, v * x);
    bad += got != model(x, v * x);
    sum = sum * 31 + got;
  }
  printf("%016llx\n", sum);
  return bad != 0;
}
