// A signal handler knows small functions by their address, so a fault must happen there and not in a copy.
// host(riscv64): lld ld
// modes: pie no-pie shared
// checks: shuffle profile
// cflags: -O2 -fcf-protection=none
// moved: main
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <ucontext.h>
#include <unistd.h>

#if defined __x86_64__
#define PC gregs[REG_RIP]
#elif defined __aarch64__
#define PC pc
#else
#define PC __gregs[REG_PC]
#endif

#define LEAF __attribute__((noinline, visibility("hidden")))
LEAF int by_code(const volatile int *from) { return *from; }
LEAF long by_table(const volatile long *from) { return *from; }
// A call of this one could go straight to the next.
LEAF int forwards(const volatile int *from) { return by_code(from); }
LEAF long recovered(void) { return -1; }

void *volatile table[] = {by_table}, *volatile forwarder;

static void recover(int signal, siginfo_t *info, void *context) {
  __auto_type pc = &((ucontext_t *)context)->uc_mcontext.PC;
  // A counter may come before the first instruction.
  if (*pc - (size_t)by_code > 96 && *pc - (size_t)table[0] > 96) _exit(1);
  *pc = (size_t)recovered;
}

int main(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = recover, .sa_flags = SA_SIGINFO}, 0);
  forwarder = forwards;
  static const long one = 1;
  long sum = 0;
  for (volatile int i = 0; i < 3000; i++) {
    const void *volatile from = i % 100 ? &one : 0;
    sum += by_code(from) + by_table(from) + forwards(from);
  }
  printf("%ld\n", sum);
  return sum != 3 * (3000 - 2 * 30);
}
