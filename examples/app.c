// The program that every example builds: it finds the longest Collatz chain below a limit.
#include <stdio.h>
#include <stdlib.h>

__attribute__((noinline)) unsigned steps(unsigned long n) {
  unsigned count = 0;
  for (; n != 1; count++) {
    if (n > -1ul / 4) {
      fprintf(stderr, "%lu is too large\n", n);
      exit(1);
    }
    n = n % 2 ? 3 * n + 1 : n / 2;
  }
  return count;
}

int main(int argc, char **argv) {
  unsigned long limit = argc > 1 ? strtoul(argv[1], NULL, 10) : 1000, best = 1;
  unsigned most = 0;
  for (unsigned long n = 1; n < limit; n++) {
    unsigned count = steps(n);
    if (count > most)
      most = count, best = n;
  }
  printf("%lu takes %u steps\n", best, most);
  return 0;
}
