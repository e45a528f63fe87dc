// A restartable sequence of several blocks, described to the kernel by start, length and abort
// address. It must stay in one piece, and the signature must stay just before the abort handler.
// arch: x86_64
// cflags: -O2
// left: try_add
#include <signal.h>
#include <sys/rseq.h>
#include <stdio.h>
typedef unsigned long long u64;

u64 total;
// Adds to total and returns 0, or returns 1 if the kernel aborted the sequence.
// If v is a multiple of 256, ud2 raises a signal inside the sequence, which forces an abort.
int try_add(u64 v, void *rseq_area);
__asm__(
  ".pushsection __rseq_cs, \"aw\"; .p2align 5\n"
  ".Ldescriptor: .long 0, 0; .quad .Lstart, .Lcommitted - .Lstart, .Labort\n"
  ".popsection\n"
  ".pushsection .text; .p2align 4\n"
  ".globl try_add; .type try_add, %function\n"
  "try_add: .cfi_startproc\n"
  "  lea .Ldescriptor(%rip), %rax\n"
  "  mov %rax, 8(%rsi)\n"
  ".Lstart:\n"
  "  mov total(%rip), %rax\n"
  "  test %dil, %dil\n"
  "  jnz 1f\n"
  "  ud2\n"
  "1: test $1, %dil\n"
  "  jz 2f\n"
  "  lea (%rax,%rax,2), %rax\n"
  "2: add %rdi, %rax\n"
  "  mov %rax, total(%rip)\n"
  ".Lcommitted:\n"
  "  xor %eax, %eax\n"
  "  ret\n"
  "  .byte 0x0f, 0xb9, 0x3d; .long 0x53053053\n" // ud1 that carries the C library's signature
  ".Labort:\n"
  "  mov $1, %eax\n"
  "  ret\n"
  ".cfi_endproc; .size try_add, . - try_add\n"
  ".popsection\n");

// After an abort the handler returns to .Labort. Without one, ud2 runs again and again.
static volatile sig_atomic_t traps;
static void on_trap(int sig) {
  if (++traps > 1) signal(sig, SIG_DFL);
}

int main(void) {
  void *area = (char *)__builtin_thread_pointer() + __rseq_offset;
  u64 x = 1, model = 0, bad = 0;
  signal(SIGILL, on_trap);
  for (int i = 0; i < 20000; i++) {
    x = x * 6364136223846793005ULL + 1442695040888963407ULL;
    u64 v = x >> 20;
    if (v & 0xff) {
      while (try_add(v, area)) {}
      model = (v & 1 ? model * 3 : model) + v;
    } else if (__rseq_size) { // zero where the kernel or an emulator has no rseq
      traps = 0;
      bad += !try_add(v, area);
    }
  }
  printf("%016llx\n", total);
  return bad || total != model;
}
