"""Starts worker processes, and keeps the idle ones for reuse.

A worker runs any number of jobs, and exits after a few idle seconds. It is not a child of the user's program, which may
be waiting for children of its own. `server` is the worker's side of the protocol.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection
from typing import Any

from ...runtime.cache.source_hash import PACKAGE_ROOT
from ...runtime.process import unpatched
from ...runtime.process.forks import FORK_LOCK, release_fork_lock
from ...runtime.process.libc import ffi, libc
from ...runtime.process.orphans import is_orphan_reaper
from ...runtime.process.signal_safety import acquire_lock
from .channel import Channel
from .server import SOCKET_DESCRIPTOR

_POLLIN = 1
_SIGCHLD = 17
"""Importing `signal` for this constant would replace the SIGINT handler of a C program."""

# The standard library stays ahead of the program's directories, which may hold a `json.py`. The package is located by
# its directory, so that the worker runs the same files as the program. `.ci/emulate` recognizes this script by the
# text `compiler.workers`, and expects the package's directory as its first argument.
_STARTUP_SCRIPT = f"""
import sys
sys.path[:] = filter(None, sys.path)
import os
if os.fork():
    os._exit(0)
os.closerange({SOCKET_DESCRIPTOR + 1}, max(map(int, os.listdir("/proc/self/fd"))) + 1)
os.chdir("/")
standard_library = os.path.dirname(os.__file__)
sys.path[:0] = [standard_library, standard_library + "/lib-dynload"]
package_root, *search_path = sys.argv[1:]
sys.path[2:2] = search_path
sys.modules["neonlite"] = type(sys)("neonlite")
sys.modules["neonlite"].__path__ = [package_root]
from neonlite.compiler.workers.server import JOB_SERVER
JOB_SERVER.serve()
"""
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
"""If a job imports numpy, this keeps its BLAS from reserving threads and memory."""


class WorkerUnavailableError(Exception):
    """The program has no Python executable, may not start a process, or would become the worker's parent."""


class WorkerDiedError(Exception):
    """The worker process exited before it replied."""


class Worker:
    """The connection to one worker. An intermediate process forks it and exits; `wait_for_start` must reap that one."""

    def __init__(self) -> None:
        if is_orphan_reaper():
            raise WorkerUnavailableError("a worker would become a child of the program, which is PID 1 or a subreaper")
        self._owner = _get_owner()
        self.is_reply_pending = False
        self.has_replied = False
        with acquire_lock(FORK_LOCK):
            try:
                local_socket, worker_socket = unpatched.socketpair()
            except OSError as error:
                raise WorkerUnavailableError(f"no worker can be started: {error}") from None
            self.channel = Channel(local_socket)
            WORKERS.connected.add(self)
            try:
                self._intermediate_pid = _spawn_worker(worker_socket.fileno())
            except BaseException:
                self.close()
                raise
            finally:
                worker_socket.close()

    @property
    def is_usable(self) -> bool:
        """Whether this process can use the worker. With no reply pending, a readable socket means it has exited."""
        if self._owner != _get_owner() or not self.channel.is_open:
            return False
        return self.is_reply_pending or not poll_workers([self], 0)

    def wait_for_start(self) -> None:
        """Reap the intermediate process, once. Raise `WorkerUnavailableError` if it has failed."""
        pid, self._intermediate_pid = self._intermediate_pid, 0
        with contextlib.suppress(ChildProcessError):  # The program may reap every child itself.
            if pid and (status := unpatched.waitpid(pid, 0)[1]):
                self.close()
                exit_code = os.waitstatus_to_exitcode(status)
                raise WorkerUnavailableError(f"{_find_python()} has ended with status {exit_code}")

    def send(self, call: object) -> None:
        """Send `call`, a function and its arguments. If the worker has exited, `receive` reports that."""
        self.is_reply_pending = True
        with release_fork_lock(), contextlib.suppress(ConnectionError):
            self.channel.send(call)

    def receive(self) -> Any:
        """Return the result of the pending job, or raise its exception."""
        try:
            result, job_error = self.channel.receive()
            self.is_reply_pending = False
        except BaseException as error:
            self.close()
            if isinstance(error, ConnectionError):
                raise WorkerDiedError("the compiler's process has ended, possibly for lack of memory") from None
            raise
        if job_error:
            self.close()  # The failure may have left a library partially loaded.
            raise job_error
        self.has_replied = True
        return result

    def release(self) -> None:
        """Make the worker available to other jobs."""
        WORKERS.idle.append(self)

    def close(self) -> None:
        """Disconnect from the worker, which then exits."""
        self.channel.close()
        WORKERS.connected.discard(self)


