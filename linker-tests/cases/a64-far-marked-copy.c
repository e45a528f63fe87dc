// A copy lies beyond a jump's reach, so the entry jump after `bti c` needs a register.
// arch: aarch64
// cflags: -O2 -mbranch-protection=bti
// checks: stripped
#include <stdio.h>

char gap[200 << 20];

static long horner(const long *digits, int count) {
  long value = 0;
  while (count--) value = value * 3 + *digits++;
  return value;
}

long (*volatile pointer)(const long *, int) = horner;

int main(void) {
  long sum = gap[5];
  for (int i = 0; i < 5000; i++) sum += pointer((long[]){1, 2, 3, 4}, i & 3);
  printf("%ld\n", sum);
}
