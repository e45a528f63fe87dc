// Throws, rethrows and destructors on a hot path, with hot and cold call sites in one function.
// Splitting must keep every call site with its landing pad, action and frame state.
// cflags: -O2
// modes: pie no-pie static static-pie shared sections
// moved: risky middle main
#include <stdio.h>
typedef unsigned long long u64;

static u64 trail;
struct Mark {
  u64 id;
  ~Mark() { trail = trail * 33 + id; }
};
struct Base { u64 v; };
struct Derived : Base {};

__attribute__((noinline)) static u64 risky(u64 v) {
  Mark m{1};
  if (v % 23 == 0) throw Derived{{v}};
  if (v % 29 == 0) throw Base{v};
  if (v % 97 == 0) throw int(v & 0xff);
  return v * 3;
}

__attribute__((noinline)) static u64 middle(u64 v) {
  if (v % 4 == 0) return v; // leaves before any frame is needed
  Mark m{2};
  try {
    u64 r = risky(v);
    if (v % 50 == 1) {
      Mark rare{3};
      r += risky(v / 50 * 23);
    }
    return r;
  } catch (const Derived &d) {
    Mark n{4};
    if (d.v & 2) throw;
    return risky(d.v + 6);
  }
}

int main() {
  u64 x = 1, sum = 0;
  for (int i = 0; i < 3000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    try {
      sum = sum * 31 + middle(x >> 20);
    } catch (const Base &b) {
      sum ^= b.v;
    } catch (...) {
      sum += 5;
    }
  }
  sum ^= trail;
  printf("%016llx\n", sum);
  return sum != 0x275d51c81e8ffe6bULL;
}
