// Callees that find data through their return address: in the operand of a no-op, and in bytes that they skip.
// cflags: -O2
// moved: main
// left: skipping
#include <stdio.h>

#define FUNCTION(name, code) \
  __asm__(".pushsection .text; .p2align 2; .globl " #name "; .type " #name ", %function\n" #name ": " code \
          "\n.size " #name ", . - " #name "; .popsection")

int tagged(void), tagged_indirectly(int (*)(void)), read_tag(void), skipping(void);

#if defined __x86_64__
#define TAG 0x1234
FUNCTION(read_tag, "mov (%rsp), %rax; mov 3(%rax), %eax; ret");
FUNCTION(tagged, "call read_tag; nopl 0x1234(%rax); ret");
FUNCTION(tagged_indirectly, "call *%rdi; nopl 0x1234(%rax); ret");
FUNCTION(skip, "pop %rdx; movzbl 1(%rdx), %eax; add $2, %rdx; jmp *%rdx");
FUNCTION(skipping, "call skip; .byte 0xeb, 0; add $42, %eax; ret");
#elif defined __aarch64__
#define TAG (int)0xd503201f
FUNCTION(read_tag, "ldr w0, [x30]; ret");
FUNCTION(tagged, "mov x15, x30; bl read_tag; nop; mov x30, x15; ret");
FUNCTION(tagged_indirectly, "mov x15, x30; blr x0; nop; mov x30, x15; ret");
FUNCTION(skip, "ldrb w0, [x30], 4; ret");
FUNCTION(skipping, "mov x15, x30; bl skip; b 1f; 1: add w0, w0, 41; mov x30, x15; ret");
#else
#define TAG 1
FUNCTION(read_tag, "lhu a0, 0(ra); ret");
FUNCTION(tagged, "mv a7, ra; jal read_tag; c.nop; mv ra, a7; ret");
FUNCTION(tagged_indirectly, "mv a7, ra; jalr a0; c.nop; mv ra, a7; ret");
FUNCTION(skip, "lbu a0, 0(ra); addi ra, ra, 2; ret");
FUNCTION(skipping, "mv a7, ra; jal skip; c.j 1f; 1: addi a0, a0, 33; mv ra, a7; ret");
#endif

int main(void) {
  int wrong = 0;
  for (int i = 0; i < 3000; i++) wrong |= tagged() != TAG || tagged_indirectly(read_tag) != TAG || skipping() != 42;
  printf("%d\n", wrong);
  return wrong;
}
