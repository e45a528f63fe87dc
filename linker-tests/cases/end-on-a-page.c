// `_end` falls on the page where the new code starts. It still marks the end of the data.
// modes: pie no-pie
// moved: main end_of_data
#include <stdio.h>

extern char _end[];
__attribute__((aligned(1 << 16))) char last[1 << 16];

__attribute__((noinline)) char *end_of_data(void) { return _end; }

int main(void) {
  char *volatile end = end_of_data();
  printf("%td\n", end - last);
  return end != last + sizeof last;
}
