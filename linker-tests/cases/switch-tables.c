// Dense switches in a loop: relative tables, and on AArch64 byte and halfword tables that have no
// relocations. Entries must follow their blocks; one table has a hole that is never reached.
// cflags: -O2
// modes: pie no-pie shared cet
// moved: near_cases far_cases
#include <stdio.h>
typedef unsigned long long u64;

static volatile u64 port;
#define WORK(k) port = a + (k); a = (a ^ port >> ((k) % 13 + 1)) * (2 * (k) + 3);
#define SHORT(k) case k: a = (a << ((k) % 7 + 1)) - port; port = (k); break;
#define LONG(k) case k: WORK(k) WORK(k + 40) WORK(k + 80) WORK(k + 120) break;
#define EIGHT(M, k) M(k) M(k + 1) M(k + 2) M(k + 3) M(k + 4) M(k + 5) M(k + 6) M(k + 7)

__attribute__((noinline)) static u64 near_cases(u64 a, unsigned op) {
  switch (op) {
    EIGHT(SHORT, 0)
    case 8: a += 5; __attribute__((fallthrough));
    EIGHT(SHORT, 9)
    default: a = ~a;
  }
  return a;
}

__attribute__((noinline)) static u64 far_cases(u64 a, u64 ops) {
  for (; ops; ops >>= 5) { // the table address is hoisted out of this loop
    unsigned op = ops & 31;
    switch (op == 24 ? 0 : op) {
      EIGHT(LONG, 0) EIGHT(LONG, 8) EIGHT(LONG, 16)
      LONG(25) LONG(26) LONG(27) LONG(28) LONG(29) LONG(30)
      case 31: a += near_cases(a, a % 19); break;
      default: __builtin_unreachable();
    }
  }
  return a;
}

int main(void) {
  u64 x = 1, sum = 0;
  for (int i = 0; i < 10000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    sum = near_cases(sum + x, (x >> 40) % 20);
    sum += far_cases(sum, x >> 30);
  }
  printf("%016llx\n", sum);
  return sum != 0xf5709a9ce99ec158ULL;
}
