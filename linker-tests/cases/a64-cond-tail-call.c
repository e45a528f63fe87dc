// tbz, tbnz, cbz and b.cond branch straight to other functions, as tail calls.
// Their reach is 32 KiB or 1 MiB, so moving a callee away needs a stub or an inverted branch.
// arch: aarch64
// host: lld ld
// cflags: -O2
// moved: on_small main
#include <stdio.h>
typedef unsigned long long u64;

u64 route(u64);
__asm__(
  ".pushsection .text; .p2align 2\n"
  ".globl route; .type route, %function\n"
  "route: .cfi_startproc\n"
  "  tbz x0, #0, on_even\n"
  "  and x1, x0, #0x1e\n"
  "  cbz x1, on_zero\n"
  "  cmp x1, #8\n"
  "  b.lo on_small\n"
  "  add x0, x0, x1, lsl #8\n"
  "  tbnz x0, #33, on_high\n"
  "  eor x0, x0, #0xff\n"
  "  ret\n"
  ".cfi_endproc; .size route, . - route\n"
  ".type on_even, %function\n"
  "on_even: .cfi_startproc\n" // local: the assembler resolves the branch and leaves no relocation
  "  tbz x0, #1, 1f\n"
  "  add x0, x0, #77\n"
  "1: lsr x0, x0, #1\n"
  "  ret\n"
  ".cfi_endproc; .size on_even, . - on_even\n"
  ".globl on_zero; .type on_zero, %function\n"
  "on_zero: .cfi_startproc\n"
  "  mvn x0, x0\n"
  "  tbz x0, #7, on_even\n"
  "  ret\n"
  ".cfi_endproc; .size on_zero, . - on_zero\n"
  ".popsection\n"
  ".pushsection .text.unlikely, \"ax\", %progbits; .p2align 2\n"
  ".globl on_high; .type on_high, %function\n"
  "on_high: .cfi_startproc\n"
  "  neg x0, x0\n"
  "  ret\n"
  ".cfi_endproc; .size on_high, . - on_high\n"
  ".popsection\n");

__attribute__((used, noinline)) u64 on_small(u64 v) { return v % 3 ? v * 9 : v / 3; }

static u64 even(u64 v) { return (v & 2 ? v + 77 : v) >> 1; }
static u64 model(u64 v) {
  u64 k = v & 0x1e;
  if (!(v & 1)) return even(v);
  if (k == 0) return ~v & 0x80 ? ~v : even(~v);
  if (k < 8) return v % 3 ? v * 9 : v / 3;
  v += k << 8;
  return v >> 33 & 1 ? -v : v ^ 0xff;
}

int main(void) {
  u64 x = 1, sum = 0, bad = 0;
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    u64 v = x >> 20, got = route(v);
    bad += got != model(v);
    sum = sum * 31 + got;
  }
  printf("%016llx\n", sum);
  return bad != 0;
}
