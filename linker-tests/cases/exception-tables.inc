#include <exception>
#include <stdio.h>
#include <stdlib.h>
typedef unsigned long long u64;

static u64 trail;
struct Mark {
  u64 id;
  ~Mark() { trail = trail * 33 + id; }
};

__attribute__((noinline)) static void raise_some(u64 v) {
  if (v % 5 == 0) throw 1;
  if (v % 7 == 0) throw 2.0;
  if (v % 11 == 0) throw "text";
}

__attribute__((noinline)) static void specified(u64 v) throw(int, double) {
  Mark m{v};
  raise_some(v);
}

__attribute__((noinline)) static u64 sort_out(u64 v) {
  try {
    Mark m{1};
    if (v & 1) specified(v); else raise_some(v);
  } catch (int) {
    return 1;
  } catch (double) {
    return 2;
  } catch (...) {
    return 3;
  }
  return 0;
}

__attribute__((noinline)) static void sealed(u64 v) noexcept { raise_some(v); }

int main() {
  std::set_unexpected([] { throw 4.0; });
  std::set_terminate([] { printf("%016llx\n", trail), exit(0); });
  for (u64 v = 1; v < 500; v++) trail += sort_out(v);
  try {
    sealed(5);
  } catch (...) {
  }
  return 1;
}
