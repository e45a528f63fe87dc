// Control flow whose counts are known. Each mark is a function, so that a test finds its count by name.
#include <setjmp.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

extern "C" {
static volatile int sink;
#define FUNCTION __attribute__((noinline, used))
#define MARK(name) FUNCTION void name(void) { sink = __COUNTER__; }
MARK(left) MARK(right) MARK(survived) MARK(caught) MARK(resumed) MARK(in_both) MARK(in_child) MARK(never)

FUNCTION void branches(int i) {
  if (i % 4 == 0) sink = 1, sink = 2, sink = 3;
  sink = 4;
}

FUNCTION void dispatches(int i) {
  switch (i % 28) {
    case 0: sink = 10; break;
    case 1 ... 2: sink = 11, sink = 1; break;
    case 3 ... 5: sink = sink + 12; break;
    case 6 ... 9: sink = sink * 13; break;
    case 10 ... 14: sink = sink ^ 14; break;
    case 15 ... 20: sink = sink - sink; break;
    case 21 ... 27: sink = sink | 16; break;
  }
}

static void (*volatile pointers[2])(void) = {left, right};
FUNCTION void points(int i) { pointers[i % 10 >= 3](); sink = 0; }
FUNCTION void throws(int i) { if (i % 20 == 0) throw i; }

FUNCTION void catches(int i) {
  try { throws(i); survived(); } catch (int) { caught(); }
}

static jmp_buf back;
FUNCTION void jumps(int i) { if (i % 25 == 0) longjmp(back, 1); }
FUNCTION void sets(int i) {
  if (setjmp(back)) resumed(); else jumps(i);
  sink = 0;
}

FUNCTION void leaves(void) { if (sink != -1) exit(0); }
}

int main() {
  for (int i = 0; i < 1000; i++) branches(i), points(i), catches(i), sets(i);
  for (int i = 0; i < 2800; i++) dispatches(i);
  // Both processes count at once, so sharing a slab would lose increments.
  pid_t child = fork();
  for (int i = 0; i < 500000; i++) in_both();
  if (child == 0) in_child(), _exit(0);
  waitpid(child, 0, 0);
  leaves();
  never();
}
