// Does the same work ROUNDS times, so that two builds differ in time by a known ratio. The work has
// unpredictable branches and misses the caches, and so feels its neighbours as a real program does.
#include <stdio.h>
#include <stdlib.h>

static unsigned table[1 << 18], keys[2000];
static volatile const int rounds = ROUNDS;

static int order(const void *a, const void *b) {
  return (*(const unsigned *)a > *(const unsigned *)b) - (*(const unsigned *)a < *(const unsigned *)b);
}

int main(void) {
  unsigned state = 1;
  for (int round = 0; round < rounds; round++) {
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
      state = state * 1664525 + 1013904223;
      keys[i] = table[state >> 14] += state;
    }
    qsort(keys, sizeof keys / sizeof *keys, sizeof *keys, order);
  }
  puts(keys[0] <= keys[1] ? "sorted" : "not sorted");
}
