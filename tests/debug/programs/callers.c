// Calls the functions of leaves.c from a block and from an inlined function.
#include <stdio.h>
#include <stdlib.h>

__thread volatile long sink, odd;
long scale(long value, int factor);
long forward(long given);
void announce(long news);

__attribute__((noinline)) long report(long value) {
  if (value == 5) printf("five\n");
  if (value & 4) sink = value; else odd += sink;
  return value ^ value >> 3;
}

static inline __attribute__((always_inline)) long relay(long message) {
  long answer = forward(message);
  return answer ^ message;
}

__attribute__((noinline)) long work(int rounds, long least) {
  long total = 0;
  for (int round = 0; round < rounds; round++) {
    long seed = round % 16 + least;
    total += scale(seed, 4);
    total += relay(total % 64);
    if (sink == -77) printf("never\n");
    announce(total);
  }
  return total;
}

int main(int argc, char **argv) {
  int rounds = argc > 1 ? atoi(argv[1]) : 2000;
  // Something for valgrind to find.
  long least = argc > 2 ? *(volatile long *)malloc(sizeof(long)) : 9;
  printf("%ld\n", work(rounds, least));
  return EXIT_SUCCESS;
}
