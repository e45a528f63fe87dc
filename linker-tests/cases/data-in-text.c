// Hand-written code reads a constant table that sits in .text, inside the function's own size.
// The table must not be decoded, dropped as dead code or split, and must keep its alignment.
// cflags: -O2
// moved: main
#include <stdio.h>
typedef unsigned long long u64;

#define TABLE ".p2align 5\n.Ltable: .quad 0xc3c3e9e8ebfe0f0b, 0x9090909090909090," \
              " 0xd503201f14000002, 0x0000001300008067\n"
u64 lookup(u64); // the index is merged in with "or", which needs the 32-byte alignment
#if defined(__x86_64__)
#define CODE                                                                       \
  "xor %eax, %eax; lea .Ltable(%rip), %rdx\n"                                      \
  "1: mov %edi, %ecx; and $24, %ecx; or %rdx, %rcx\n"                              \
  "test $1, %dil; jz 2f\n"                                                         \
  "add (%rcx), %rax; jmp 3f\n" TABLE "2: xor (%rcx), %rax\n"                       \
  "3: shr $5, %rdi; jnz 1b; ret\n"
#elif defined(__aarch64__)
#define CODE                                                                       \
  "mov x1, x0; mov x0, #0; adr x2, .Ltable\n"                                      \
  "1: and x3, x1, #24; orr x3, x3, x2; ldr x3, [x3]\n"                             \
  "tbz x1, #0, 2f\n"                                                               \
  "add x0, x0, x3; b 3f\n" TABLE "2: eor x0, x0, x3\n"                             \
  "3: lsr x1, x1, #5; cbnz x1, 1b; ret\n"
#else
#define CODE                                                                       \
  "mv a1, a0; li a0, 0; lla a2, .Ltable\n"                                         \
  "1: andi a3, a1, 24; or a3, a3, a2; ld a3, 0(a3)\n"                              \
  "andi a4, a1, 1; beqz a4, 2f\n"                                                  \
  "add a0, a0, a3; j 3f\n" TABLE "2: xor a0, a0, a3\n"                             \
  "3: srli a1, a1, 5; bnez a1, 1b; ret\n"
#endif
__asm__(".pushsection .text; .p2align 2\n"
        ".globl lookup; .type lookup, %function\n"
        "lookup: .cfi_startproc\n" CODE ".cfi_endproc; .size lookup, . - lookup\n"
        ".popsection\n");

static u64 model(u64 v) {
  static const u64 table[4] = {0xc3c3e9e8ebfe0f0b, 0x9090909090909090, 0xd503201f14000002,
                               0x0000001300008067};
  u64 r = 0;
  do r = v & 1 ? r + table[v >> 3 & 3] : r ^ table[v >> 3 & 3];
  while (v >>= 5);
  return r;
}

int main(void) {
  u64 x = 1, sum = 0, bad = 0;
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    u64 v = x >> 20, got = lookup(v);
    bad += got != model(v);
    sum = sum * 31 + got;
  }
  printf("%016llx\n", sum);
  return bad != 0;
}
