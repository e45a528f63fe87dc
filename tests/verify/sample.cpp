// A small program with exceptions, a jump table and function pointers, to be damaged.
extern "C" int printf(const char *, ...);

struct Guard {
  ~Guard() { printf("left\n"); }
};

[[gnu::noinline]] static int step(int kind, int value) {
  switch (kind) {
  case 0: return value + 1;
  case 1: return printf("%d\n", value);
  case 2: throw value;
  case 3: return value * value;
  case 4: return value / kind + printf("four\n");
  case 5: throw 1.5;
  default: return 0;
  }
}

int (*volatile stepper)(int, int) = step;

int main(int count, char **) {
  for (int round = 0; round < 20000; round++) try {
    Guard guard;
    count += stepper(round % 7, count & 255);
  } catch (int value) {
    count -= value;
  } catch (...) {
  }
}
