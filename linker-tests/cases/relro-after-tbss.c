// mold gives PT_GNU_RELRO the file offset 0 when its first section is .tbss. Constants must stay read-only.
// host: mold
// cc: gcc
// cflags: -O2
// modes: pie
// moved: main
#include <elf.h>
#include <stdio.h>
#include <sys/auxv.h>

extern char __ehdr_start[];
__thread int calls;
const char *const names[1000] = {"first"};

int main(void) {
  const Elf64_Phdr *segments = (const Elf64_Phdr *)getauxval(AT_PHDR);
  unsigned long address = (const char *)names - __ehdr_start, is_protected = 0;
  for (unsigned i = 0; i < getauxval(AT_PHNUM); i++)
    is_protected |= segments[i].p_type == PT_GNU_RELRO && address - segments[i].p_vaddr < segments[i].p_memsz;
  printf("%s %lu\n", names[calls++], is_protected);
  return !is_protected;
}
