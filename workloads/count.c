// A plugin for qemu-user 7.2 that counts the instructions of a program with one thread. Its argument is `to=FILE`, and it
// adds a line to that file. Debian ships no header for plugins, so the few functions are declared here.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

struct block;
enum { ADD = 0 };
size_t qemu_plugin_tb_n_insns(const struct block *);
void qemu_plugin_register_vcpu_tb_exec_inline(struct block *, int operation, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void (*)(uint64_t, struct block *));
void qemu_plugin_register_atexit_cb(uint64_t plugin, void (*)(uint64_t, void *), void *);

int qemu_plugin_version = 1;
static uint64_t executed;

static void count(uint64_t plugin, struct block *block) {
    qemu_plugin_register_vcpu_tb_exec_inline(block, ADD, &executed, qemu_plugin_tb_n_insns(block));
}

static void finish(uint64_t plugin, void *path) {
    FILE *file = fopen(path, "a");
    fprintf(file, "%ju\n", (uintmax_t)executed);
    fclose(file);
}

int qemu_plugin_install(uint64_t plugin, const void *about, int count_of_arguments, char **arguments) {
    if (count_of_arguments != 1 || strncmp(arguments[0], "to=", 3)) return -1;
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, count);
    qemu_plugin_register_atexit_cb(plugin, finish, strdup(arguments[0] + 3));
    return 0;
}
