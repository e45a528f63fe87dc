// Overflow checks that trap. On x86-64, clang's trap is a ud1 whose operand says which check has failed.
// cflags: -O2 -ftrapv
// cflags(clang): -fsanitize=shift,bounds -fsanitize-trap=all
// moved: grow
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>

static sigjmp_buf back;
static void leave(int signal) { siglongjmp(back, 1); }

__attribute__((noinline)) int grow(int value, int rounds) {
  static const int steps[] = {3, 8, 1, 6};
  for (int i = 0; i < rounds; i++) value = value % 3 ? value * 2 - steps[i & 3] : value + (1 << i % 9);
  return value;
}

int main(void) {
  signal(SIGILL, leave), signal(SIGTRAP, leave), signal(SIGABRT, leave);
  volatile int traps = 0, sum = 0;
  for (volatile int rounds = 0; rounds < 200; rounds++) {
    if (sigsetjmp(back, 1)) traps++;
    else sum ^= grow(100, rounds);
  }
  printf("%d %d\n", traps, sum);
  return traps == 0 || traps == 200;
}
