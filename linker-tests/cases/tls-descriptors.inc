#include <stdio.h>
typedef unsigned long long u64;

extern __thread u64 lib_dynamic;
__thread u64 own = 3;
u64 lib_step(u64);

__attribute__((noinline)) static u64 step(u64 v) {
  if (v & 1) lib_dynamic += v; else own ^= v;
  return v & 2 ? lib_step(v) : own + lib_dynamic;
}

int main(void) {
  u64 sum = 0;
  for (u64 v = 0; v < 1000; v++) sum = sum * 31 + step(sum + v);
  printf("%016llx\n", sum);
}
