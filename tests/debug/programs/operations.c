// gcc describes these variables with operations that name other entries.
#include <stdio.h>

volatile long sink;
long other(long value);

static inline void add(long *sum, long value) { *sum += other(value); }

__attribute__((noinline)) long average(double weight, int count) {
  double unused = weight * count;
  long sum = 0;
  for (int step = 0; step < count; step++) add(&sum, step);
  return sum / count;
}

int main(int argc, char **argv) { printf("%ld\n", average(argv[0] ? 0.5 : 1, argc + 4)); }
