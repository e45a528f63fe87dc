// A table in .data lists return addresses, and the callee looks its own up there, as a precise collector does.
// Without relocations nothing shows the distance, and mold gives no usable ones on RISC-V.
// checks: shuffle profile
// host(riscv64): lld ld
// modes: pie no-pie
// cflags: -O2
// moved: main
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#if defined __x86_64__
#define ENTER "push %rax\n"
#define CALL "call"
#define SWITCH "lea 3f(%rip), %rax; test %edi, %edi; jz 4f; jmp *%rax\n3: "
#define LEAVE "pop %rdx; ret\n"
#elif defined __aarch64__
#define ENTER "str x30, [sp, -16]!\n"
#define CALL "bl"
#define SWITCH "adr x1, 3f; cbz w0, 4f; br x1\n3: "
#define LEAVE "ldr x30, [sp], 16; ret\n"
#else
#define ENTER "addi sp, sp, -16; sd ra, 0(sp)\n"
#define CALL "call"
#define SWITCH "lla a1, 3f; beqz a0, 4f; jr a1\n3: "
#define LEAVE "ld ra, 0(sp); addi sp, sp, 16; ret\n"
#endif

#define FUNCTION(name, code) \
  __asm__(".pushsection .text; .p2align 4; .globl " #name "; .type " #name ", %function\n" #name ": " code \
          "\n.size " #name ", . - " #name "; .p2align 4; nop; .popsection")
#define LISTED(label, callee) CALL " " #callee "\n.L" #label ":\n"

// With an indirect jump, the entries look like labels of a computed goto.
FUNCTION(with_labels, ENTER SWITCH LISTED(first, look_up) "4: " LISTED(second, look_up) LEAVE);
FUNCTION(by_distance, ENTER LISTED(third, look_up) LEAVE);
FUNCTION(ends_in_call, ENTER LISTED(last, finish));
__asm__(".pushsection .data; .p2align 3\n"
        "returns: .quad .Lfirst, 7, .Lsecond, 7, .Llast\n"
        "distance: .long .Lthird - .\n"
        ".popsection");

extern __attribute__((visibility("hidden"))) char *returns[], distance[];
void with_labels(int), by_distance(void), ends_in_call(void);
static int found;

void look_up(void) {
  char *back = __builtin_return_address(0);
  found += back == returns[0] || back == returns[2] || back == distance + *(int32_t *)distance;
}

void finish(void) {
  printf("%d\n", found);
  exit(found != 2500 || __builtin_return_address(0) != returns[4]);
}

int main(void) {
  for (int i = 0; i < 1000; i++) with_labels(i & 1), by_distance();
  ends_in_call();
}
