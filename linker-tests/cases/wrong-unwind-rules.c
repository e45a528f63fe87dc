// Branches to one place, each in a block whose unwind rules are wrong in its own way, as LLVM's can be after
// shrink-wrapping. If they shared a trampoline, one would unwind by the other's rules, which the verifier rejects.
// arch: aarch64
// cc: clang
// host: lld
// cflags: -O2
// moved: route
#include <stdio.h>

long route(long);
__asm__(
  ".pushsection .text; .p2align 2\n"
  ".globl route; .type route, %function\n"
  "route: .cfi_startproc\n"
  "  tbnz x0, #7, thrice\n"
  "  .cfi_def_cfa_offset 16; tbnz x0, #0, twice\n"
  "  .cfi_def_cfa_offset 32; tbnz x0, #1, twice\n"
  "  .cfi_def_cfa_offset 48; tbnz x0, #2, twice\n"
  "  .cfi_def_cfa_offset 64; tbnz x0, #3, twice\n"
  "  .cfi_def_cfa_offset 80; tbnz x0, #4, twice\n"
  "  .cfi_def_cfa_offset 96; tbnz x0, #5, twice\n"
  "  .cfi_def_cfa_offset 0\n"
  "  ret\n"
  ".cfi_endproc; .size route, . - route\n"
  ".popsection\n");

__attribute__((used, noinline)) static long twice(long v) { return 2 * v; }
__attribute__((used, noinline)) static long thrice(long v) { return 3 * v; }

int main(void) {
  long sum = 0;
  for (long v = 0; v < 200; v++) sum += route(v) - (v & 128 ? 3 : v & 63 ? 2 : 1) * v;
  printf("%ld\n", sum);
  return sum != 0;
}
