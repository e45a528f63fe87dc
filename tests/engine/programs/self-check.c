// Prints a sum over its own code. WAY says how it finds that code.
#include <stdio.h>

extern const unsigned char __executable_start[], etext[];

__attribute__((noipa)) static unsigned long sum(const unsigned char *start, const unsigned char *end) {
  unsigned long sum = 0;
  while (start < end) sum = sum * 31 + *start++;
  return sum;
}

int main(void) {
  const unsigned char *own = (const unsigned char *)main;
  printf("%lx\n", WAY == 1 ? sum(own, own + 64) : sum(__executable_start, etext));
}
