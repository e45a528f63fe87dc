// Functions that can be inlined at link time.
//
// Each starts on the line of its name, so that a breakpoint has the same line with or without a prologue.
// It is thread-local because RISC-V reaches a global with a pair of instructions, which keeps a function out of line.
extern __thread volatile long sink __attribute__((tls_model("local-exec")));
long report(long value);

static inline __attribute__((always_inline)) long twice(long half) {
  sink = half;
  sink = half + 7;
  return 2 * half;
}

__attribute__((noinline)) long scale(long value, int factor) { long scaled = value * factor;
  if (scaled > 20) {
    long excess = scaled - 20;
    sink = excess;
    sink = excess + factor;
    scaled += twice(excess);
  }
  sink = scaled;
  return scaled;
}

// Its tail call is to another leaf.
long forward(long given) { sink = given;
  return scale(given + 1, 3);
}

// Its tail call stays a call.
void announce(long news) {
  sink = news;
  report(news * 5);
}
