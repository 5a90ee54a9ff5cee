"""Native code that finds the plan for a partition's current inputs. It enters Python only if no plan matches."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from ...graph.tensor import F32, I16, I32, I64, MAX_RANK, MAX_SHAPE_INPUT_ELEMENTS, U8
from ...kernels.language import Pointer, Value
from ...kernels.native_functions import iter_elements
from ..host.abi import OK, TYPE_NAMES
from ..host.structs import TfLiteContext, TfLiteTensor
from .python_trampoline import call_python
from .records import HIT_COUNTER_COUNT, HOT_SHAPE, REPLAN, BindingRecord, PlanRecord
from .tensors import HASH_MULTIPLIER, are_arrays_equal, iter_inputs

SPECIALIZATION_THRESHOLD = 8
"""The number of runs of a symbolic plan with one shape key after which that shape gets a static-shape program."""
_COUNTED_TYPE_NAMES = {
    U8: ("bool", "int8", "uint8"),
    I32: ("int32",),
    I64: ("int64",),
    F32: ("float32",),
    I16: ("float16",),
}
"""The tensor types whose nonzero elements can be counted, by the type as which they are loaded."""


class PlanSelector:
    """Emits the code that builds the shape key of `binding` and searches its plans."""

    def __init__(self, context: TfLiteContext, binding: BindingRecord) -> None:
        self._function = context.function
        self._context = context
        self._binding = binding
        self._shape_key = binding.shape_key

    def iter_shape_arguments(self) -> Iterator[tuple[TfLiteTensor, Value]]:
        """Emit a loop over the tensors whose values determine shapes.

        Yield each with whether only its count of nonzero elements matters. The index of such a tensor is complemented.
        """
        binding = self._binding
        for _, entry in iter_elements(binding.tensor_indices + binding.tensor_count, binding.argument_count):
            yield self._context.tensors + entry[0].call_intrinsic("smax", ~entry[0]), entry[0] < 0

    def select_plan(self, is_invoking: bool) -> PlanRecord:
        """Return the plan for the current inputs. If Python fails to provide one, return from the function."""
        function, binding = self._function, self._binding
        is_usable = function.make_variable(self.find_plan().cast(I32))
        with function.if_then(is_usable[0].differs(0)):
            plan = binding.plan
            with function.if_then(~plan.expiry_flag.is_null):
                is_usable[0] = plan.expiry_flag.atomic_load().equals(0).cast(I32)
            with function.if_then(~plan.run.is_null):
                is_usable[0] &= (plan.table.arena_bytes <= binding.workspace.arena.capacity).cast(I32)
        with function.if_then(is_usable[0].equals(0)):
            binding.prepared_step_count = 0
            status = call_python(binding.runtime, REPLAN, self._context, binding, is_invoking)
            with function.if_then(status.differs(OK)):
                function.emit_return(status)
        return binding.plan

    def find_plan(self) -> Value:
        """Make a plan that serves the current inputs the binding's `plan`, and return whether there is one.

        A plan whose key is equal takes precedence over a symbolic plan that would have to be resized.
        """
        function, shape_key = self._function, self._shape_key
        self._build_shape_key()
        is_found = function.make_variable(0, I32)
        for plan in self._iter_plans_until(is_found):
            is_found[0] = self.has_current_key(plan).cast(I32)
        for plan in self._iter_plans_until(is_found):
            with function.if_then(~plan.resize.is_null):
                guard_status = plan.resize(plan.context, shape_key)
                with function.if_then(guard_status.equals(0)):
                    is_found[0] = 1
                    for index, word in iter_elements(shape_key, shape_key[0]):
                        plan.shape_key[index] = word[0]
        return is_found[0].differs(0)

    def has_current_key(self, plan: PlanRecord) -> Value:
        return are_arrays_equal(plan.shape_key, self._shape_key, self._shape_key[0])

    def count_shape_hit(self, plan: PlanRecord) -> None:
        """Count a run of `plan` if it is symbolic, and notify Python when the key reaches `SPECIALIZATION_THRESHOLD`.

        Another key that maps to the same counter restarts the count.
        """
        function, shape_key = self._function, self._shape_key
        with function.if_then(~plan.resize.is_null):
            key_hash = function.make_variable(shape_key[0])
            for _, word in iter_elements(shape_key, shape_key[0]):
                key_hash[0] = (key_hash[0] + word[0]) * HASH_MULTIPLIER
            counter = plan.hit_counters + ((key_hash[0] >> 40) & HIT_COUNTER_COUNT - 1)
            counter.hit_count = counter.key_hash.equals(key_hash[0]).select(counter.hit_count + 1, 1)
            counter.key_hash = key_hash[0]
            with function.if_then(counter.hit_count.equals(SPECIALIZATION_THRESHOLD)):
                call_python(self._binding.runtime, HOT_SHAPE, self._context, self._binding, counter.address)

    def _build_shape_key(self) -> None:
        """Write the key that `InputSignature` defines: its length, each input's rank and extents, and the arguments.

        An input that exceeds `MAX_RANK` or `MAX_SHAPE_INPUT_ELEMENTS` is truncated.
        """
        function = self._function
        length = function.make_variable(1)

        def append(word: Value) -> None:
            self._shape_key[length[0]] = word.cast(I64)
            length[0] += 1

        for _, tensor in iter_inputs(self._context, self._binding):
            dims = tensor.dims
            rank = dims[0].call_intrinsic("smin", MAX_RANK + 1)
            append(rank)
            for _, extent in iter_elements(dims + 1, rank):
                append(extent[0])
        for tensor, is_counted in self.iter_shape_arguments():
            data = tensor.data
            with function.if_then(is_counted) as counted:
                append(_count_nonzero_elements(tensor))
            with counted.otherwise(), function.if_then(~data.is_null):
                is_int64 = tensor.type.equals(TYPE_NAMES.index("int64"))
                count = is_int64.select(tensor.bytes >> 3, tensor.bytes >> 2)
                count = count.call_intrinsic("smin", MAX_SHAPE_INPUT_ELEMENTS)
                for index in function.for_range(count, may_be_empty=True):
                    with function.if_then(is_int64) as wide:
                        append(data.cast(I64)[index])
                    with wide.otherwise():
                        append(data.cast(I32)[index])
        self._shape_key[0] = length[0]

    def _iter_plans_until(self, is_found: Pointer) -> Iterator[PlanRecord]:
        """Emit a loop that advances the binding's `plan` around its circular list until `is_found` is set.

        Starting at the most recently used plan finds shapes that repeat in a cycle immediately.
        """
        function, binding = self._function, self._binding
        first_plan = binding.plan
        with function.if_then(~first_plan.is_null & is_found[0].equals(0)), function.while_true() as loop:
            yield binding.plan
            loop.break_if(is_found[0].differs(0))
            binding.plan = binding.plan.next
            binding.prepared_step_count = 0
            loop.break_if(binding.plan.address.equals(first_plan.address))


def _count_nonzero_elements(tensor: TfLiteTensor) -> Value:
    function = tensor.function
    data = tensor.data
    size_bytes = (~data.is_null).select(tensor.bytes, 0)
    total = [function.make_constant(0, I64)]
    for dtype, type_names in _COUNTED_TYPE_NAMES.items():
        has_type = reduce(Value.__or__, (tensor.type.equals(TYPE_NAMES.index(name)) for name in type_names))
        with function.if_then(has_type, total):
            elements = data.cast(dtype)
            count = size_bytes // dtype.itemsize
            lanes = 32
            for index in function.for_range(count // lanes, total, may_be_empty=True):
                flags = _is_nonzero((elements + index * lanes).load(lanes)).cast(U8)
                total[0] += function.call_intrinsic(f"vector.reduce.add.{flags.type_name}", [flags], U8).cast(I64)
            for index in function.for_range(count % lanes, total, may_be_empty=True):
                total[0] += _is_nonzero(elements[count - 1 - index]).cast(I64)
    return total[0]


def _is_nonzero(value: Value) -> Value:
    """Return whether each lane of `value` is nonzero. An int16 holds a float16, which not every CPU can compare."""
    if value.dtype == I16:
        value &= 0x7FFF
    return ~value.equals(0)
