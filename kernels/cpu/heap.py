"""A binary heap in generated code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..language import Pointer, Value

HeapEntry = Sequence[Value]


class Heap(NamedTuple):
    """A binary heap that pops equal entries in the order of C++'s `priority_queue`, as the host's kernels do."""

    columns: Sequence[Pointer]
    """One array for each field of an entry."""
    has_lower_priority: Callable[[HeapEntry, HeapEntry], Value]

    def load(self, index: Value | int) -> HeapEntry:
        return [column[index] for column in self.columns]

    def store(self, index: Value, entry: HeapEntry) -> None:
        for column, field in zip(self.columns, entry):
            column[index] = field

    def push(self, size: Value, entry: HeapEntry) -> None:
        """Add `entry` to a heap of `size` entries."""
        self.store(size, entry)
        self._move_up(size, entry)

    def replace_root(self, entry: HeapEntry, size: Value) -> None:
        """Replace the root of a heap of `size` entries with `entry`.

        The hole at the root first sifts down to a leaf, which needs no unpredictable branch. `entry` then sifts up.
        """
        function, hole = size.function, [size.constant_like(0)]
        with function.if_then(hole[0] * 2 + 2 < size, hole), function.do_while(hole) as condition:
            left_index = hole[0] * 2 + 1
            left, right = self.load(left_index), self.load(left_index + 1)
            is_left_higher = self.has_lower_priority(right, left)
            self.store(hole[0], [is_left_higher.select(*fields) for fields in zip(left, right)])
            hole[0] = left_index + (~is_left_higher).cast(left_index.dtype)
            condition.append(hole[0] * 2 + 2 < size)
        with function.if_then((hole[0] * 2 + 2).equals(size), hole):
            self.store(hole[0], self.load(size - 1))
            hole[0] = size - 1
        self._move_up(hole[0], entry)

    def pop(self, size: Value) -> HeapEntry:
        """Remove and return the root of a heap of `size` entries."""
        root = self.load(0)
        self.replace_root(self.load(size - 1), size - 1)
        return root

    def _move_up(self, hole: Value, entry: HeapEntry) -> None:
        """Store `entry` at the index `hole`, and sift it up until its parent has no lower priority."""
        index = [hole]
        with hole.function.do_while(index) as condition:
            parent_index = ((index[0] - 1) >> 1).call_intrinsic("smax", 0)
            parent = self.load(parent_index)
            should_swap = (index[0] > 0) & self.has_lower_priority(parent, entry)
            condition.append(should_swap)
            self.store(index[0], [should_swap.select(*fields) for fields in zip(parent, entry)])
            index[0] = parent_index
