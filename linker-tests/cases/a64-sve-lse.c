// SVE loops and LSE atomics are copied as they are, and no counter clobbers a register that they use.
// arch: aarch64
// cflags: -O3 -march=armv8.5-a+sve
// moved: kernel
#include "vector-extensions.inc"
