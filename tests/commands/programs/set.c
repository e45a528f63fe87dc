// Members of a set whose order matters. One has the name of a variable in start.c that is used early.
#define MEMBER __attribute__((used, section("set"))) static long
MEMBER first = 1;
MEMBER zeroed5 = 2;
MEMBER last = 3;

extern long __start_set[], __stop_set[];

long sum_of_set(void) {
  long sum = 0;
  for (long *member = __start_set; member < __stop_set; member++)
    sum = 10 * sum + *member;
  return sum;
}
