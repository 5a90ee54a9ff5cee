/* A QEMU 7.2 plugin that counts guest instructions. At each getpid(MARKER) it prints the count and resets it. */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

enum { ARM_GETPID = 20, MARKER = 0x4e454f4e, INLINE_ADD = 0 };

/* Debian has no header for QEMU's plugin API. */
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void *on_translation);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void *on_system_call);
void qemu_plugin_register_vcpu_tb_exec_inline(void *block, int operation, uint64_t *counter, uint64_t amount);
size_t qemu_plugin_tb_n_insns(const void *block);

int qemu_plugin_version = 1;
static uint64_t instruction_count;

static void on_translation(uint64_t id, void *block) {
    qemu_plugin_register_vcpu_tb_exec_inline(block, INLINE_ADD, &instruction_count, qemu_plugin_tb_n_insns(block));
}

static void on_system_call(uint64_t id, unsigned core, int64_t number, uint64_t argument) {
    if (number == ARM_GETPID && (uint32_t)argument == MARKER) {
        printf("%" PRIu64 "\n", instruction_count);
        fflush(stdout);
        instruction_count = 0;
    }
}

int qemu_plugin_install(uint64_t id) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
    qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
    return 0;
}
