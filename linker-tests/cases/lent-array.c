// An inlined loop gets a short local array. Unrolled, it has loads that never run and would reach saved registers.
// cflags: -O2 -fno-stack-protector
// moved: lends
#include <stdio.h>

__attribute__((noinline)) long horner(const long *digits, int count) {
  long value = 0;
  while (count--) value = value * 3 + *digits++;
  return value;
}

__attribute__((noinline)) long lends(long a, long b) {
  long digits[] = {a, b}, value = horner(digits, 2);
  if (__builtin_expect(value % 1000 == 999, 0)) fflush(stdout);
  return value + a * b;
}

int main(void) {
  long sum = 0;
  for (long i = 0; i < 5000; i++) sum += lends(i, sum & 255);
  printf("%ld\n", sum);
}
