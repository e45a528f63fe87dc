// Start-up code and small tables, scattered among much that is never used. An argument makes it start another way.
#include <stdio.h>

#define FUNCTION __attribute__((noinline, used))
#define EIGHT(F) F(0) F(1) F(2) F(3) F(4) F(5) F(6) F(7)

#define CASE(N) case N: return puts(#N) * N;

#define DEFINE(N)                                                                                \
  const long table##N[4] = {N + 1}, unused_table##N[1024] = {1};                                 \
  long read##N = N + 1, written##N = N + 1, unused_data##N[1024] = {1};                          \
  static long zeroed##N[4];                                                                      \
  long unused_zeros##N[1024];                                                                    \
  const long behind##N[4] = {N + 1};                                                             \
  const long *const pointers##N[2] = {behind##N, behind##N + 1}, *const unused_pointers##N[1024] = {unused_table##N}; \
  FUNCTION long start##N(int index) {                                                            \
    switch (index) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }                           \
    written##N += read##N;                                                                       \
    return (zeroed##N[index] += table##N[index]) + *pointers##N[index];                          \
  }                                                                                              \
  FUNCTION long never##N(int index) { return unused_table##N[index] + unused_data##N[index] + unused_zeros##N[index]; }
EIGHT(DEFINE)

// A row that the program walks through, in a section that looks like the compiler's.
#define IN_ROW(N) __attribute__((used, section(".data.row"))) long row##N = N;
EIGHT(IN_ROW)

FUNCTION long busy(long value) { return value % 3 ? value / 2 : value + 7; }

extern char __data_start[], _end[];
long sum_of_set(void);

int main(int argc, char **argv) {
  long (*volatile const starts[])(int) = {start5, start2, start7, start0, start3, start6, start1, start4};
  long (*volatile const step)(long) = busy;
  volatile int zero = 0;
  long sum = 0;
  for (int turn = 0; turn < 8; turn++)
    sum += starts[argc > 1 ? 7 - turn : turn](zero);
  for (long turn = 0; turn < 300000; turn++)
    sum += step(turn);
  // A garbage collector looks for its roots between these.
  char *volatile roots[] = {(char *)&read0, (char *)zeroed0};
  for (int index = 0; index < 2; index++)
    sum += roots[index] < __data_start || roots[index] >= _end;
  printf("%ld %ld %ld\n", sum, row3, sum_of_set());
}
