// The library of symbol-lookup.c. The program's `chosen` takes the place of this one.
__attribute__((noinline, weak)) int chosen(int v) { return v; }

int lib_calls(int v) { return v & 1 ? chosen(v) + 100 : chosen(v + 1) + 200; }
