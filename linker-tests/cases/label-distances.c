// Distances between labels that count from a function's very entry, or that another function adds up.
// cc: gcc
// cflags: -O2
// moved: main
#include <stdio.h>

#define APART __attribute__((noinline, noclone))

const int *distances;
char *base;
volatile long sink;

APART long from_entry(const unsigned char *code, long value) {
  static const int table[] = {&&increment - &&increment, &&next - &&increment, &&triple - &&increment};
increment:
  value++;
next:
  goto *(&&increment + table[*code++]);
triple:
  return value * 3;
}

APART long threaded(void **code, long value) {
  static const int table[] = {0, &&triple - &&increment, &&negate - &&increment, &&end - &&increment};
  if (!code) return distances = table, base = &&increment, 0;
increment:
  if (++value < 0) goto negate;
  if (value == sink - 7) goto triple;
  goto **code++;
negate:
  sink = value = -value ^ 77;
  if (value & 1) goto end;
triple:
  value *= 3;
  goto **code++;
end:
  return value;
}

int main(void) {
  static unsigned char opcodes[] = {0, 1, 1, 0, 1, 3}, others[] = {0, 1, 1, 2};
  void *code[sizeof opcodes];
  threaded(0, 0);
  for (unsigned i = 0; i < sizeof opcodes; i++) code[i] = base + distances[opcodes[i]];
  long sum = 0;
  for (int i = 0; i < 5000; i++) sum += threaded(code, i) + from_entry(others, i);
  printf("%ld\n", sum);
}
