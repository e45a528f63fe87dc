// A function that seldom calls anything, and so gets a fast path with other registers and no frame.
#include <stdio.h>

#ifdef OTHER_FILE
void rarely(void) { fflush(stdout); }
#else
void rarely(void);

long total;

__attribute__((noinline)) long often(long turn, long first, long second) {
    long product = first * second;
    if (turn % 4 == 3) rarely();
    total += product ^ turn;
    return first + second + total;
}

int main(int count, char **words) {
    long canary = 4241 + count;
    for (long turn = 0; turn < 4000 * count; turn++) total += often(turn, 110 + count, 221 + count);
    printf("%ld\n", total + canary * (words != 0) + often(canary, 110 + count, 221 + count) % canary);
}
#endif
