// A call through a TLS descriptor keeps every register but one, and linkers relax it to other instructions.
// arch: x86_64
// cflags: -O2 -fPIC -mtls-dialect=gnu2
// lib: tls-models.lib.c
// moved: step
#include "tls-descriptors.inc"
