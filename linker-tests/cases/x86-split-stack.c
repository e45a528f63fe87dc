// `__morestack` runs the rest of its caller on a new stack, and finds it just after the return that follows its call.
// arch: x86_64
// cc: gcc
// host: lld
// cflags: -O2 -fsplit-stack
// ldflags: -fsplit-stack
// left: descend inner-call
#include <stdio.h>

__attribute__((noinline)) long descend(long depth) {
  volatile char room[500];
  room[depth % 500] = depth;
  return depth ? descend(depth - 1) + room[depth % 500] : 0;
}

int main(void) { printf("%ld\n", descend(20000)); }
