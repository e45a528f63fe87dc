// musl has no unwind tables, and its cancellable system call compares the address of a signal with its own labels.
// modes: musl
// cflags: -O2
// moved: main vfprintf qsort
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static jmp_buf back;
static int ends[2], cleaned;

static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }
static void clean(void *flag) { *(int *)flag = 1; }

static void *wait_for_ever(void *unused) {
  char byte;
  pthread_cleanup_push(clean, &cleaned);
  if (read(ends[0], &byte, 1) >= 0) abort();
  pthread_cleanup_pop(0);
  return unused;
}

int main(void) {
  static int values[500];
  for (int i = 0; i < 500; i++) values[i] = i * 7919 % 503;
  qsort(values, 500, sizeof *values, compare);
  if (!setjmp(back)) longjmp(back, 1);

  pthread_t thread;
  void *result;
  if (pipe(ends) || pthread_create(&thread, 0, wait_for_ever, 0)) return 1;
  usleep(50000);
  if (pthread_cancel(thread) || pthread_join(thread, &result)) return 1;
  printf("%d %d %.3f\n", values[0], values[499], strtod("2.5e-1", 0));
  return result != PTHREAD_CANCELED || !cleaned;
}
