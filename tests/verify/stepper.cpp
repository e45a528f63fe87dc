// Stops at the first run of each instruction listed in `addresses`, and unwinds from there. That must lead
// to `main`, with the same stack pointer and callee-saved registers every time.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unwind.h>

#if __x86_64__
typedef uint8_t Trap;
static const Trap trap = 0xcc;
static const int saved[] = {3, 6, 12, 13, 14, 15};
#define PC(context) (context)->uc_mcontext.gregs[REG_RIP]
#elif __aarch64__
typedef uint32_t Trap;
static const Trap trap = 0xd4200000;
static const int saved[] = {19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29};
#define PC(context) (context)->uc_mcontext.pc
#else
typedef uint16_t Trap;
static const Trap trap = 0x9002;
static const int saved[] = {8, 9, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27};
#define PC(context) (context)->uc_mcontext.__gregs[REG_PC]
#endif

extern "C" char main_function[] asm("main");

static struct { uintptr_t address; Trap original; } stops[1 << 16];
static int count, steps, failures;
static uintptr_t expected;

static void put(uintptr_t address, Trap bytes) {
  memcpy((void *)address, &bytes, sizeof bytes);
  __builtin___clear_cache((char *)address, (char *)address + sizeof bytes);
}

static _Unwind_Reason_Code visit(_Unwind_Context *frame, void *result) {
  if (_Unwind_GetRegionStart(frame) != (uintptr_t)main_function) return _URC_NO_REASON;
  uintptr_t state = _Unwind_GetIP(frame) * 31 + _Unwind_GetCFA(frame);
  for (int number : saved) state = state * 31 + _Unwind_GetGR(frame, number);
  *(uintptr_t *)result = state;
  return _URC_END_OF_STACK;
}

static void stop(int, siginfo_t *, void *context) {
  // Only x86-64 reports the address after the trap.
  uintptr_t address = PC((ucontext_t *)context) -= sizeof trap == 1;
  for (int index = 0; index < count; index++)
    if (stops[index].address == address) put(address, stops[index].original);
  uintptr_t state = 0;
  _Unwind_Backtrace(visit, &state);
  if (steps++ == 0) expected = state;
  if (state == 0 || state != expected) failures++, fprintf(stderr, "cannot unwind from %#lx\n", address);
}

[[gnu::constructor]] static void start() {
  struct sigaction action = {};
  action.sa_sigaction = stop;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTRAP, &action, nullptr);
  FILE *file = fopen("addresses", "r");
  for (uintptr_t address; count < 1 << 16 && fscanf(file, "%lu", &address) == 1; count++) {
    mprotect((void *)(address & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC);
    stops[count].address = address;
    memcpy(&stops[count].original, (void *)address, sizeof trap);
    put(address, trap);
  }
}

[[gnu::destructor]] static void finish() { printf("%d %d\n", steps, failures); }
