// A second unit, which has a function that the linker discards.
#define LIMIT 17
extern volatile long sink;

long unused(long value) {
  for (int round = 0; round < sink; round++) value = value * 31 + sink;
  return value;
}

long other(long value) {
  long steps = 0;
  for (long rest = value < 0 ? -value : value; rest > 1 && steps < LIMIT; steps++) {
    rest = rest % 2 ? 3 * rest + 1 : rest / 2;
    sink ^= rest;
  }
  return steps;
}
