// Literal loads and adr reach 1 MiB. The pools stay behind when their function moves further than that.
// arch: aarch64
// cflags: -O2
// moved: mix pointee
#include <stdio.h>
typedef unsigned long long u64;

char large[4 << 20];
u64 mix(u64), pointee(u64), (*address(void))(u64);
__asm__(
  ".pushsection .text; .p2align 2\n"
  ".globl mix; .type mix, %function\n"
  "mix: .cfi_startproc\n"
  "  ldr x1, =0x9e3779b97f4a7c15\n"
  "  mul x0, x0, x1\n"
  "  tbz x0, #40, 2f\n"
  "  ldrsw x2, .Lnegative\n"
  "  add x0, x0, x2\n"
  "  b 2f\n"
  ".Lnegative: .word -12345\n"
  "  .p2align 4\n"
  ".Lvector: .quad 0x1122334455667788, 0x0102030405060708\n"
  "2: ldr q0, .Lvector\n"
  "  mov x3, v0.d[1]\n"
  "  adr x4, .Lvector\n"
  "  ldr x4, [x4]\n"
  "  add x0, x0, x3\n"
  "  eor x0, x0, x4\n"
  "  ret\n"
  "  .ltorg\n"
  ".cfi_endproc; .size mix, . - mix\n"
  ".globl address; .type address, %function\n"
  "address: .cfi_startproc; adr x0, pointee; ret; .cfi_endproc; .size address, . - address\n"
  ".globl pointee; .type pointee, %function\n"
  "pointee: .cfi_startproc; add x0, x0, #1; ret; .cfi_endproc; .size pointee, . - pointee\n"
  ".popsection\n");

int main(void) {
  u64 sum = 0;
  for (u64 v = 0; v < 1000; v++) sum = sum * 31 + address()(mix(v));
  printf("%016llx\n", sum);
  return address() != pointee || large[sum % sizeof large];
}
