// Branch protection is on: signed return addresses, and BTI enforced (own _start, so that every
// object is marked). Indirect targets need their landing pads, and the unwinder the signing state.
// arch: aarch64
// host: lld ld
// cflags: -O2 -mbranch-protection=standard -fasynchronous-unwind-tables
// ldflags: -nostartfiles -Wl,-z,force-bti
// moved: walk depth
#include <execinfo.h>
#include <stdio.h>
typedef unsigned long long u64;

__asm__(
  ".pushsection .text; .p2align 2\n"
  ".globl _start; .type _start, %function\n"
  "_start: .cfi_startproc\n"
  "  .cfi_undefined x30\n"
  "  hint #34\n" // bti c
  "  mov x29, #0; mov x30, #0\n"
  "  mov x5, x0; ldr x1, [sp]; add x2, sp, #8; mov x6, sp\n"
  "  adrp x0, main; add x0, x0, :lo12:main\n"
  "  mov x3, #0; mov x4, #0\n"
  "  bl __libc_start_main\n"
  "  brk #0\n"
  ".cfi_endproc; .size _start, . - _start\n"
  ".popsection\n");

static int base_depth;
static volatile u64 port;

__attribute__((noinline)) static int depth(void) {
  void *frames[32];
  return backtrace(frames, 32);
}

static u64 walk(u64 v, int level);
static u64 (*volatile next)(u64, int) = walk;

static u64 walk(u64 v, int level) {
  if (v % 16 == 0) return v; // may return with the address never signed
  if (level == 4) return v % 32 == 1 ? depth() - base_depth : 1;
  u64 r;
  switch (v % 16) {
#define CASE(k) case k: port = k; r = next(v / (k + 1), level + 1) * (k + 2); break;
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7)
    CASE(8) CASE(9) CASE(10) CASE(11) CASE(12) CASE(13)
    default: return v + level;
  }
  return r + port;
}

int main(void) {
  u64 x = 1, sum = 0;
  base_depth = depth();
  for (int i = 0; i < 3000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    sum = sum * 31 + next(x >> 20, 0);
  }
  printf("%016llx\n", sum);
  return sum != 0x0bcebb2902dffab0ULL;
}
