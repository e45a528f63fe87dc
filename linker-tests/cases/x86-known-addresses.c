// Instructions that the program knows by address: faults that a signal handler recognises, as in a JVM, and a no-op
// that could be patched into a jump. A copy of such an instruction, or its removal, gives a wrong result.
// arch: x86_64
// cc: gcc
// modes: no-pie
// cflags: -O2 -fno-tree-tail-merge -fno-reorder-blocks --param=max-grow-copy-bb-insns=0
// moved: main patched recovering
// left: fetch inner-reference
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

int fetch(int *);
extern char fetch_fault[], *key[2], *fault_table[2];
__asm__(
  ".pushsection .text\n"
  ".type fetch, %function; .type fetch_fault, %function\n"
  "fetch: fetch_fault: mov (%rdi), %eax; ret\n"
  ".popsection\n");

volatile int sink;
#define SWITCH(x) \
  switch (x) { \
  case 0: sink = 4; break; \
  case 1: sink += 2; break; \
  case 2: sink *= 3; break; \
  case 3: sink ^= 7; break; \
  case 4: sink -= 9; break; \
  case 5: sink |= 64; break; \
  }

__attribute__((noipa)) int patched(int x) {
  __asm__ goto("1: .byte 0x0f, 0x1f, 0x44, 0, 0\n"
               ".pushsection .data; .balign 8; .globl key; key: .quad 1b, %l0; .popsection" :::: on);
  SWITCH(x)
  return x;
on:
  return 100;
}

__attribute__((noipa)) int recovering(int x, int *p) {
  int value;
  SWITCH(x)
  __asm__ volatile("1: movl (%1), %0\n"
                   ".pushsection .data; .balign 8; .globl fault_table; fault_table: .quad 1b, 0; .popsection"
                   : "=a"(value) : "S"(p));
  return value;
}

static void recover(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  char *at = (char *)registers[REG_RIP];
  // When instrumented, a counter stands between an inner label and its instruction.
  int is_counted = memcmp(fault_table[0], "\x8b\x06", 2) != 0;
  if (at != fetch_fault && at != fault_table[0] && !is_counted) _exit(1);
  registers[REG_RAX] = -1;
  registers[REG_RIP] += 2;
}

int main(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = recover, .sa_flags = SA_SIGINFO}, 0);
  int one = 1, sum = 0;
  for (int i = 0; i < 7000; i++) {
    int *p = i < 6990 ? &one : 0;
    sum += patched(i % 7) + recovering(i % 7, p) + fetch(p);
  }
  if (!memmem(key[0], 16, "\x0f\x1f\x44\0", 5)) return 1;
  printf("%d\n", sum);
}
