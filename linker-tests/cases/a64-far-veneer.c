// A call to a distant section goes through the linker's veneer, which moves as far again.
// arch: aarch64
// host: ld
// cflags: -O1
// ldflags: -Wl,--section-start=distant=0x10000000
// moved: main __successor_veneer
#include <stdio.h>

__attribute__((section("distant"), noinline)) int successor(int n) { return n + 1; }

int main(int count, char **words) {
  printf("%d\n", successor(count));
  return successor(count) != 2;
}
