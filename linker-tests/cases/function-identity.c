// Functions with the same body keep different addresses, and one function has one address whether
// it comes from code, data or a shared library. Folding, or a half-updated pointer, breaks this.
// cflags: -O2 -fno-pie
// ldflags: -no-pie
// lib: function-identity.lib.c
// moved: name_of main
#include <stdio.h>
typedef unsigned long long u64;
typedef u64 (*fn)(u64);

u64 lib_scale(u64); // its address here is a PLT entry, which the library must see too
fn lib_view(int which);

#define TWIN(name) \
  __attribute__((noinline)) u64 name(u64 v) { return v % 5 ? v * 7 + 1 : v / 5; }
TWIN(left) TWIN(right)
fn volatile table[3] = {left, right, lib_scale};

__attribute__((noinline)) static int name_of(fn f) {
  if (f == left) return 0;
  if (f == right) return 1;
  return f == lib_scale ? 2 : -1;
}

int main(void) {
  u64 x = 1, sum = 0, bad = 0;
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    int k = (x >> 40) % 3;
    fn f = x >> 63 ? table[k] : lib_view(k);
    bad += name_of(f) != k;
    sum = sum * 31 + f(x >> 20) + left(i) + right(sum);
  }
  printf("%016llx\n", sum);
  return bad || sum != 0xbecb8a373df8764bULL;
}
