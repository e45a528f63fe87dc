// gcc takes the address of a local before it makes room for it. A signal overwrites what lies below the stack pointer.
// arch: x86_64
// cflags: -O2 -fno-omit-frame-pointer -fno-stack-protector
// moved: occurrences
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

struct histogram {
  long counts[200];
};

volatile long seen;

__attribute__((noinline)) void note(struct histogram *histogram) {
  seen += histogram->counts[3];
  fflush(stdout);
}

__attribute__((noinline)) long occurrences(const unsigned char *text, long length, long round) {
  struct histogram histogram = {0};
  for (long i = 0; i < length; i++) histogram.counts[text[i]]++;
  if (__builtin_expect(round % 1000 == 999, 0)) note(&histogram);
  return histogram.counts[round % 200] + length;
}

static void tick(int signal) { (void)signal; }

int main(void) {
  static unsigned char text[] = {1, 2, 2};
  static volatile long length = sizeof text;
  signal(SIGALRM, tick);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, 0);
  long sum = 0;
  for (long round = 0; round < 1000000; round++) sum += occurrences(text, length, round);
  printf("%ld\n", sum);
}
