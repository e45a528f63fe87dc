// The outliner makes calls across which every register stays live. The large array puts new code out of a
// short jump's reach, so the old entries need long ones.
// cc: clang
// cflags(x86_64): -mno-red-zone
// cflags: -Oz -mllvm -enable-machine-outliner=always
// moved: OUTLINED_FUNCTION_0 rotate_1
#include <stdio.h>

char large[4 << 20];
volatile long from[16] = {2, 3, 5, 7, 11, 13, 17, 19}, to[12];

#define ROTATE(n) \
  __attribute__((noinline)) void rotate_##n(volatile long *in, volatile long *out) { \
    long a = in[0], b = in[1], c = in[2], d = in[3], e = in[4], f = in[5], g = in[6], h = in[7]; \
    in[8 + n] = g; \
    out[0] = b, out[1] = c, out[2] = d, out[3] = e, out[4] = f, out[5] = a; \
    out[6] = c, out[7] = d, out[8] = e, out[9] = f, out[10] = a, out[11] = b; \
    in[12 + n] = h; \
  }
ROTATE(1)
ROTATE(2)
ROTATE(3)

int main(void) {
  for (int round = 0; round < 1000; round++) rotate_1(from, to);
  rotate_2(from, to), rotate_3(from, to);
  long sum = from[13] + from[14] + from[15];
  printf("%ld %ld\n", sum, to[11]);
  return sum != 3 * 19 || large[sum];
}
