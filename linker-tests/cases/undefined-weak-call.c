// Linkers differ in what they make of a call to a weak function that nobody defines.
// modes: default no-pie
// cflags: -O2
// moved: main
#include <stdio.h>

extern void hook(void) __attribute__((weak));

__attribute__((noinline)) void last(void) {
  if (hook) hook();
}

int main(void) {
  for (int i = 0; i < 5000; i++) last();
  if (hook) hook();
  puts("done");
}
