"""Runs jobs in worker processes, which isolates the user's program from LLVM's crashes, locks and memory use."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from ...runtime.cache.disk_cache import CacheEntry
from ...runtime.cache.source_hash import get_source_hash
from ...runtime.cancellation import raise_if_cancelled
from ...runtime.memory import can_allocate
from ...runtime.process.forks import FORK_LOCK, release_fork_lock
from ...runtime.process.resource_limits import count_usable_cores, get_available_memory_bytes
from ...runtime.process.signal_safety import acquire_lock
from ..cpu.codegen.llvm import compile_to_object
from ..settings import Settings
from .process import WORKERS, Worker, WorkerDiedError, WorkerUnavailableError, poll_workers
from .server import JOB_SERVER

Result = TypeVar("Result")

WORKER_TIMEOUT_SECONDS = 1800
MAX_WORKERS = 4
"""Emitting IR takes an eighth as long as compiling it, and more workers would spend as long starting as working."""
BYTES_PER_WORKER = 100 * 2**20
MIN_FREE_BYTES_TO_COMPILE = 400 * 2**20
"""LLVM aborts the process when an allocation fails, so it runs in the user's program only with this much free."""
_POLL_INTERVAL_SECONDS = 0.02


class Job:
    """A call of `function` with `arguments`. `cost` is an estimate of its relative duration."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], cost: int) -> None:
        self.function = function
        self.arguments = arguments
        self.cost = cost
        self.results: list[Any] = []
        """The return value, once the job has finished."""


class WorkerPool:
    """Dispatches jobs to workers, the most costly first. It has no thread, so it makes progress only in its methods.

    If no worker can be started, jobs run in this process, provided that memory suffices and `requires_worker` is false.
    """

    def __init__(self, requires_worker: bool = False) -> None:
        self._requires_worker = requires_worker
        self._max_workers = 0 if JOB_SERVER.is_running else None
        """The limit on busy workers, or None until it is needed."""
        self._queued_jobs: list[Job] = []
        self._busy_workers: dict[Worker, Job | None] = {}
        """Each worker's job, or None for a prestarted worker that is still loading LLVM."""
        self._unavailable_reason = "this process is a worker itself"
        """Why no worker can be started. An exception would keep the frames of the callers alive."""

    def submit(self, function: Callable[..., Any], *arguments: Any, cost: int = 0) -> Job:
        """Enqueue a call of `function` with `arguments`, and return its job."""
        job = Job(function, arguments, cost)
        self._queued_jobs.append(job)
        self.poll()
        return job

    def poll(self, timeout_seconds: float = 0) -> None:
        """Collect the results that arrive in `timeout_seconds`, and dispatch queued jobs. Raise a job's exception."""
        raise_if_cancelled()
        with release_fork_lock():
            ready_workers = poll_workers(self._busy_workers, timeout_seconds) if self._busy_workers else []
        for worker in ready_workers:
            self._collect_result(worker)
        self._queued_jobs.sort(key=lambda job: job.cost)
        while self._queued_jobs and self._has_capacity():
            self._dispatch_job()

    def wait_for_result(self, job: Job) -> Any:
        """Wait until `job` has finished, and return its result."""
        deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        while not job.results:
            self.poll(_POLL_INTERVAL_SECONDS)
            if not self._busy_workers and not job.results:
                self._run_in_process(job)
            if time.monotonic() > deadline:
                raise RuntimeError(f"the compiler has not answered in {WORKER_TIMEOUT_SECONDS} seconds")
        return job.results[0]

    def close(self) -> None:
        """Cancel the running jobs, and release the workers that have none."""
        for worker, job in self._busy_workers.items():
            if job:
                worker.close()
            else:
                worker.release()
        self._busy_workers.clear()

    def _has_capacity(self) -> bool:
        """Return whether another worker may be busy. The first always may, which saves reading the cgroup files."""
        if self._max_workers is None:
            if not self._busy_workers:
                return True
            self._max_workers = _get_worker_limit()
        return len(self._busy_workers) < self._max_workers

    def _dispatch_job(self) -> None:
        """Acquire a worker, and send it the last queued job. If there is no worker, lower the limit instead."""
        try:
            worker = WORKERS.acquire_idle() or Worker()
            worker.wait_for_start()
        except WorkerUnavailableError as error:
            self._max_workers = len(self._busy_workers)
            self._unavailable_reason = str(error)
            return
        if worker.is_reply_pending:
            self._busy_workers[worker] = None
            return
        self._busy_workers[worker] = job = self._queued_jobs.pop()
        worker.send((job.function, job.arguments))

    def _collect_result(self, worker: Worker) -> None:
        job = self._busy_workers.pop(worker)
        try:
            result = worker.receive()
        except Exception as error:
            if not job:  # A failed prestart does not imply that the next worker will fail.
                return
            if not (worker.has_replied and isinstance(error, WorkerDiedError)):
                raise
            self._queued_jobs.append(job)  # The worker's idle timeout may have expired just as the job arrived.
            return
        worker.release()
        if job:
            job.results.append(result)

    def _run_in_process(self, job: Job) -> None:
        if self._requires_worker:
            raise WorkerUnavailableError(self._unavailable_reason)
        if not JOB_SERVER.is_running and not _has_memory_to_compile():
            raise MemoryError(f"too little memory is left to compile in this process, and {self._unavailable_reason}")
        self._queued_jobs.remove(job)
        with acquire_lock(FORK_LOCK):
            job.results.append(job.function(*job.arguments))


def run_in_worker(function: Callable[..., Result], *arguments: Any, requires_worker: bool = False) -> Result:
    """Call `function`, which must be importable from this package, with `arguments` through a `WorkerPool`."""
    pool = WorkerPool(requires_worker)
    try:
        job = pool.submit(_call_if_source_matches, get_source_hash(), function, arguments)
        return pool.wait_for_result(job)  # type: ignore[no-any-return]
    finally:
        pool.close()


@contextmanager
def prestart_workers(settings: Settings, reserved_count: int = 0) -> Iterator[None]:
    """Let workers start and load LLVM while the block prepares their jobs. `reserved_count` fewer are started."""
    workers: list[Worker] = []
    if not JOB_SERVER.is_running and get_precompiled_marker(settings).read() is None:
        with suppress(WorkerUnavailableError):
            for _ in range(_get_worker_limit() - reserved_count):
                worker = WORKERS.acquire_idle() or Worker()
                workers.append(worker)
                if not worker.has_replied and not worker.is_reply_pending:
                    worker.send((compile_to_object, ("", *settings.target.llvm_arguments)))
    for worker in workers:
        worker.release()
    try:
        yield
    finally:
        for worker in workers:
            with suppress(WorkerUnavailableError):
                worker.wait_for_start()


def get_precompiled_marker(settings: Settings) -> CacheEntry:
    """Return the entry that marks a cache as cross-compiled for `settings.target`, so that a load will probably hit."""
    return CacheEntry(settings.cache_directory, "index", f"precompiled for {settings.target.name}")


def _call_if_source_matches(source_hash: str, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    if source_hash != get_source_hash():
        raise RuntimeError("NeonLite's files have changed since this program started")
    return function(*arguments)


def _get_worker_limit() -> int:
    """Return how many workers the usable cores and the available memory allow, which is at least 1."""
    return max(min(count_usable_cores(), MAX_WORKERS, get_available_memory_bytes() // BYTES_PER_WORKER), 1)


def _has_memory_to_compile() -> bool:
    return can_allocate(MIN_FREE_BYTES_TO_COMPILE) and get_available_memory_bytes() > MIN_FREE_BYTES_TO_COMPILE // 2
