__attribute__((noipa)) static int step(long *n) {
  *n = *n % 2 ? 3 * *n + 1 : *n / 2;
  return 1;
}

int steps(long n) {
  int count = 0;
  while (n > 1)
    count += step(&n);
  return count;
}

// It can tell whether it runs where the linker put it.
extern char etext[] __attribute__((visibility("hidden")));
static volatile long distance;

__attribute__((noipa)) static void note_caller(void) { distance = etext - (char *)__builtin_return_address(0); }

__attribute__((noipa)) static long nameless(void) {
  note_caller();
  return distance;
}

long introspect(void) { return nameless(); }
