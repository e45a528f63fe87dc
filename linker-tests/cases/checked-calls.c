// Clang's control flow integrity lets a pointer be called if it lies in a row of jumps.
// cc: clang
// host: lld
// cflags: -O2 -flto -fvisibility=hidden -fsanitize=cfi-icall -fno-sanitize-ignorelist
// ldflags: -flto
// moved: main
#include <stdio.h>
#include <stdlib.h>

#define TIMES(factor) \
  __attribute__((noinline)) long times##factor(long value) { return value % 1000 * factor + 1; }
TIMES(3) TIMES(5) TIMES(7)

static int successor(int value) { return value + 1; }

long (*volatile steps[])(long) = {times3, times5, times7, labs};
int (*volatile other)(int) = successor;

int main(void) {
  long value = 0;
  for (int i = 0; i < 5000; i++) value = steps[i & 3](value) + other(i);
  printf("%ld\n", value);
}
