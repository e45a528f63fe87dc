// Threads and a forked child (which leaves by _exit) share a compare-and-swap loop. On AArch64 and
// RISC-V it is a load/store-exclusive loop, where an added store or a split can stop all progress.
// cflags: -O2 -pthread
// ldflags: -pthread
// moved: swap_if work
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <stdio.h>
typedef unsigned long long u64;

__attribute__((noinline)) static int swap_if(u64 *p, u64 old, u64 new_) {
  u64 seen;
#if defined(__aarch64__)
  unsigned failed;
  __asm__ volatile("1: ldaxr %0, [%2]\n cmp %0, %3\n b.ne 2f\n stlxr %w1, %4, [%2]\n cbnz %w1, 1b\n2:"
                   : "=&r"(seen), "=&r"(failed) : "r"(p), "r"(old), "r"(new_) : "cc", "memory");
#elif defined(__riscv)
  u64 failed;
  __asm__ volatile("1: lr.d.aq %0, (%2)\n bne %0, %3, 2f\n sc.d.rl %1, %4, (%2)\n bnez %1, 1b\n2:"
                   : "=&r"(seen), "=&r"(failed) : "r"(p), "r"(old), "r"(new_) : "memory");
#else
  seen = __sync_val_compare_and_swap(p, old, new_);
#endif
  return seen == old;
}

static void *work(void *shared) {
  u64 x = 1;
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    u64 add = x % 3 ? x >> 20 : x >> 40, old;
    do old = __atomic_load_n((u64 *)shared, __ATOMIC_RELAXED);
    while (!swap_if(shared, old, old + add));
  }
  return 0;
}

int main(void) {
  u64 *sum = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (sum == MAP_FAILED) return 2;
  int status = 1;
  pid_t child = fork();
  if (child == 0) {
    work(sum);
    _exit(0);
  }
  waitpid(child, &status, 0);
  pthread_t t[2];
  for (int i = 0; i < 2; i++)
    if (pthread_create(&t[i], 0, work, sum)) return 2;
  for (int i = 0; i < 2; i++) pthread_join(t[i], 0);
  printf("%016llx\n", *sum);
  return status || *sum != 0x04eb86d3fedd1bc6ULL;
}
