// Parts of a library that starts in an unusual way, and the program that uses it.
#include <stdio.h>
#include <unistd.h>

#if defined USER
void plugin(void);
// It takes the place of the library's constructor of that name.
void prepare(void) { puts("interposed"); }
int main(void) { plugin(); }
#else
#include "plugin.c"
#endif

#if defined EXPORTED
__attribute__((constructor(101))) void prepare(void) { puts("own"); }
__attribute__((constructor(102))) static void second(void) { puts("second"), step(); }
#elif defined LOADER
const char loader[] __attribute__((section(".interp"))) = LOADER;
void run(void) { plugin(), _exit(0); }
#endif
