"""Stores code, weights and indexes as files. The contents get executed, but losing a file only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import struct
import time
import zlib
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from ...graph.tensor import U8, Array
from ..memory import ALIGNMENT, allocate, map_file
from .source_hash import get_source_hash

MAX_BYTES = 2**30
"""Above this total size, the least recently used entries are evicted."""
MIN_MAPPED_BYTES = 64 * 1024
"""A smaller entry is copied into memory, which is faster than mapping it."""

_SUFFIX = ".neonlite"
_HEADER = struct.Struct(f"<I40sq{ALIGNMENT - 52}x")
"""The CRC-32 of the contents, the key, and the size of the contents."""
_NANOSECONDS_PER_SECOND = 10**9

ChunkSource = Callable[[], Iterable[Array]]
"""A function that yields an entry's bytes, in order. It is called again if writing the file fails."""

log = logging.getLogger("neonlite")


class CacheUsage:
    """Tracks the entries that this process has loaded and written, by path, or by key if there is no directory."""

    def __init__(self) -> None:
        self.loaded: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self.unwritten: set[str] = set()
        """The entries that exist only in memory, because writing their file has failed."""
        self.used_since_trim: set[str] = set()
        self.modified_directories: set[Path] = set()

    def reset(self) -> None:
        """Forget all entries, as in a new process."""
        for collection in (self.loaded, self.unwritten, self.used_since_trim, self.modified_directories):
            collection.clear()


CACHE_USAGE = CacheUsage()


def get_default_cache_directory() -> Path | None:
    """Return $NEONLITE_CACHE_DIR, else the directory under $XDG_CACHE_HOME, or None if the user has no home."""
    if directory := os.environ.get("NEONLITE_CACHE_DIR"):
        return Path(directory)
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "neonlite") if os.path.isabs(root) else None


