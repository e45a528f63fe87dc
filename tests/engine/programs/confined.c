// Does to itself what each argument names, in order, as daemons and sandboxes do.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define KILL(call) \
  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)
#define FUNCTION __attribute__((noinline))

// It leaves `fork` and `dlopen` what they need. qemu refuses to install it.
static struct sock_filter rules[] = {
    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
    KILL(getpid), KILL(fcntl), KILL(mkdirat), KILL(fallocate), KILL(pwrite64), KILL(prctl),
    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
static struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
static volatile int sink;

FUNCTION void in_child(void) { sink = 1; }

FUNCTION void by_prctl(void) {
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

// The caller has set `no_new_privs`.
FUNCTION void by_instruction(void) {
#if defined __x86_64__
  long number = SYS_seccomp;
  __asm__ volatile("syscall" : "+a"(number) : "D"(SECCOMP_SET_MODE_FILTER), "S"(0), "d"(&filter) : "rcx", "r11", "memory");
#elif defined __aarch64__
  register long number __asm__("x8") = SYS_seccomp, mode __asm__("x0") = -1;
  __asm__ volatile("svc 0" : "+r"(mode) : "r"(number));
#else
  register long number __asm__("a7") = SYS_seccomp, mode __asm__("a0") = -1;
  __asm__ volatile("ecall" : "+r"(mode) : "r"(number));
#endif
}

FUNCTION pid_t wraps_fork(void) { return fork(); }

FUNCTION void run_child(void) {
  int status;
  if (wraps_fork() == 0) in_child(), _exit(0);
  if (wait(&status) < 0 || status != 0) exit(1);
}

int main(int argc, char **argv) {
  int first_free = dup(0);
  close(first_free);
  for (char **step = argv + 1; *step; step++) {
    if (!strcmp(*step, "prctl")) by_prctl();
    if (!strcmp(*step, "syscall")) syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter);
    if (!strcmp(*step, "instruction")) by_instruction();
    if (!strcmp(*step, "fork")) run_child();
    if (!strcmp(*step, "reuse-2")) close(2), open("data", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    if (!strcmp(*step, "no-descriptors")) setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3});
    if (!strcmp(*step, "check-descriptors") && (first_free != 3 || dup(0) != 3 || dup(0) != 4)) return 1;
#ifndef STATIC
    if (!strcmp(*step, "dlopen")) ((void (*)(void))dlsym(dlopen("./libplugin.so", RTLD_NOW), "plugin"))();
#endif
  }
}
