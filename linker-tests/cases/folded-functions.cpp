// The linker folds identical functions, so one body has several names, unwind entries and callers.
// host: lld mold
// cflags: -O2 -ffunction-sections -fdata-sections
// ldflags: -Wl,--icf=all,--gc-sections
// moved: main
#include <cstdio>

[[gnu::noinline]] void check(long value) {
  if (value % 97 == 0) throw value;
}

template <typename Tag> [[gnu::noinline]] long step(long value) {
  if (value % 5 == 0) check(value);
  return value * 3 + 1;
}

long (*volatile steps[])(long) = {step<char>, step<short>, step<int>};

int main() {
  long sum = 0;
  for (long i = 0; i < 5000; i++) {
    try {
      sum += steps[i % 3](i) + step<long>(i + 1);
    } catch (long value) {
      sum -= value;
    }
  }
  std::printf("%ld\n", sum);
}
