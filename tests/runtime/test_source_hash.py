"""The source hash, which is part of every cache key, follows each edit although it is saved between processes."""

import os
import sys

from neonlite.runtime.cache import source_hash


def test_an_edit_changes_the_hash_even_if_size_and_modification_time_stay(tmp_path, monkeypatch):
    source, memo = tmp_path / "graph" / "module.py", tmp_path / "memo"
    source.parent.mkdir()
    source.write_text("value = 1")
    monkeypatch.setattr(source_hash, "PACKAGE_ROOT", str(tmp_path))
    monkeypatch.setattr(source_hash, "_MEMO_PATH", str(memo))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    compute_hash = source_hash.get_source_hash.__wrapped__

    original = compute_hash()
    assert original in memo.read_text()
    memo.write_text(memo.read_text()[:-10])
    assert compute_hash() == compute_hash() == original

    status = source.stat()
    while source.stat().st_ctime_ns == status.st_ctime_ns:  # File times advance only with the kernel's tick.
        source.write_text("value = 2")
        os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_hash() != original
