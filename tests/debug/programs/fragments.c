// The jump of `step` has unknown targets, and its cold fragment jumps back to its entry and into its middle.
#include <stdio.h>

volatile long sink, zero;
long other(long value);
__attribute__((noinline, cold)) void complain(long value) { sink -= value; }

__attribute__((noinline)) long step(long value) {
  __asm__ goto("lea %l1(%%rip), %%rax\nadd %0, %%rax\njmp *%%rax" : : "m"(zero) : "rax" : resume);
resume:
  if (value % 7 == 0) {
    complain(value);
    if (value % 2) return step(value + 1);
    value += sink;
  }
  return other(value) + value;
}

int main(void) {
  long total = 0;
  for (long value = 0; value < 30; value++) total += value % 3 ? step(value) : other(value);
  printf("%ld\n", total);
}
