// Addresses at and around a jump table that do not mean the table, and indices that count from its middle.
// modes: pie no-pie
// cflags: -O2
// moved: main
#include <stdio.h>

#define APART __attribute__((noinline))
#define CASES(first) \
  case first: sum += sink; break; \
  case first + 1: sum *= 3, sink = 1; break; \
  case first + 2: sum ^= 77, sink = sum; break; \
  case first + 3: sum -= sink * 5; break; \
  case first + 4: sum <<= 2, sink = 9; break; \
  case first + 5: sum += sink + 11; break; \
  case first + 6: sum = ~sum, sink = 3; break; \
  case first + 7: sink = sum * sum; break; \
  case first + 8: sum |= sink; break; \
  case first + 9: sum &= sink + 99; break; \
  case first + 10: sink = -sum; break; \
  case first + 11: sum += 5, sink += 2; break;

typedef unsigned long u64;
volatile u64 sink;

// The array comes first in `.rodata`, so that its end is the start of the first table.
extern const int steps[8] __attribute__((visibility("hidden")));
__asm__(".pushsection .rodata; .balign 8; .hidden steps; steps: .4byte 0, 1, 2, 3, 4, 5, 6, 11; .popsection");

APART u64 up_to_the_table(const int *step, u64 sum) {
  for (; step != steps + 8; step++) switch (*step) { CASES(0) }
  return sum;
}

// `weights - 1` is the last entry of the table.
static const int weights[] = {3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8};
APART u64 into_the_table(int choice, long count, u64 sum) {
  for (long index = 1; index <= count; index++) sink = sum += weights[index - 1] * index;
  switch (choice) { CASES(0) }
  return sum;
}

APART u64 from_the_middle(long choice, u64 sum) {
  switch (choice) {
    CASES(-4)
  default: __builtin_unreachable();
  }
  return sum;
}

APART u64 among_other_fields(long choice, long priced, u64 sum) {
  static const struct { const void *label; long cost, size; } ways[] = {{&&add, 1, 2}, {&&scale, 3, 4}, {&&flip, 5, 6}};
  sink = ways[priced].cost;
  goto *ways[choice].label;
add:
  if (sink < 9) return sum + sink;
scale:
  if (sink < 8) return sink = 1, sum * 3;
flip:
  return sink = sum, sum ^ 77;
}

int main(void) {
  const int *volatile first = steps;
  u64 sum = up_to_the_table(first, 5);
  for (volatile int choice = 0; choice < 12; choice++) {
    sum = into_the_table(choice, choice, sum) + from_the_middle(choice - 4, sum);
    sum = among_other_fields(choice % 3, choice / 4, sum);
  }
  printf("%lx\n", sum);
}
