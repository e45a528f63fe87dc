// setjmp returns twice, a signal handler leaves by siglongjmp, and backtrace() counts frames from
// rare blocks. Reordered or split blocks need the right frame state at every call.
// cflags: -O2 -fasynchronous-unwind-tables -fno-optimize-sibling-calls
// moved: descend depth main
#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
typedef unsigned long long u64;

static jmp_buf plain;
static sigjmp_buf from_signal;
static u64 x = 1, sum, bad;
static int base_depth, round_;
static volatile u64 port;

static void on_signal(int sig) { siglongjmp(from_signal, sig); }

__attribute__((noinline)) static int depth(void) {
  void *frames[32];
  return backtrace(frames, 32);
}

__attribute__((noinline)) static u64 descend(u64 v, int level) {
  if (v % 8 == 0 || level == 6) return v;
  volatile u64 pad[5] = {v, 1, 2, 3, 4};
  if (v % 61 == 1) longjmp(plain, level);
  if (v % 211 == 2) raise(SIGUSR1);
  if (v % 37 == 3) bad += depth() != base_depth + level;
  u64 r = descend(v / 3, level + 1);
  port = r;
  return r * 5 + pad[v % 5];
}

int main(void) {
  signal(SIGUSR1, on_signal);
  base_depth = depth();
  if (sigsetjmp(from_signal, 1)) sum += 1000;
  while (round_++ < 4000) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    switch (setjmp(plain)) {
      case 0: sum = sum * 31 + descend(x >> 20, 1); break;
      case 1: sum ^= x; break;
      default: sum += 7;
    }
  }
  printf("%016llx\n", sum);
  return bad || sum != 0x194caf2a73467e55ULL;
}
