// A static executable: all of the C library is input, with its assembly, IRELATIVE relocations and
// an ifunc of our own. Resolvers run before main, and both they and their results may move.
// cflags: -O2
// modes: static static-pie
// moved: main order
#include <stdlib.h>
#include <string.h>
#include <stdio.h>
typedef unsigned long long u64;

static u64 wrong(u64 v) { return v; }
static u64 chosen(u64 v) { return v % 3 ? v * 5 : v >> 2; }
static volatile int choice = 1;
static u64 (*resolve(void))(u64) { return choice ? chosen : wrong; }
u64 scale(u64) __attribute__((ifunc("resolve")));
static u64 (*volatile scale_pointer)(u64) = scale;

static int order(const void *a, const void *b) { return strcmp(a, b); }

int main(void) {
  static char rows[16][48];
  u64 x = 1, sum = 0;
  for (int i = 0; i < 200; i++) {
    for (int k = 0; k < 16; k++) {
      x = x * 6364136223846793005ULL + 1442695040888963407ULL;
      u64 v = k & 1 ? scale(x >> 20) : scale_pointer(x >> 20);
      snprintf(rows[k], sizeof rows[k], "%llu:%*x", v, k, i);
    }
    qsort(rows, 16, sizeof rows[0], order);
    memmove(rows[0], rows[0] + 1, strlen(rows[0]));
    for (int k = 0; k < 16; k++) sum = sum * 31 + strtoull(rows[k], 0, 10) + strlen(rows[k]);
  }
  printf("%016llx\n", sum);
  return sum != 0xc7eb393de80ce711ULL;
}
