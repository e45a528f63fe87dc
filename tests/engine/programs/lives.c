// Calls `work` a known number of times, then ends in the way that its argument names.
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static volatile int sink, never;
__attribute__((noinline)) void rare(void) { sink = 1; }

__attribute__((noinline)) void work(int i) {
  if (never) rare();
  if (i & 1) sink = 2, sink = 3;
  if (never) rare();
  sink = 4;
}

static void *spin(void *unused) {
  for (int i = 0; i < 1000000; i++) work(i);
  return unused;
}

int main(int argc, char **argv) {
  const char *way = argc > 1 ? argv[1] : "";
  for (int i = 0; i < 100; i++) work(i);
  if (!strcmp(way, "_exit")) _exit(0);
  if (!strcmp(way, "kill")) raise(SIGKILL);
  if (!strcmp(way, "exec")) execl(argv[0], argv[0], (char *)0);
  if (!strcmp(way, "serve")) puts("ready"), fflush(stdout), getchar();
  if (!strcmp(way, "threads")) {
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], 0, spin, 0);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
  }
#ifdef LOADS
  for (int i = 0; i < 2; i++) {
    void *library = dlopen("./libplugin.so", RTLD_NOW);
    ((void (*)(void))dlsym(library, "plugin"))();
    dlclose(library);
  }
#endif
  puts("done");
}
