// Functions that seldom call anything, and callers that rely on registers in ways that the ABI does not promise.
#include <stdio.h>

#define APART __attribute__((noinline))

struct vector {
    long *items, size, room;
};

static long storage[1 << 16];

APART void grow(struct vector *vector) {
    vector->room *= 2;
    fflush(stdout);
}

APART long append(struct vector *vector, long item, long weight) {
    if (vector->size == vector->room) grow(vector);
    vector->items[vector->size++] = item * 0x1234;
    return item + weight;
}

// Its address is taken, so it is not inlined. Its fast path needs the stack.
APART long on_stack(long a, long b, long c) {
    volatile long pair[2] = {a, b};
    if (c % 1000 == 999) printf("%ld\n", pair[1]);
    return pair[c & 1] + a * b + c;
}

long (*volatile pointer)(long, long, long) = on_stack;

// It overwrites few registers, so gcc keeps values in the others across its calls.
static APART long thrifty_helper(long x) { return x * 7; }

static APART long thrifty(long x, long y) {
    long kept = x ^ y << 3;
    if (x % 1000 == 0) x = thrifty_helper(y);
    return x + kept;
}

int main(void) {
    struct vector vector = {storage, 0, 1};
    long a = 1, b = 2, c = 3, d = 4, e = 5, f = 6, g = 7, h = 8, j = 9, k = 10;
    for (long i = 0; i < 20000; i++) a += append(&vector, i, a & 15) + pointer(a & 255, i, i);
    for (long i = 0; i < 20000; i++) {
        a += thrifty(i, k & 255) & 255, b ^= a, c += b & 3, d ^= c, e += d & 7, f ^= e, g += f & 1, h ^= g, j += h & 3, k ^= j;
    }
    printf("%ld %ld\n", a + b + c + d + e + f + g + h + j + k, storage[19999]);
}
