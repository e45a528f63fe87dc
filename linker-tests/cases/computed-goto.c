// Two interpreters: one has a table of label addresses (dynamic relocations into a function), one
// a table of label differences (often no relocation at all). Moved labels make either one stale.
// cflags: -O2
// modes: pie no-pie relr cet
// moved: by_address
#include <stdio.h>
typedef unsigned long long u64;

#define BODY                                        \
  NEXT;                                             \
  add: a += b; NEXT;                                \
  mul: a *= b | 1; NEXT;                            \
  swap: { u64 t = a; a = b; b = t; } NEXT;          \
  odd: if (a & 1) b ^= a >> 9; else b += 7; NEXT;   \
  skip: if (b % 3 == 0 && *pc != 5) pc++; NEXT;     \
  halt: return a ^ b;

__attribute__((noinline)) static u64 by_address(const unsigned char *pc, u64 a, u64 b) {
  static void *const table[] = {&&add, &&mul, &&swap, &&odd, &&skip, &&halt};
#define NEXT goto *table[*pc++]
  BODY
#undef NEXT
}

__attribute__((noinline)) static u64 by_offset(const unsigned char *pc, u64 a, u64 b) {
  static const int table[] = {0, &&mul - &&add, &&swap - &&add,
                              &&odd - &&add, &&skip - &&add, &&halt - &&add};
#define NEXT goto *(&&add + table[*pc++])
  BODY
}

int main(void) {
  unsigned char code[33];
  u64 x = 1, sum = 0, bad = 0;
  for (int i = 0; i < 3000; i++) {
    for (int k = 0; k < 32; k++) {
      x = x * 6364136223846793005ULL + 1442695040888963407ULL;
      code[k] = (x >> 40) % 5;
    }
    code[32] = 5;
    u64 got = by_address(code, x, sum);
    bad += got != by_offset(code, x, sum);
    sum = sum * 31 + got;
  }
  printf("%016llx\n", sum);
  return bad || sum != 0xf87c2c84593d56a8ULL;
}
