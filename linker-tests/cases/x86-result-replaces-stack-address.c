// A register holds a stack address before a call and the result after it. A load through it reads no return address.
// arch: x86_64
// cflags: -O2
// moved: main
#include <stdio.h>

static long answer = 42;
static long *pair[] = {0, &answer};
__attribute__((visibility("hidden"))) long **find_pair(void) { return pair; }

long second_of_pair(void);
__asm__(".text; .type second_of_pair, @function; second_of_pair: .cfi_startproc\n"
        "sub $8, %rsp; .cfi_adjust_cfa_offset 8\n"
        "mov %rsp, %rax; call find_pair; mov 8(%rax), %rax; mov (%rax), %rax\n"
        "add $8, %rsp; .cfi_adjust_cfa_offset -8\n"
        "ret; .cfi_endproc; .size second_of_pair, . - second_of_pair");

int main(void) {
  second_of_pair();
  answer++;
  printf("%ld\n", second_of_pair());
}
