// A program with known counts: it classifies as many numbers as its argument says, one in 16 of them rare.
// With NEXT_RELEASE its code shifts, and a function gets another name. With TAIL_CALLS it has more for passes to do.
#include <stdio.h>
#include <stdlib.h>

#define KEEP __attribute__((noinline, noclone))

#ifdef NEXT_RELEASE
#define mix scramble
#endif

volatile unsigned sink;
#ifdef LARGE_BSS
char spare[1 << 20];
#endif

KEEP static void rare(unsigned n) { sink = sink * 7 + n; }

KEEP static void never(unsigned n) { printf("%u is too large\n", n); }

KEEP static unsigned mix(unsigned n) {
  for (unsigned round = n & 3; round; round--) {
    sink ^= n;
    n = n * 2654435761u + (n >> 7);
  }
  return n ^ sink;
}

KEEP unsigned classify(unsigned n) {
#ifdef NEXT_RELEASE
  if (sink == 0xdeadbeef)
    puts("a check that the old release lacks");
#endif
  // The hints are wrong, so that a profile has something to improve.
  if (__builtin_expect(n > 2000000000, 1))
    never(n);
  if (__builtin_expect(n % 16 == 0, 1))
    rare(n);
  switch (n % 8) {
  case 0: sink += 3; break;
  case 1: sink *= 5; break;
  case 2: sink -= n; break;
  case 3: sink ^= 9; break;
  case 4: sink >>= 1; break;
  case 5: sink |= 2; break;
  }
  return mix(n) + 1;
}

#if defined __x86_64__ && !defined ONLY_C
// `hop` starts with a block that only jumps, and `twice` runs into `once`, which is an entry of its own.
__asm__(".text\n"
        ".globl hop; .type hop, @function\n"
        "hop: jmp 2f\n"
        "1: lea 1(%rdi), %eax; ret\n"
        "2: test $3, %edi; jnz 1b; xor %eax, %eax; ret\n"
        ".size hop, . - hop\n"
        ".globl twice, once; .type twice, @function; .type once, @function\n"
        "twice: add $1000, %edi\n"
        "once: test $1, %edi; jz 3f; inc %edi\n"
        "3: mov %edi, %eax; ret\n"
        ".size once, . - once; .size twice, . - twice\n");
unsigned hop(unsigned), twice(unsigned), once(unsigned);
#define HAND_WRITTEN(n) (hop(n) + twice(n) + once(n))
#else
#define HAND_WRITTEN(n) 0
#endif

#ifdef TAIL_CALLS
KEEP static unsigned deep(unsigned n) { return mix(n) + rand() / RAND_MAX; }
KEEP static unsigned relay(unsigned n) { return n & 4 ? deep(n) : mix(n + 1); }
KEEP static unsigned choose(unsigned n) { return n & 1 ? relay(n) : n % 3 ? n : deep(n + 2); }
unsigned (*volatile pointer)(unsigned) = choose;
KEEP static unsigned through_pointer(unsigned n) { return pointer(n); }
#define MORE(n) (relay(mix(mix(n)) & 0) + relay(n) + through_pointer(n))
#else
#define MORE(n) 0
#endif

int main(int argc, char **argv) {
  unsigned sum = 0, count = atoi(argv[argc - 1]);
  for (unsigned n = 0; n < count; n++)
    sum += classify(n) + HAND_WRITTEN(n) + MORE(n);
  printf("%u\n", sum);
}
