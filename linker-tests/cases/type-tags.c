// Each indirect call checks a tag that lies just before its target, so pointers must keep the old address.
// cc: clang
// cflags: -O2 -fsanitize=kcfi
// moved: triple halve
#include <stdio.h>
typedef unsigned long long u64;

static u64 triple(u64 v) { return v % 3 ? v * 3 : v + 3; }
static u64 halve(u64 v) { return v & 1 ? v / 2 : v - 2; }
static u64 (*volatile table[])(u64) = {triple, halve};

int main(void) {
  u64 sum = 0;
  for (u64 v = 0; v < 1000; v++) sum = sum * 31 + table[v % 7 > 3](sum + v);
  printf("%016llx\n", sum);
}
