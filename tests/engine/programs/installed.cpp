// What an installed program does in its hot code: it switches, calls through pointers, throws, and takes a signal.
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>

#define APART extern "C" __attribute__((noinline))

static sigjmp_buf resume;
volatile unsigned long sink;

APART unsigned long exported(unsigned long x) {
  if (x % 997 == 0) throw int(x % 7);
  if (x % 991 == 0) raise(SIGUSR1);
  return x * 3 + sink;
}

APART __attribute__((visibility("hidden"))) unsigned long choose(unsigned long x) {
  switch (x >> 40 & 15) {
  case 0: sink += 1; return exported(x) + 1;
  case 1: sink ^= x; return x / 3;
  case 2: sink *= 3; return x << 2;
  case 3: sink -= 7; return exported(x + 1) ^ 5;
  case 4: sink |= 8; return ~x;
  case 5: sink >>= 1; return x % 11;
  case 6: sink += x; return x >> 3;
  case 7: sink = 5; return x * x;
  case 8: sink <<= 1; return x - 9;
  case 9: sink &= x; return x | 6;
  case 10: sink /= 3; return -x;
  case 11: sink += 13; return x % 13;
  default: return x;
  }
}

unsigned long (*volatile pointer)(unsigned long) = choose;

int main() {
  signal(SIGUSR1, [](int) { siglongjmp(resume, 1); });
  static volatile unsigned long x = 1, sum, round;
  sum += sigsetjmp(resume, 1);
  while (round++ < 20000) {
    x = x * 6364136223846793005UL + 1442695040888963407UL;
    try {
      sum += pointer(x) + choose(x >> 1);
    } catch (int thrown) {
      sum += thrown;
    }
  }
  // Pointers keep their values.
  printf("%lx %d %lx\n", sum, dlsym(RTLD_DEFAULT, "exported") == (void *)exported, (char *)pointer - (char *)exported);
}
