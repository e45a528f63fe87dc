// All four TLS models, built as PIC and linked into an executable, so the linker rewrites the code.
// The emitted relocations then no longer describe the bytes, and applying them again corrupts it.
// cflags: -O2 -fPIC -pthread
// ldflags: -pie -pthread
// lib: tls-models.lib.c
// moved: step lib_step
#include <pthread.h>
#include <stdio.h>
typedef unsigned long long u64;

extern __thread u64 lib_dynamic;
extern __thread u64 lib_initial __attribute__((tls_model("initial-exec")));
__thread u64 own_dynamic = 3;
__thread u64 own_initial __attribute__((tls_model("initial-exec"))) = 4;
static __thread u64 own_local[2] __attribute__((tls_model("local-dynamic"))) = {5, 6};
static __thread u64 own_exec __attribute__((tls_model("local-exec"))) = 7;
u64 lib_step(u64);

__attribute__((noinline)) static u64 step(u64 v) {
  if (v & 1) lib_dynamic += v; else own_dynamic ^= v;
  if (v & 2) lib_initial += own_dynamic; else own_initial += lib_dynamic;
  if (v & 4) own_local[v >> 3 & 1] += own_initial; else own_exec += own_local[0];
  return v & 16 ? lib_step(v) : own_exec ^ own_local[1];
}

static void *work(void *out) {
  u64 x = 1, sum = 0;
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    sum = sum * 31 + step(x >> 20);
  }
  *(u64 *)out = sum;
  return 0;
}

int main(void) {
  u64 sum, other;
  pthread_t t;
  if (pthread_create(&t, 0, work, &other)) return 2;
  work(&sum);
  pthread_join(t, 0);
  printf("%016llx\n", sum);
  return sum != other || sum != 0x36c5f6b599235ed5ULL;
}
