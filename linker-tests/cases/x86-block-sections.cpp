// Each block is a section with its own FDE and exception table, and all landing pads lie in one of them.
// arch: x86_64
// cc: clang
// cflags: -O2 -std=c++14 -w -fbasic-block-sections=all
// moved: sort_out
#include "exception-tables.inc"
