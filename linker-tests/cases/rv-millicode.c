// Prologues call millicode through t0, with every argument register live, and epilogues jump into its middle.
// arch: riscv64
// cflags: -Os -msave-restore
// modes: pie static
// moved: walk
#include <stdio.h>
typedef unsigned long long u64;

char large[4 << 20];

__attribute__((noinline)) u64 walk(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, int depth) {
  if (depth == 0) return a + 3 * b + 5 * c + 7 * d + 11 * e + 13 * f + 17 * g;
  u64 left = walk(b, c, d, e, f, g, a + 1, depth - 1);
  if (left % 5 == 0) left ^= walk(g, f, e, d, c, b, a, depth - 1);
  return left + a * b + c * d + e * f + g;
}

int main(void) {
  u64 sum = 0;
  for (u64 v = 0; v < 300; v++) sum = sum * 31 + walk(v, sum, 2, 3, 4, 5, 6, v % 6);
  printf("%016llx\n", sum);
  return large[sum % sizeof large];
}
