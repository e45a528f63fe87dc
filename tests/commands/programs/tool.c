// Finds its library and its data by its own path, as an installed program does.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int steps(long);
long introspect(void);

int main(int count, char **words) {
  char path[4096] = "";
  long limit, total = 0;
  if (readlink("/proc/self/exe", path, sizeof path - 32) < 0)
    return 2;
  strcpy(strrchr(path, '/'), "/../share/limit");
  FILE *file = fopen(path, "r");
  if (!file || fscanf(file, "%ld", &limit) != 1)
    return perror(path), 1;
  for (long n = 1; n < limit; n++)
    total += steps(n);
  printf("%ld\n", count > 1 && !strcmp(words[1], "introspect") ? introspect() : total);
}
