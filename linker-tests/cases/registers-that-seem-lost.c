// gcc keeps values across calls in registers that a rare callee only seems to overwrite.
// arch: x86_64 aarch64
// cc: gcc
// cflags: -O2
// cflags(aarch64): -march=armv8.2-a+sve
// moved: needs_register
#include <stdio.h>

#define APART __attribute__((noinline))

volatile long cells[16] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
long calls;

#ifdef __x86_64__
#define SAVED "rbx"
#define OCCUPY(a, b, c) __asm__("" : "+a"(a), "+c"(b), "+d"(c))
// A request to Valgrind starts with rotations that add up to nothing.
#define HARMLESS() __asm__ volatile("rolq $3, %%rdi; rolq $13, %%rdi; rolq $61, %%rdi; rolq $51, %%rdi" ::: "cc")
#else
#define SAVED "x19"
#define OCCUPY(a, b, c) __asm__("" : "+r"(a), "+r"(b), "+r"(c))
// So it does here. And the field that names p9 is where x9 would stand.
#define HARMLESS() \
  __asm__ volatile("ror x12, x12, 3; ror x12, x12, 13; ror x12, x12, 51; ror x12, x12, 61;" \
                   "whilelo p9.s, x0, x1" ::: "p9", "cc")
#endif

APART static void rare(void) {
  HARMLESS();
  cells[15]++;
}

APART static long needs_register(void) {
  if (__builtin_expect(calls == 777, 0)) rare();
  register long kept __asm__(SAVED) = cells[0];
  long a = cells[1], b = cells[2], c = cells[3];
  __asm__("" : "+r"(kept));
  OCCUPY(a, b, c);
  return (kept ^ a) + b * c + kept;
}

int main(void) {
  long sum = 0;
  for (; calls < 5000; calls++) {
    long a = cells[0], b = cells[1], c = cells[2], d = cells[3], e = cells[4], f = cells[5];
    long g = cells[6], h = cells[7], i = cells[8], j = cells[9], k = cells[10], l = cells[11];
    sum += ((((((needs_register() ^ a) * b ^ c) * d ^ e) * f ^ g) * h ^ i) * j ^ k) * l;
  }
  printf("%ld\n", sum);
}
