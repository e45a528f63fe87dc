// The compiler folds 128 into the address of a sparse table, so the jump names its middle.
// arch: x86_64
// modes: no-pie
// cflags: -O2
// moved: interpret
#include <stdio.h>

__attribute__((noinline)) long interpret(const signed char *code, long value) {
  static void *const handlers[256] = {[128 - 3] = &&triple, [128] = &&increment, [128 + 1] = &&end};
#define NEXT goto *handlers[128 + (long)*code++]
  NEXT;
increment:
  value++;
  NEXT;
triple:
  value *= 3;
  NEXT;
end:
  return value;
}

signed char code[] = {0, -3, 0, 1};

int main(void) {
  long sum = 0;
  for (int i = 0; i < 5000; i++) sum += interpret(code, i);
  printf("%ld\n", sum);
}
