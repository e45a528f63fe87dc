// Inlined calls, nested scopes, a switch and a cold path, with lines for a debugger to stop at.
#include <stdio.h>
#include <stdlib.h>

struct point { long x, y; };
volatile long sink;
long other(long value);

__attribute__((noinline)) void note(long value) { sink += value; }
__attribute__((noinline, cold)) void complain(long value) { sink -= value; }

static inline __attribute__((always_inline)) long fold(long value, int times) {
  long folded = value;
  if (value % 5 == 0) {
    long fifth = value / 5;
    note(fifth); // stop
    folded += fifth * times;
  }
  return folded;
}

__attribute__((noinline)) long classify(int kind, struct point at) {
  long score = at.x * 3 + kind;
  switch (kind) {
  case 0:
    note(score + 1); // stop
    break;
  case 1:
    score += fold(at.y, kind + 2);
    break;
  case 2:
    note(score * 7); // stop
    score ^= sink;
    break;
  case 3:
    complain(score); // stop
    score -= other(at.y);
    break;
  case 4:
    score = other(score) + at.y;
    note(score - 9); // stop
    break;
  case 5:
    score *= other(kind);
    break;
  }
  return score + at.y;
}

__attribute__((noinline)) long walk(int count, long seed) {
  long total = seed;
  for (int step = 0; step < count; step++) {
    struct point at = {total % 11, step * 5};
    if (step % 2) {
      note(total); // stop
      total += classify(step, at);
    } else {
      total -= 2 * classify(step, at);
    }
  }
  return total;
}

int main(int argc, char **argv) {
  printf("%ld\n", walk(argc + 5, argv[0] ? 40 : 0));
  return EXIT_SUCCESS;
}
