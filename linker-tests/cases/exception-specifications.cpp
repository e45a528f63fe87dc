// Exception specifications have lists of their own, and a call that no entry covers must end the program.
// cflags: -O2 -std=c++14 -w
// modes: pie static
// moved: specified sort_out sealed
#include "exception-tables.inc"
