// Tables of label differences whose base cannot be traced: a constant in the instruction that adds it, and a variable.
// Without optimization the sum goes through a stack slot, to a jump that also serves plain pointers.
// modes: pie no-pie
// cflags: -O0
// moved: main
// left: from_variable indirect-jump
#include <stdio.h>

#define WALK(name, base) \
  unsigned name(unsigned h) { \
    static const int differences[] = {&&a - &&a, &&b - &&a, &&c - &&a, &&d - &&a}; \
    static void *volatile pointers[] = {&&b, &&d, &&a}; \
    int steps = 0; \
  a: \
    h = h * 31 + 7; \
    if (h & 64) goto *pointers[h >> 9 & 1]; \
  b: \
    h ^= h >> 5; \
    if (h & 128) goto d; \
  c: \
    h += 12345; \
  d: \
    if (++steps < 100) goto *(base + differences[h >> 3 & 3]); \
    return h; \
  }

WALK(from_constant, &&a)
WALK(from_variable, pointers[2])

int main(void) {
  printf("%u\n", from_constant(1));
  return from_constant(2) != from_variable(2);
}