class CacheEntry:
    """The bytes that `kind` and `subject` identify. They are a file in `directory`, and are shared while referenced."""

    def __init__(self, directory: Path | None, kind: str, subject: str) -> None:
        description = f"{get_source_hash()} {kind} {subject}".encode(errors="backslashreplace")
        self._directory = directory
        self._name = self._key = hashlib.sha256(description).hexdigest()[:40]
        if directory:
            self._name = os.path.join(os.path.abspath(directory), f"{kind}-{self._key}{_SUFFIX}")

    @property
    def path(self) -> str | None:
        """The file's path, or None if there is no directory or the last attempt to write the file has failed."""
        return self._name if self._directory and self._name not in CACHE_USAGE.unwritten else None

    def read(self, is_trusted: bool = False) -> Array | None:
        """Return the contents, or None. Unless `is_trusted`, a file that another user could have written is ignored."""
        contents = CACHE_USAGE.loaded.get(self._name)
        if contents is not None or not self._directory:
            return contents
        contents = self._read_file(is_trusted)
        if contents is None:
            return None
        CACHE_USAGE.unwritten.discard(self._name)
        CACHE_USAGE.used_since_trim.add(self._name)
        return CACHE_USAGE.loaded.setdefault(self._name, contents)

    def read_or_write(self, size: int, chunks: ChunkSource) -> Array:
        """Return the contents, after writing the `size` bytes of `chunks` if there is no valid entry.

        A large entry is mapped from its file, so that processes share the pages.
        """
        contents = self.read()
        if contents is None and self.write(size, chunks):
            contents = self.read()
        if contents is not None:
            return contents
        contents = allocate(size)
        offset = 0
        for chunk in chunks():
            contents[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
        if self._directory:
            CACHE_USAGE.unwritten.add(self._name)
        return CACHE_USAGE.loaded.setdefault(self._name, contents)

    def write(self, size: int, chunks: ChunkSource) -> bool:
        """Write the `size` bytes of `chunks` to the file, atomically. Return whether that has succeeded."""
        if not self._directory:
            return False
        temporary_path = os.path.join(self._directory, f"partial-{os.urandom(12).hex()}{_SUFFIX}")
        try:
            if not os.path.isdir(self._directory):
                self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                checksum = 0
                file.seek(_HEADER.size)
                for chunk in chunks():
                    checksum = zlib.crc32(chunk.data, checksum)
                    file.write(chunk.data)
                file.seek(0)
                file.write(_HEADER.pack(checksum, self._key.encode(), size))
                file.flush()
                _mark_verified(file.fileno(), os.fstat(file.fileno()), checksum)
            os.replace(temporary_path, self._name)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.unlink(temporary_path)
            if not isinstance(error, OSError):
                raise
            log.info("cannot write to the cache directory %s: %s", self._directory, error)
            return False
        CACHE_USAGE.modified_directories.add(self._directory)
        CACHE_USAGE.used_since_trim.add(self._name)
        return True

    def _read_file(self, is_trusted: bool) -> Array | None:
        try:
            with open(self._name, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if not is_trusted and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022):
                    log.info("%s is not used, because another user could have written it", self._name)
                    return None
                is_large = status.st_size >= MIN_MAPPED_BYTES
                data = map_file(file.fileno(), status.st_size) if is_large else _copy_aligned(file.readall())
                checksum, key, size = _HEADER.unpack_from(data.data)
                contents = data[_HEADER.size :]
                is_header_valid = (key, size) == (self._key.encode(), len(contents))
                is_verified = is_large and status.st_mtime_ns == _compute_verified_mtime(status, checksum)
                if not is_header_valid or not (is_verified or checksum == zlib.crc32(contents.data)):
                    log.info("%s is damaged, and will be rebuilt", self._name)
                    return None
                _mark_verified(file.fileno(), status, checksum)
                return contents
        except (OSError, ValueError, struct.error):
            return None


def trim_cache() -> None:
    """Evict entries from the directories that a load has written to. Call this at the end of the load.

    The entries that the load has used, and those that are still referenced, are never evicted.
    """
    usage = CACHE_USAGE
    protected_paths = usage.used_since_trim.union(usage.loaded) if usage.modified_directories else set()
    usage.used_since_trim.clear()
    while usage.modified_directories:
        with contextlib.suppress(OSError, KeyError):  # Another thread may have taken the last directory.
            _evict_entries(usage.modified_directories.pop(), protected_paths)


def _evict_entries(directory: Path, protected_paths: Collection[str]) -> None:
    """Delete files from `directory`, least recently used first, until they total at most `MAX_BYTES`."""
    statuses = {}
    with os.scandir(os.path.abspath(directory)) as files:
        for file in files:
            if file.name.endswith(_SUFFIX):
                with contextlib.suppress(OSError):  # Other processes rename and delete files concurrently.
                    statuses[file.path] = file.stat()
    total_bytes = sum(status.st_size for status in statuses.values())
    for path in sorted(statuses, key=lambda path: statuses[path].st_atime_ns):
        if total_bytes > MAX_BYTES and path not in protected_paths:
            Path(path).unlink(missing_ok=True)
            total_bytes -= statuses[path].st_size


def _copy_aligned(data: bytes) -> Array:
    memory = np.empty(len(data) + ALIGNMENT, U8)
    copy = memory[-memory.ctypes.data % ALIGNMENT :][: len(data)]
    copy[:] = np.frombuffer(data, U8)
    return copy


def _mark_verified(descriptor: int, status: os.stat_result, checksum: int) -> None:
    """Record in the file's mtime that it matches `checksum`, and in its atime that it was used now."""
    with contextlib.suppress(OSError):
        os.utime(descriptor, ns=(time.time_ns(), _compute_verified_mtime(status, checksum)))


def _compute_verified_mtime(status: os.stat_result, checksum: int) -> int:
    """Return the mtime, in nanoseconds, which means that the file was verified against `checksum` since the last boot.

    A write, a copy or a power failure invalidates that value. Until then, a load does not have to read every weight.
    """
    seconds = status.st_mtime_ns // _NANOSECONDS_PER_SECOND
    signature = zlib.crc32(f"{_read_boot_id()} {status.st_ino} {seconds} {checksum}".encode())
    return seconds * _NANOSECONDS_PER_SECOND + signature % _NANOSECONDS_PER_SECOND


@cache
def _read_boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return os.urandom(16).hex()
