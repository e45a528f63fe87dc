#include <stdio.h>
typedef unsigned long long u64;

static unsigned values[1000];
static u64 total;

__attribute__((noinline)) static u64 kernel(unsigned *restrict v, int n, unsigned k) {
  u64 sum = 0;
  for (int i = 0; i < n; i++) sum += v[i] = v[i] > k ? v[i] * 3 + k : (v[i] ^ k) + i;
  switch (sum % 7) {
    case 0: return __builtin_popcountll(sum);
    case 1: return __builtin_clzll(sum | 1);
    case 2: return sum << 9 | sum >> 55;
    case 3: return __atomic_add_fetch(&total, sum, __ATOMIC_SEQ_CST);
    case 4: return __sync_val_compare_and_swap(&total, total, sum);
    case 5: return sum & ~(1ULL << k % 64);
    default: return __builtin_bswap64(sum);
  }
}

int main(void) {
  u64 sum = 0;
  for (unsigned i = 0; i < 300; i++) sum = sum * 31 + kernel(values, 700 + i, i * 2654435761u);
  printf("%016llx\n", sum);
}
