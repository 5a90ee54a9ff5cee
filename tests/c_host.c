/* Runs a model of four floats in and four out through the plugin library, from a program that has no Python.
 *
 *     c_host libLiteRt.so PLUGIN MODEL [KEY VALUE]
 *
 * With NO_REPORTER in the environment it gives the plugin no function for errors, like TensorFlow Lite's own loader.
 * With TICKS it gets a signal every millisecond. It fails if anything changes how it takes a signal.
 * LiteRT's wheel has no headers, so its functions are called by name, with every argument as one word.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>

typedef void *Handle;
enum { CPU = 1, FLOAT32 = 1, INTEGER = 2, AUTO_REGISTER_ACCELERATORS = 24 };

static Handle litert, delegate, compiled, buffers[2];
static void (*destroy)(Handle);
static _Alignas(64) float values[2][32] = {{1, -2, 3, -4}};

#define CALL(name, ...) check(#name, ((int (*)())dlsym(litert, "LiteRt" #name))(__VA_ARGS__))
static int check(const char *name, int status) {
    if (status) exit(fprintf(stderr, "%s gave %d\n", name, status) > 0);
    return 0;
}

static void report(const char *message) { printf("error: %s\n", message); }
static int get_name(Handle self, const char **name) { return *name = "plugin", 0; }
static int get_version(Handle self, int *version) { return version[0] = version[1] = version[2] = 1, 0; }
static int get_hardware(Handle self, int *hardware) { return *hardware = CPU, 0; }
static int wrap(Handle context, Handle environment, Handle self, Handle options, Handle *wrapper) {
    return CALL(WrapDelegate, delegate, destroy, wrapper);
}
static void *run(void *unused) {
    CALL(RunCompiledModel, compiled, 0L, 1L, &buffers[0], 1L, &buffers[1]);
    return NULL;
}

static void tick(int number) {}
static void read_signals(struct sigaction *actions, sigset_t *blocked) {
    for (int i = 1; i < NSIG; i++) sigaction(i, NULL, &actions[i]);
    pthread_sigmask(SIG_BLOCK, NULL, blocked);
}

int main(int count, char **arguments) {
    static struct sigaction actions[2][NSIG];
    sigset_t blocked[2];
    signal(SIGINT, SIG_DFL);
    if (getenv("TICKS")) {
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    }
    read_signals(actions[0], &blocked[0]);

    Handle plugin = dlopen(arguments[2], RTLD_NOW), environment, accelerator, model, options;
    litert = dlopen(arguments[1], RTLD_NOW);
    if (!plugin || !litert) return puts(dlerror()), 1;
    Handle (*create)(char **, char **, size_t, void (*)(const char *)) = dlsym(plugin, "tflite_plugin_create_delegate");
    destroy = dlsym(plugin, "tflite_plugin_destroy_delegate");
    if (!(delegate = create(arguments + 4, arguments + 5, count > 5, getenv("NO_REPORTER") ? NULL : report))) return 2;

    struct { int64_t tag, type, value; } only_ours = {AUTO_REGISTER_ACCELERATORS, INTEGER, 0};
    CALL(CreateEnvironment, 1, &only_ours, &environment);
    CALL(CreateAccelerator, &accelerator);
    CALL(SetAcceleratorGetName, accelerator, get_name);
    CALL(SetAcceleratorGetVersion, accelerator, get_version);
    CALL(SetAcceleratorGetHardwareSupport, accelerator, get_hardware);
    CALL(SetDelegateFunction, accelerator, wrap);
    CALL(RegisterAccelerator, environment, accelerator, NULL, NULL);
    CALL(CreateModelFromFile, environment, arguments[3], &model);
    CALL(CreateOptions, &options);
    CALL(SetOptionsHardwareAccelerators, options, CPU);
    CALL(CreateCompiledModel, environment, model, options, &compiled);

    int32_t type[18] = {FLOAT32, 1, 4};
    for (int i = 0; i < 2; i++) CALL(CreateTensorBufferFromHostMemory, type, values[i], sizeof values[i], NULL, &buffers[i]);
    pthread_t thread;
    pthread_create(&thread, NULL, run, NULL);
    pthread_join(thread, NULL);
    printf("%g %g %g %g\n", values[1][0], values[1][1], values[1][2], values[1][3]);
    ((void (*)(Handle))dlsym(litert, "LiteRtDestroyCompiledModel"))(compiled);

    read_signals(actions[1], &blocked[1]);
    for (int i = 1; i < NSIG; i++) {
        if (actions[0][i].sa_handler != actions[1][i].sa_handler) return printf("signal %d is taken over\n", i), 3;
        if (sigismember(&blocked[0], i) != sigismember(&blocked[1], i)) return printf("signal %d is blocked\n", i), 3;
    }
    return 0;
}
