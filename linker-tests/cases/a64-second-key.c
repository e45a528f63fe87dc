// Return addresses signed with the B key, which the CIE says with a letter of its own. A backtrace needs it.
// arch: aarch64
// cflags: -O2 -mbranch-protection=pac-ret+b-key -fasynchronous-unwind-tables -fexceptions
// moved: descend main
#include <pthread.h>
#include <stdio.h>

static int cleaned;
static void clean(int *depth) { cleaned += *depth; }

__attribute__((noinline)) int descend(int depth) {
  __attribute__((cleanup(clean))) int mine = depth;
  if (depth == 0) pthread_exit(0);
  return descend(depth - 1) + 1;
}

static void *run(void *unused) { return (char *)unused + descend(9); }

int main(void) {
  pthread_t thread;
  if (pthread_create(&thread, 0, run, 0) || pthread_join(thread, 0)) return 1;
  printf("%d\n", cleaned);
  return cleaned != 45;
}
