// Arguments arrive in registers that are usually preserved. Storing them in an array looks like saving them.
// arch: x86_64 aarch64
// cc: clang
// cflags: -O2 -fno-stack-protector
// moved: bump
#include <stdio.h>

#define HANDLER __attribute__((preserve_none, noinline))

HANDLER long finish(long a, long b, long c, long which) { return a * 1000000 + b * 1000 + c; }

HANDLER long bump(long a, long b, long c, long which) {
  long cells[8];
  cells[4] = cells[5] = 0, cells[6] = a, cells[7] = b;
  (cells + 4)[which & 3] += 5;
  __attribute__((musttail)) return finish(cells[6], cells[7], c, which);
}

int main(void) {
  long sum = 0;
  for (volatile long i = 0; i < 5000; i++) sum += bump(i, i + 1, i + 2, i);
  printf("%ld\n", sum);
}
