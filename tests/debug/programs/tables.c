// Functions that tables of code addresses name.
#include <stdio.h>

volatile long sink;
#define BODY for (long round = 0; round < value; round++) sink += round % 3 ? value : sink

// A SystemTap probe: the address of a no-op, a base, a semaphore and three strings.
__attribute__((noinline)) void probed(long value) {
  BODY;
  __asm__ volatile("990: nop\n.pushsection .note.stapsdt, \"\", %note\n.balign 4\n.4byte 8, 32, 3\n"
                   ".asciz \"stapsdt\"\n.8byte 990b, 0, 0\n.asciz \"app\", \"at\", \"\"\n.popsection");
  BODY;
}

__attribute__((noinline, patchable_function_entry(2))) void patchable(long value) { BODY; }

__attribute__((noinline)) void listed(long value) {
  __asm__ volatile("991:\n.pushsection .places, \"\", %progbits\n.8byte 991b\n.popsection");
  BODY;
}

int main(int argc, char **argv) {
  probed(argc + 3), patchable(argc + 4), listed(argc + 5);
  printf("%ld\n", sink);
}
