"""Compiles kernels to object code. Each is compiled once, and cached in this process and on disk for other models."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from ....graph.tensor import U8, UnsupportedError
from ....kernels.cpu.loop_nest import Kernel
from ....kernels.language import Function, Module
from ....kernels.targets import Target
from ....runtime.cache.disk_cache import CacheEntry
from ....runtime.cancellation import raise_if_cancelled
from ....runtime.progress import track_progress
from ....runtime.threads import WORKER_SCRATCH_BYTES
from ...settings import Settings
from ...workers.pool import Job, WorkerPool
from .linker import ObjectFunction
from .llvm import compile_to_object

LINES_PER_OBJECT = 600
"""Each call into LLVM has a fixed cost, so short kernels are batched up to this many lines of IR."""


@dataclass
class _CompiledKernel:
    """The in-process cache entry of one kernel or subroutine. `code` is None until it is compiled."""

    code: ObjectFunction | None = None
    scratch_bytes: int = 0
    subroutines: dict[str, _CompiledKernel] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        return all(result.code for result in (self, *self.subroutines.values()))


_Batch = list[tuple[_CompiledKernel, CacheEntry]]
"""The in-process and on-disk cache entries of the kernels in one LLVM module, in the order of its functions."""


class KernelCompiler:
    """A context manager that emits the IR of `kernels` on entry, and has workers compile each batch once it is full."""

    def __init__(self, kernels: Sequence[Kernel], settings: Settings) -> None:
        self._target = settings.target
        self._cache_directory = settings.cache_directory
        self._results = {kernel: _get_cache_entry(kernel, settings.target) for kernel in kernels}
        self._pool = WorkerPool()
        self._jobs: list[tuple[Job, _Batch]] = []

    def __enter__(self) -> KernelCompiler:
        try:
            self._submit_all()
        except BaseException:
            self._pool.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    @property
    def scratch_bytes(self) -> int:
        """The largest scratch buffer of any kernel. The calling thread uses the end of the arena for it."""
        return max((result.scratch_bytes for result in self._results.values()), default=0)

    @property
    def subroutines(self) -> dict[str, ObjectFunction]:
        """The code of the subroutines that the kernels call, by symbol. It is complete after `wait_for_code`."""
        entries = (entry for result in self._results.values() for entry in result.subroutines.items())
        return {symbol: subroutine.code for symbol, subroutine in entries if subroutine.code}

    def poll_workers(self) -> None:
        """Give queued jobs to idle workers. The caller should call this regularly while it does other work."""
        self._pool.poll()

    def wait_for_code(self) -> list[ObjectFunction]:
        """Wait for the workers, cache their results, and return the code of each distinct kernel in order."""
        for job, batch in track_progress(self._jobs, "compiling"):
            elf = self._pool.wait_for_result(job)
            for function_index, (result, entry) in enumerate(batch):
                result.code = ObjectFunction(elf, function_index)
                _store_code(entry, result.code)
                self._pool.poll()
        return [result.code for result in self._results.values() if result.code]

    def _iter_uncached_functions(self) -> Iterator[tuple[Function, _CompiledKernel]]:
        """Emit and yield each kernel and subroutine that is not cached in this process, with its cache entry."""
        uncached = [(kernel, result) for kernel, result in self._results.items() if not result.is_complete]
        subroutines: dict[str, _CompiledKernel] = {}
        for kernel, result in track_progress(uncached, "writing kernels"):
            raise_if_cancelled()
            function = kernel.build(self._target.isa)
            if function.scratch_bytes > WORKER_SCRATCH_BYTES:
                raise UnsupportedError(
                    f"a {type(kernel).__name__} kernel needs {function.scratch_bytes} bytes of scratch memory,"
                    f" and the limit is {WORKER_SCRATCH_BYTES}"
                )
            result.scratch_bytes = function.scratch_bytes
            for symbol, subroutine in function.subroutines.items():
                if symbol not in subroutines:
                    subroutines[symbol] = _get_cache_entry(symbol, self._target)
                    if not subroutines[symbol].code:
                        yield subroutine, subroutines[symbol]
            result.subroutines = {symbol: subroutines[symbol] for symbol in function.subroutines}
            yield function, result

    def _submit_all(self) -> None:
        """Submit each function that is cached neither in this process nor on disk."""
        module, batch, line_count = Module(), _Batch(), 0
        for function, result in self._iter_uncached_functions():
            ir_text = str(function.module)
            ir_hash = hashlib.sha256(ir_text.encode()).hexdigest()
            entry = CacheEntry(self._cache_directory, "kernel", f"{self._target.machine} {self._target.name} {ir_hash}")
            if code := _load_code(entry):
                result.code = code
                continue
            module.extend(function.module)
            batch.append((result, entry))
            line_count += ir_text.count("\n")
            if line_count >= LINES_PER_OBJECT:
                self._submit(module, batch)
                module, batch, line_count = Module(), _Batch(), 0
            self._pool.poll()
        if batch:
            self._submit(module, batch)

    def _submit(self, module: Module, batch: _Batch) -> None:
        ir_text = str(module)
        job = self._pool.submit(compile_to_object, ir_text, *self._target.llvm_arguments, cost=len(ir_text))
        self._jobs.append((job, batch))


@lru_cache(maxsize=4096)
def _get_cache_entry(kernel: Kernel | str, target: Target) -> _CompiledKernel:
    """Return the in-process cache entry for a `kernel` or a subroutine's symbol. Most recur across models."""
    return _CompiledKernel()


def _store_code(entry: CacheEntry, code: ObjectFunction) -> None:
    """Write `code` to `entry`, as one byte for its function index followed by its ELF object."""
    contents = np.frombuffer(bytes([code.function_index]) + code.elf, U8)
    entry.write(len(contents), lambda: [contents])


def _load_code(entry: CacheEntry) -> ObjectFunction | None:
    contents = entry.read()
    return None if contents is None else ObjectFunction(contents[1:].tobytes(), int(contents[0]))
