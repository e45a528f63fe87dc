// The library of rv-tls-descriptors.c. This C library has no descriptors, so none may be left at run time.
typedef unsigned long long u64;
__thread u64 lib_dynamic __attribute__((tls_model("initial-exec"))) = 1;

u64 lib_step(u64 v) { return v % 3 ? lib_dynamic ^ v : v / 3; }
