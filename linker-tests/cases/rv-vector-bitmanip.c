// Vector and bit manipulation instructions are copied as they are, and a dispatch may use sh2add.
// arch: riscv64
// cc: clang
// host: lld mold
// cflags: -O3 -march=rv64gcv_zba_zbb_zbs
// moved: kernel
#include "vector-extensions.inc"
