// Relaxing a TLS descriptor sequence leaves an auipc under a relocation that is not its own.
// arch: riscv64
// cc: clang
// host: lld
// cflags: -O2 -fPIC -mtls-dialect=desc
// lib: rv-tls-descriptors.lib.c
// moved: step
#include "tls-descriptors.inc"
