// dladdr and dlsym agree with a function's address, a library's call is interposed, and alignment is kept.
// mold 1.10 crashes on it under -q, so it is not among the hosts.
// host: lld ld
// cflags: -O2
// ldflags: -rdynamic
// modes: pie no-pie
// lib: symbol-lookup.lib.c
// moved: chosen aligned
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int lib_calls(int);
int chosen(int v) { return v % 3 ? v * 2 : -v; }
__attribute__((aligned(256))) int aligned(int v) { return v % 5 ? v + 1 : 0; }

int main(void) {
  void *volatile pointers[] = {chosen, aligned, dlsym(RTLD_DEFAULT, "lib_calls")};
  for (int i = 0; i < 3; i++) {
    Dl_info info;
    if (!dladdr(pointers[i], &info) || info.dli_saddr != pointers[i] || dlsym(RTLD_DEFAULT, info.dli_sname) != pointers[i]) return 1;
    printf("%s %d ", info.dli_sname, ((int (*)(int))pointers[i])(7));
  }
  printf("%d\n", lib_calls(4));
  return (unsigned long)pointers[1] % 256 != 0;
}
