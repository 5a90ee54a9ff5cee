"""cffi bindings for the C library functions that NeonLite calls. Addresses are passed as integers."""

import ctypes
import zlib
from pathlib import Path
from typing import Any, TypeVar

Object = TypeVar("Object")

PREBUILT_DIRECTORY = Path(__file__).parent.with_name("prebuilt")
DECLARATIONS = """
    struct pollfd { int fd; short events, revents; };

    void *aligned_alloc(size_t alignment, size_t size);
    int clock_gettime(int clock, uintptr_t time);
    void free(uintptr_t memory);
    int getpid(void);
    void *malloc(size_t size);
    int malloc_trim(size_t spare);
    size_t malloc_usable_size(void *block);
    int memcmp(void *first, void *second, size_t size);
    void *memcpy(void *target, void *source, size_t size);
    intptr_t mmap(uintptr_t start, size_t size, int protection, int flags, int descriptor, long offset);
    int mprotect(uintptr_t start, size_t size, int protection);
    int munmap(void *start, size_t size);
    int poll(struct pollfd *descriptors, unsigned long count, int milliseconds);
    int pthread_attr_destroy(uintptr_t attributes);
    int pthread_attr_getstacksize(uintptr_t attributes, uintptr_t size);
    int pthread_attr_init(uintptr_t attributes);
    int pthread_attr_setstacksize(uintptr_t attributes, size_t size);
    int pthread_create(uintptr_t *thread, uintptr_t attributes, uintptr_t function, uintptr_t argument);
    int pthread_detach(uintptr_t thread);
    int pthread_join(uintptr_t thread, uintptr_t result);
    int pthread_mutex_lock(uintptr_t mutex);
    int pthread_mutex_unlock(uintptr_t mutex);
    uintptr_t pthread_self(void);
    int pthread_timedjoin_np(uintptr_t thread, uintptr_t result, uintptr_t deadline);
    int sched_yield(void);
    int sem_init(uintptr_t semaphore, int between_processes, unsigned value);
    int sem_post(uintptr_t semaphore);
    int sem_wait(uintptr_t semaphore);
    int usleep(unsigned microseconds);
"""


def get_prebuilt_name(declarations: str) -> str:
    """Return the name of the file in `PREBUILT_DIRECTORY` that holds the parsed form of the C `declarations`."""
    return f"declarations-{zlib.crc32(declarations.encode()):08x}"


def load_ffi(declarations: str) -> Any:
    """Return a cffi `FFI` for the C `declarations`.

    Parsing C would take a fifth of a warm start, so the package is built with the parsed form.
    """
    name = get_prebuilt_name(declarations)
    try:
        module_source = (PREBUILT_DIRECTORY / name).read_bytes()
    except FileNotFoundError:
        import cffi  # A warm start does not import the C parser.

        parser = cffi.FFI()
        parser.cdef(declarations)
        return parser
    namespace = {"__name__": name}
    exec(module_source, namespace)
    return namespace["ffi"]


ffi = load_ffi(DECLARATIONS)
libc: Any = ffi.dlopen(None)

# cffi takes a lock when it first resolves a name, so all names are resolved now. A fork at that moment would copy the
# held lock, and under gevent a wait for the lock would switch greenlets while one of NeonLite's threads is running.
for _name in dir(libc):
    getattr(libc, _name)
for _name in ("char *", "uintptr_t", "uintptr_t *", "struct pollfd[]", "int (*)(uintptr_t, uintptr_t)"):
    ffi.typeof(_name)


def get_address(pointer: Any) -> int:
    """Return the value of the cffi `pointer` as an integer."""
    return int(ffi.cast("uintptr_t", pointer))


def make_immortal(value: Object) -> Object:
    """Leak a reference to `value` and return it. Hosts and daemon threads may use it even while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
