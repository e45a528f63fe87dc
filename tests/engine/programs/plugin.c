static volatile int sink;
__attribute__((noinline)) static void step(void) { sink = 1; }

void plugin(void) {
  for (int i = 0; i < 70; i++) step();
}
