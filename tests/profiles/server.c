// A server on a free loopback port, which it prints. It answers each number with a digest, until its client leaves.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))

unsigned char seen[1 << 12];

KEEP static unsigned step(unsigned state, unsigned n) { return state / (n | 1) + state * 31 + n; }

KEEP static void complain(unsigned state) { fprintf(stderr, "the state is %u\n", state); }

KEEP unsigned digest(unsigned rounds) {
  unsigned state = 7;
  for (unsigned n = 0; n < rounds; n++) {
    state = step(state, n);
    if (++seen[n & 0xfff] == 0 && rounds == 1)
      complain(state);
  }
  return state;
}

int main(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (void *)&address, size) || listen(listener, 1) || getsockname(listener, (void *)&address, &size))
    return 1;
  printf("%d\n", ntohs(address.sin_port));
  fflush(stdout);
  int client = accept(listener, NULL, NULL);
  FILE *requests = fdopen(client, "r");
  for (unsigned rounds; fscanf(requests, "%u", &rounds) == 1;)
    dprintf(client, "%u\n", digest(rounds));
}
