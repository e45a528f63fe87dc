// New code lies above .bss, here out of reach of every short jump and call to the old code and the PLT.
// cflags: -O2
// moved: classify step main
#include <stdio.h>
#include <stdlib.h>
typedef unsigned long long u64;

char large[200 << 20];

__attribute__((noinline)) static u64 classify(u64 v) {
  switch (v % 9) {
    case 0: return v * 3;
    case 1: return llabs((long long)v) + large[v % sizeof large];
    case 2: return v ^ v >> 5;
    case 3: if (v % 64 == 3) throw v; return ~v;
    case 4: return strtoull("17", 0, v & 1 ? 10 : 16);
    case 5: return v / 7;
    default: return v + 1;
  }
}

static u64 (*volatile pointer)(u64) = classify;

__attribute__((noinline)) static u64 step(u64 v) {
  try {
    return v & 1 ? classify(v) : pointer(v);
  } catch (u64 thrown) {
    return thrown + (pointer == classify);
  }
}

int main() {
  u64 x = 1, sum = 0;
  for (int i = 0; i < 5000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    sum = sum * 31 + step(x >> 20);
  }
  printf("%016llx\n", sum);
}