class WorkerRegistry:
    """The workers that this process is connected to."""

    def __init__(self) -> None:
        self.connected: set[Worker] = set()
        self.idle: list[Worker] = []

    def acquire_idle(self) -> Worker | None:
        """Remove and return an idle worker, preferably one with no reply pending; or return None."""
        with acquire_lock(FORK_LOCK):
            self.idle.sort(key=lambda worker: not worker.is_reply_pending)
            while self.idle:
                worker = self.idle.pop()
                if worker.is_usable:
                    worker.wait_for_start()
                    return worker
                worker.close()
        return None

    def reset(self) -> None:
        """Disconnect from every worker. A forked child must, or a worker would not notice that its caller exits."""
        self.idle.clear()
        for worker in list(self.connected):
            worker.close()


WORKERS = WorkerRegistry()
os.register_at_fork(after_in_child=WORKERS.reset)


def poll_workers(workers: Collection[Worker], timeout_seconds: float) -> list[Worker]:
    """Return the `workers` that have replied or exited, after waiting up to `timeout_seconds` for the first."""
    descriptors = ffi.new("struct pollfd[]", [(worker.channel.descriptor, _POLLIN) for worker in workers])
    libc.poll(descriptors, len(workers), int(timeout_seconds * 1e3))
    return [worker for worker, descriptor in zip(workers, descriptors) if descriptor.revents]


def _get_owner() -> tuple[int, int]:
    """Return the PID and the effective UID. A worker must not serve a forked child, or write files as a former user."""
    return os.getpid(), os.geteuid()


def _find_python() -> str:
    """Return a Python executable. In a frozen or embedding program, `sys.executable` is the program itself."""
    if not getattr(sys, "frozen", False):
        major, minor = sys.version_info[:2]
        for path in (sys.executable or "", f"{sys.base_prefix}/bin/python{major}.{minor}"):
            if os.path.basename(path).startswith("python") and os.access(path, os.X_OK):
                return path
    raise WorkerUnavailableError(f"there is no Python to start a worker with: sys.executable is {sys.executable!r}")


def _spawn_worker(descriptor: int) -> int:
    """Start a worker that communicates on the socket `descriptor`. Return the PID of the intermediate process."""
    search_path = [os.path.abspath(directory) for directory in sys.path if isinstance(directory, str)]
    # Directories with dependencies come first, since one of the program's may hold a `cffi.py`.
    search_path.sort(key=lambda directory: not _has_dependency(directory))
    flags = ["-B"] if sys.dont_write_bytecode else []
    command = [_find_python(), *flags, "-c", _STARTUP_SCRIPT, os.path.abspath(PACKAGE_ROOT), *search_path]
    # The worker must not hold the program's pipes open, or receive the Ctrl-C that is meant for the program.
    actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, descriptor, SOCKET_DESCRIPTOR)]
    actions += [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
    environment = os.environ | _SINGLE_THREAD_ENVIRONMENT
    try:
        return unpatched.posix_spawn(
            command[0], command, environment, file_actions=actions, setpgroup=0, setsigdef=[_SIGCHLD]
        )
    except OSError as error:
        raise WorkerUnavailableError(f"no worker can be started: {error}") from None


def _has_dependency(directory: str) -> bool:
    return any(os.path.isdir(os.path.join(directory, name)) for name in ("numpy", "cffi", "llvmlite"))
