// Small functions that can be copied into their callers, and some that only look so. An exception and a longjmp
// pass through tail calls that become calls.
// modes: pie no-pie
// cflags: -O2
// moved: main guarded
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#ifdef __clang__
#define APART extern "C" __attribute__((noinline, weak))
#else
#define APART extern "C" __attribute__((noipa))
#endif

typedef unsigned long u64;
u64 table[16], cleanups;
std::jmp_buf point;

APART u64 straight(u64 x) { return x * 3 + 1; }
APART u64 reads_data(u64 x) { return table[x % 16] += x; }
APART u64 loops(u64 x) {
  u64 bits = 0;
  for (; x > 1000; x /= 7) bits += x & 1;
  return bits;
}
APART u64 throws(u64 x) {
  if (x % 1024 == 0) throw x;
  return x >> 3;
}
APART u64 may_tail_call(u64 x) { return x & 1 ? x ^ 5 : throws(x); }
APART u64 forwards(u64 x) { return may_tail_call(x + 2); }
APART u64 through_pointer(u64 x, u64 (*callee)(u64)) { return callee(x + 1); }
APART u64 through_plt(const char *text) { return std::strlen(text + 1); }
APART u64 (*takes_address())(u64) { return straight; }
APART void leaves(int value) { std::longjmp(point, value); }
APART void may_leave(u64 x) {
  if (x % 512 == 0) leaves(1);
}
APART void *return_address() { return __builtin_return_address(0); }
APART void empty() { __asm__ volatile(""); }
APART void ends_in_empty(u64 x) {
  table[0] += x;
  empty();
}

struct Guard {
  ~Guard() { cleanups++; }
};

APART u64 guarded(u64 x) {
  Guard guard;
  return forwards(x) + through_pointer(x, throws);
}

APART bool jumps_back(u64 x) {
  if (setjmp(point)) return true;
  may_leave(x);
  return false;
}

int main() {
  u64 x = 1, sum = 0, caught = 0, jumped = 0;
  for (int round = 0; round < 4000; round++) {
    x = x * 6364136223846793005UL + 1442695040888963407UL;
    u64 v = x >> 24;
    sum = sum * 31 + straight(v) + reads_data(v) + loops(v) + through_plt("some text" + v % 4);
    try {
      sum += guarded(v) + may_tail_call(v);
    } catch (u64) {
      caught++;
    }
    jumped += jumps_back(v);
    ends_in_empty(v);
    if (takes_address() != straight || return_address() == return_address()) std::abort();
  }
  std::printf("%lx %lx %lu %lu\n", sum, table[0], caught, jumped);
  return !caught || !jumped || cleanups != 4000;
}
