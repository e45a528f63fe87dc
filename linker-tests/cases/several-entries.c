// One body has two named entries and a third that only a call reveals. Another function runs into the next
// one, and one is too small to hold a stub.
// cflags: -O2
// moved: outer caller first second tiny
#include <stdio.h>
typedef unsigned long long u64;

#if defined(__x86_64__)
#define ADD(n) "add $" #n ", %rdi\n"
#define SKIP_IF_ODD "test $1, %dil; jnz 1f\n"
#define RETURN "mov %rdi, %rax; ret\n"
#define CALL_HIDDEN "push %rax; .cfi_adjust_cfa_offset 8; call .Lhidden; pop %rcx; .cfi_adjust_cfa_offset -8; ret\n"
#elif defined(__aarch64__)
#define ADD(n) "add x0, x0, #" #n "\n"
#define SKIP_IF_ODD "tbnz x0, #0, 1f\n"
#define RETURN "ret\n"
#define CALL_HIDDEN "mov x9, x30; .cfi_register x30, x9; bl .Lhidden; mov x30, x9; .cfi_restore x30; ret\n"
#else
#define ADD(n) "addi a0, a0, " #n "\n"
#define SKIP_IF_ODD "andi a1, a0, 1; bnez a1, 1f\n"
#define RETURN "ret\n"
#define CALL_HIDDEN "mv t1, ra; .cfi_register ra, t1; jal .Lhidden; mv ra, t1; .cfi_restore ra; ret\n"
#endif
#define ENTRY(name) ".globl " #name "; .type " #name ", %function\n" #name ":\n"
#define FUNCTION(name, body) ENTRY(name) ".cfi_startproc\n" body ".cfi_endproc; .size " #name ", . - " #name "\n"

u64 outer(u64), inner(u64), caller(u64), first(u64), second(u64);
void tiny(void);
__asm__(".pushsection .text; .p2align 4\n"
        FUNCTION(outer, ADD(100) ADD(101) ADD(102) ENTRY(inner) SKIP_IF_ODD ADD(20) ADD(21) ".Lhidden:\n" ADD(3) ADD(4) "1:\n" ADD(5) RETURN)
        FUNCTION(caller, CALL_HIDDEN)
        FUNCTION(first, SKIP_IF_ODD ADD(7) "1:\n" ADD(8))
        ".p2align 4\n"
        FUNCTION(second, ADD(9) ADD(10) ADD(11) RETURN)
        FUNCTION(tiny, "ret\n")
        FUNCTION(after_tiny, RETURN)
        ".popsection\n");

static u64 (*volatile table[])(u64) = {outer, inner, first, second};
static void (*volatile nothing)(void) = tiny;

int main(void) {
  u64 sum = 0;
  for (u64 v = 0; v < 1000; v++) {
    sum = sum * 31 + outer(v) + 3 * inner(v) + 5 * caller(v) + 7 * first(v) + table[v / 2 % 4](v);
    tiny(), nothing();
  }
  printf("%016llx\n", sum);
  return table[1] != inner || table[3] != second || nothing != tiny;
}
