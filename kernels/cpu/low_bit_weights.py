"""Weights that are stored in fewer bits than a micro-kernel takes, and are widened in registers.

Consecutive registers of packed weights are stored as one: each stored lane holds a bit field from each of them. A
float32 micro-kernel may also read plain int8 or float16 weights.
"""

from __future__ import annotations

from typing import NamedTuple

from ...graph.tensor import F16, F32, I8, I32, Array, DType
from ..language import Pointer, Value
from ..targets.micro_kernels import MicroKernel


class WeightStorage(NamedTuple):
    """The encoding in memory of the packed weights for `micro_kernel`."""

    micro_kernel: MicroKernel
    bits: int
    """The bits per weight, or 0 if the weights have the micro-kernel's own type."""

    @property
    def dtype(self) -> DType:
        if not self.bits or self.micro_kernel.weight != F32:
            return self.micro_kernel.weight
        return {16: F16, 8: I8}.get(self.bits, I32)

    @property
    def fields_per_element(self) -> int:
        return 8 * self.dtype.itemsize // self.bits if self.bits else 1

    @property
    def weights_per_register(self) -> int:
        """The number of weights that the micro-kernel loads at once."""
        micro_kernel = self.micro_kernel
        register_capacity = micro_kernel.isa.vector_bytes // micro_kernel.weight.itemsize
        return min(micro_kernel.lanes * micro_kernel.group_size, register_capacity)

    @property
    def inputs_per_iteration(self) -> int:
        """The number of inputs that one iteration of a convolution's inner loop reads at each position."""
        return max(self.micro_kernel.groups_per_load, self.fields_per_element, 2) * self.micro_kernel.group_size

    def count_bytes(self, weight_count: int) -> int:
        return weight_count * self.dtype.itemsize // self.fields_per_element

    def encode(self, packed: Array) -> Array:
        """Return the stored form of `packed`, whose weights are in the order that the kernel reads them."""
        if self.fields_per_element == 1:
            return packed
        fields = packed.view(f"u{packed.itemsize}").reshape(-1, self.fields_per_element, self.weights_per_register)
        mask = (1 << self.bits) - 1
        words: Array = fields[:, 0] & mask
        for index in range(1, self.fields_per_element):
            words |= (fields[:, index] & mask) << index * self.bits
        return words.view(self.dtype)

    def make_reader(self, stored: Pointer, zero_points: Pointer | None, vector_count: int) -> Pointer:
        """Return a pointer whose loads give the widened weights at `stored`, minus any `zero_points`.

        `vector_count` is the number of vectors of output channels in the block.
        """
        if not self.bits:
            return stored
        return _WideningPointer(_StoredBlock(self, stored, zero_points, vector_count, {}), 0, self.micro_kernel.weight)


class _StoredBlock(NamedTuple):
    """The state that all the pointers derived from one `WeightStorage.make_reader` call share."""

    storage: WeightStorage
    start: Pointer
    zero_points: Pointer | None
    vector_count: int
    loaded_registers: dict[int, Value]


class _WideningPointer(Pointer):
    """A pointer to weight number `index` of `block`, as if the block were stored at full width."""

    def __init__(self, block: _StoredBlock, index: int, dtype: DType) -> None:
        super().__init__(block.start.function, block.start.base, dtype)
        self._block = block
        self._index = index

    def __add__(self, elements: Value | int) -> Pointer:
        assert isinstance(elements, int)
        return _WideningPointer(self._block, self._index + elements, self.dtype)

    def cast(self, dtype: DType) -> Pointer:
        return _WideningPointer(self._block, self._index, dtype)

    def load(self, lanes: int = 1, is_volatile: bool = False) -> Value:
        storage, start, zero_points, vector_count, loaded_registers = self._block
        isa, register_size = storage.micro_kernel.isa, storage.weights_per_register
        register_index = self._index // register_size
        stored_index, field_index = divmod(register_index, storage.fields_per_element)
        if stored_index not in loaded_registers:
            loaded_registers[stored_index] = (start + stored_index * register_size).load(register_size)
        value = loaded_registers[stored_index]
        if storage.fields_per_element > 1:
            value = isa.extract_signed_bits(value, field_index * storage.bits, storage.bits)
        if storage.micro_kernel.weight != F32:
            return value.bitcast(self.dtype)
        value = isa.cast(value, F32) if value.dtype == F16 else isa.subtract_zero_point(value, 0)
        if zero_points:
            return value - (zero_points + register_index % vector_count * register_size).load(register_size)
        return value
