// A leaf parks a callee-saved register in another, and an exception leaves it from a signal handler. A copy in
// the caller would not have the rule that brings the register back.
// arch: x86_64
// cc: gcc
// cflags: -O2 -fnon-call-exceptions
// moved: keeps
#include <csignal>
#include <cstdio>

extern "C" int parks(int *);
__asm__(
  ".pushsection .text; .globl parks; .type parks, %function\n"
  "parks: .cfi_startproc\n"
  "  mov %rbx, %r11; .cfi_register rbx, r11\n"
  "  mov $0xdead, %ebx\n"
  "  mov (%rdi), %eax\n"
  "  mov %r11, %rbx; .cfi_restore rbx\n"
  "  ret\n"
  ".cfi_endproc; .size parks, . - parks; .popsection\n");

extern "C" __attribute__((noipa)) long keeps(int *p, long value) {
  register long kept __asm__("rbx") = value;
  __asm__("" : "+r"(kept));
  try {
    return parks(p);
  } catch (int) {
    return kept;
  }
}

int main() {
  std::signal(SIGSEGV, [](int) { throw 1; });
  long kept = keeps(nullptr, 0x1234);
  std::printf("%lx\n", kept);
  return kept != 0x1234;
}
