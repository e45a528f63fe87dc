// Something for each pass to do. With an argument, it says how the page of a hot function is mapped.
#include <stdio.h>
#include <string.h>

#define APART __attribute__((noinline, weak))

typedef unsigned long u64;
volatile u64 sink;

APART u64 leaf(u64 x) { return x & 64 ? x * 5 : x + 0x123; }
APART u64 padded(u64 x) {
  __asm__ volatile("nop; nop; nop");
  return x + 1;
}
APART u64 joins(u64 x) {
  u64 copy[2] = {x, x};
  __asm__ volatile("" : : "r"(copy) : "memory");
  if (x & 8) {
    sink = x;
    __asm__ volatile("/* one arm */");
  } else {
    sink = 2, sink = 3;
    __asm__ volatile("/* the other */");
  }
  __asm__ volatile("" : : "r"(copy) : "memory");
  return copy[0] + 7;
}
APART u64 seldom(u64 x) { return x % 3 ? x : x / 3 + (u64)strlen((char *)&sink); }

static void print_mapping(u64 address) {
  char line[512];
  u64 start, end;
  int is_ours = 0;
  for (FILE *maps = fopen("/proc/self/smaps", "r"); fgets(line, sizeof line, maps);) {
    if (sscanf(line, "%lx-%lx ", &start, &end) == 2) is_ours = start <= address && address < end;
    if (is_ours) fputs(line, stdout);
  }
}

int main(int count, char **words) {
  u64 x = 1, sum = seldom(count);
  for (int round = 0; round < 10000; round++) {
    x = x * 6364136223846793005UL + 1442695040888963407UL;
    sum += leaf(x >> 20) + padded(x) + joins(x >> 30) + strcspn("a few words" + (x >> 62), words[0] + strlen(words[0]));
  }
  if (count > 1) print_mapping((u64)joins);
  else printf("%lx\n", sum - seldom(count));
}
