// Fast paths whose side exits lead to odd places, or nowhere but to the next function.
// cflags: -O2 -fno-omit-frame-pointer -fno-stack-protector
// moved: hands_on searches classifies after_hook
#include <stdio.h>

#define APART __attribute__((noinline))
#ifdef __clang__
#define UNOPTIMIZED __attribute__((noinline, optnone))
#else
#define UNOPTIMIZED __attribute__((noinline, optimize(0)))
#endif

struct node {
    struct node *next;
    long key;
};

volatile long seen;

APART long note(long value) { return seen += value; }

APART long keeps_across_a_call(struct node *node, long value) {
    if (value % 5 == 0) note(value);
    return node->key + value;
}

// A side exit builds the frame, and the old code takes it down again at once.
APART long hands_on(struct node *node, long value) {
    if (value % 7 == 0) value += note(value);
    if (value & 1) return keeps_across_a_call(node, value);
    if (value & 2) return keeps_across_a_call(node->next, value);
    return node->key;
}

// One leads to an empty loop.
APART long searches(struct node *node, long key) {
    if (key % 9 == 0) note(key);
    for (; node; node = node->next)
        if (node->key == key % 2) return key;
    for (;;) {}
}

// One leads to a case that is also the base of a jump table.
APART long classifies(long kind, long value) {
    if (kind == 100) return value;
    switch (kind) {
    default: return note(value) + value;
    case 0: return value * 3;
    case 1: return value - 11;
    case 2: return value << 4;
    case 4: return value / 13;
    case 5: return value ^ 0x55;
    case 7: return note(1) - value;
    }
}

// A debugger's hook does nothing, so only its call tells it from the next one.
UNOPTIMIZED void hook(void) {}

APART long after_hook(long value) {
    hook();
    return note(value) + 1;
}

int main(void) {
    struct node last = {0, 1}, first = {&last, 0};
    long sum = 0;
    for (long i = 0; i < 3000; i++)
        sum += hands_on(&first, i) + searches(&first, i) + classifies(i % 3 ? 100 : i % 11, i) + after_hook(i);
    return printf("%ld\n", sum) < 0;
}
