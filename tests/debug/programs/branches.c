// A tail call that is all of its block, so that the branch before it can go straight to the callee.
long choose(long value), other(long value);

#ifdef OTHER_UNIT
__attribute__((noipa)) long other(long value) { return value - 42; }
int main(void) { return choose(42) != 0; }
#else
volatile long sink;

long choose(long value) {
  if (value > 10) return other(value);
  sink = value;
  return 0;
}
#endif
