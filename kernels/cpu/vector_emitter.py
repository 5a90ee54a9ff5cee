"""Generates vector code for elementwise expressions, which are the epilogue of every kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ...graph.expression import Expr, get_signedness_offset
from ...graph.formula import Formula, Instruction, linearize_expression
from ...graph.ops.functions import ROUNDING_BIAS
from ...graph.tensor import BOOL, BYTES, F32, I8, I64, U8, Shape, Tensor, get_limits
from ..language import Pointer, Value, round_up_to_power_of_two
from ..targets.portable import InstructionSet
from ..view import View
from .axes import Axis, Operands
from .loop_nest import Cursor, is_static

_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "quotient": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "sqrt": lambda value: value.call_intrinsic("sqrt"),
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "select": Value.select,
}
_VECTOR_OPS = ("result", "lookup", "multiply_high", "quantize", "select_unlikely")
MAX_SHUFFLED_STRIDE = 4
"""A load with a stride up to this becomes a contiguous load and a shuffle. A larger stride becomes a gather."""


def bind_expression(expression: Expr, shape: Shape, tensor_views: Mapping[Tensor, View], operands: Operands) -> Formula:
    """Return `expression` as a formula whose reads name entries of `operands`.

    Each view that the formula reads is broadcast to `shape`, and added to `operands` unless it is already there.
    """

    def bind_read(node: Expr) -> tuple[str | int, ...]:
        assert node.tensor
        view = tensor_views[node.tensor]
        index_strides: tuple[int, ...] = ()
        if node.op == "lookup":
            view = view._replace(shape=(), strides=())
        elif node.op == "take":
            index_strides = tuple(view.strides[axis] for axis in node.params)
            unindexed_shape = tuple(1 if axis in node.params else extent for axis, extent in enumerate(view.shape))
            view = view._replace(shape=unindexed_shape)
        view = view.broadcast(shape)
        name = next((name for name, other in operands.items() if other == view), f"read{len(operands)}")
        operands[name] = view
        return (name, *index_strides)

    return linearize_expression(expression, bind_read)


def _find_short_scale(formula: Formula, product: Instruction) -> float | None:
    """Return the scale if `product` dequantizes loaded bytes, and the scale times `ROUNDING_BIAS` is a float32.

    A fused multiply-add then removes that bias exactly, so its one rounding is that of `product`.
    """
    if product.op != "multiply" or product.dtype != F32:
        return None
    centered, literal = (formula[index] for index in product.args)
    if centered.op != "subtract_zero_point" or literal.op != "literal":
        return None
    stored, scale = formula[centered.args[0]], float(literal.params[0])
    if stored.op != "load" or stored.dtype not in BYTES or not 0 < scale < 2.0**100:
        return None
    return scale if float(F32.type(scale * ROUNDING_BIAS)) == scale * ROUNDING_BIAS else None


def find_varying_instructions(formula: Formula, axis: Axis) -> set[int]:
    """Return the indices of the instructions of `formula` that vary along `axis`, or that always give a vector."""
    varying_indices: set[int] = set()
    for index, instruction in enumerate(formula):
        is_varying_read = instruction.op in ("load", "take") and instruction.params[0] in axis.strides
        if is_varying_read or instruction.op in _VECTOR_OPS or not varying_indices.isdisjoint(instruction.args):
            varying_indices.add(index)
    return varying_indices


def list_likely_instructions(formula: Formula) -> list[int]:
    """Return the sorted indices of the instructions of `formula` that are needed outside its unlikely branches."""
    live_indices = {len(formula) - 1}
    for index, instruction in reversed(list(enumerate(formula))):
        if index in live_indices:
            live_indices.update(instruction.args[::2] if instruction.op == "select_unlikely" else instruction.args)
    return sorted(live_indices)


def _find_biased_operand(formula: Formula, quantize: Instruction) -> int | None:
    """Return the index of x if `quantize` only saturates x - `ROUNDING_BIAS` as an int8, and otherwise None.

    Such an x is already rounded wherever it does not saturate.
    """
    difference = formula[quantize.args[0]]
    if quantize.dtype not in BYTES or difference.op != "subtract":
        return None
    subtrahend = formula[difference.args[1]]
    expected = ROUNDING_BIAS + quantize.params[0] + get_signedness_offset(quantize.dtype, I8)
    return difference.args[0] if subtrahend.op == "literal" and float(subtrahend.params[0]) == expected else None


@dataclass(frozen=True)
class VectorEmitter:
    """Emits formulas for `count` consecutive positions along `axis`, starting at `cursor`, with one in each lane."""

    isa: InstructionSet
    cursor: Cursor
    axis: Axis
    count: int

    @property
    def lanes(self) -> int:
        return max(round_up_to_power_of_two(self.count), self.isa.lanes)

    def evaluate(
        self, formula: Formula, result: Value | None = None, precomputed: Mapping[int, Value] | None = None
    ) -> Value:
        """Emit `formula`, and return its value as a vector. A value that is uniform is computed as a scalar.

        `result` is the value of the formula's `result` leaf. `precomputed` has values by instruction index.
        """
        return self._emit_formula(formula, len(formula) - 1, result, dict(precomputed or {})).splat(self.lanes)

    def evaluate_invariants(self, formula: Formula) -> dict[int, Value]:
        """Emit the scalars of `formula` that do not vary along `axis`, and return them as `precomputed` values."""
        varying_indices = find_varying_instructions(formula, self.axis)
        values: dict[int, Value] = {}
        for index in list_likely_instructions(formula):
            if index not in varying_indices:
                self._emit_formula(formula, index, None, values)
        return values

    def _emit_formula(self, formula: Formula, root_index: int, result: Value | None, values: dict[int, Value]) -> Value:
        """Return the value of instruction `root_index`. Each instruction that is emitted is added to `values`."""

        def get_value(index: int) -> Value:
            if index not in values:
                values[index] = emit_lazily(formula[index])
            return values[index]

        def emit_lazily(instruction: Instruction) -> Value:
            """Emit `instruction`, and only those of its arguments that it needs."""
            args = instruction.args
            if instruction.op == "result":
                assert result is not None
                return result
            if instruction.op == "subtract_zero_point" and formula[args[0]].op == "quantize":
                quantize = formula[args[0]]
                if (biased_index := _find_biased_operand(formula, quantize)) is not None:
                    return self._dequantize_biased(get_value(biased_index), quantize, *instruction.params)
                return self._requantize(get_value(quantize.args[0]), quantize, *instruction.params)
            if instruction.op == "quantize":
                biased_index = _find_biased_operand(formula, instruction)
                if biased_index is not None:
                    signed = self.isa.saturate_biased(get_value(biased_index).splat(self.lanes), instruction.params[1])
                    return signed if instruction.dtype == I8 else (signed ^ 0x80).bitcast(U8)
            if self.isa.has_multiply_add and (scale := _find_short_scale(formula, instruction)):
                centered = formula[args[0]]
                stored = get_value(centered.args[0])
                if stored.lanes > 1:
                    biased = self.isa.to_biased_float(stored, *centered.params)
                    addend = biased.function.make_constant(-ROUNDING_BIAS * scale, F32)
                    return self.isa.multiply_add(biased, get_value(args[1]), addend)
            is_lazy_select = instruction.op == "select" and values.keys().isdisjoint(args[1:])
            if is_lazy_select and self._are_contiguous_loads(formula, args[1:]):
                condition = get_value(args[0])
                if condition.lanes == 1:
                    return self._emit_selected_load(condition, formula[args[1]], formula[args[2]])
            if instruction.op == "select_unlikely":
                return emit_unlikely_select(*args)
            return self._emit_instruction(instruction, *map(get_value, args))

        def emit_unlikely_select(condition_index: int, unlikely_index: int, likely_index: int) -> Value:
            condition = get_value(condition_index).splat(self.lanes)
            likely_value = get_value(likely_index).splat(self.lanes)
            dominating_indices = set(values)
            selected = [likely_value]
            with self.cursor.function.if_then(condition.reduce_or(), selected, is_unlikely=True):
                selected[0] = condition.select(get_value(unlikely_index), likely_value)
            for index in set(values) - dominating_indices:
                del values[index]
            return selected[0]

        return get_value(root_index)

    def get_source_pointer(self, formula: Formula) -> Pointer:
        """Emit the address of the first element that `formula` reads. Its last instruction must be a read."""
        operand, *strides = formula[-1].params
        indices = (self.evaluate(formula[: index + 1]).resize(1).cast(I64) for index in formula[-1].args)
        return reduce(Pointer.__add__, map(operator.mul, indices, strides), self.cursor[operand])

    def store(self, value: Value) -> None:
        """Store the first `count` lanes of `value` to the operand "output"."""
        target, stride = self.cursor["output"], self.axis.strides["output"]
        if value.dtype == BOOL:
            value = value.cast(U8)
        if stride == 1 or self.count == 1:
            self.isa.store(target, value, self.count)
        else:
            for lane in range(self.count):
                target[lane * stride] = value.shuffle([lane])

    def _are_contiguous_loads(self, formula: Formula, indices: Sequence[int]) -> bool:
        instructions = [formula[index] for index in indices]
        if any(instruction.op != "load" for instruction in instructions):
            return False
        strides = (self.axis.strides[instruction.params[0]] for instruction in instructions)
        return all(is_static(stride) and stride == 1 for stride in strides)

    def _emit_selected_load(self, condition: Value, true_load: Instruction, false_load: Instruction) -> Value:
        """Select between the addresses of two loads by the scalar `condition`, so that only one operand is read."""
        true_pointer, false_pointer = self.cursor[true_load.params[0]], self.cursor[false_load.params[0]]
        address = condition.select(true_pointer.address, false_pointer.address)
        cursor = self.cursor.with_pointers(**{true_load.params[0]: address.as_pointer(true_pointer.dtype)})
        return replace(self, cursor=cursor)._emit_instruction(true_load)

    def _emit_instruction(self, instruction: Instruction, *args: Value) -> Value:
        dtype, params = instruction.dtype, instruction.params
        match instruction.op:
            case "literal":
                [text] = params
                return self.cursor.function.make_constant(float(text) if dtype.kind == "f" else int(text), dtype)
            case "size":
                [size] = params
                return size if isinstance(size, Value) else self.cursor.function.make_constant(size, I64)
            case "load" | "take":
                operand, *index_strides = params
                offsets = [index.cast(I64) * stride for index, stride in zip(args, index_strides)]
                loaded = self._load_indexed(operand, reduce(operator.add, offsets)) if offsets else self._load(operand)
                return ~loaded.equals(0) if dtype == BOOL else loaded
            case "floor" | "ceil" | "rint":
                return self.isa.round_to_integer(args[0], instruction.op)
            case "lookup":
                return self.isa.lookup(self.cursor[params[0]], args[0].splat(self.lanes))
            case "multiply_high":
                assert params == (self.isa.high_product_shift,)
                return self.isa.multiply_high(*(arg.splat(self.lanes) for arg in args))
            case "quantize":
                return self.isa.quantize(args[0].splat(self.lanes), dtype, *params)
            case "subtract_zero_point":
                return self.isa.subtract_zero_point(args[0], params[0])
            case "convert_signedness":
                return (args[0] ^ 0x80).bitcast(dtype)
            case "cast":
                return self.isa.cast(args[0], dtype)
            case "bitcast":
                return args[0].bitcast(dtype)
            case "minimum" | "maximum" | "multiply_add" | "reciprocal" | "inverse_root":
                value: Value = getattr(self.isa, instruction.op)(*args)
                return value
        return _OPERATORS[instruction.op](*args)

    def _requantize(self, value: Value, quantize: Instruction, zero_point: int) -> Value:
        """Emit `float(quantize(value) - zero_point)`, rounding and saturating without a conversion to an integer."""
        low, high = (limit - quantize.params[0] for limit in get_limits(quantize.dtype))
        clamped = self.isa.minimum(self.isa.maximum(value, low), high)
        return (clamped + ROUNDING_BIAS) - (ROUNDING_BIAS + zero_point - int(quantize.params[0]))

    def _dequantize_biased(self, biased: Value, quantize: Instruction, zero_point: int) -> Value:
        """Emit the same as `_requantize` for the operand `biased` that `_find_biased_operand` found in `quantize`."""
        clamped = self.isa.minimum(self.isa.maximum(biased, ROUNDING_BIAS - 128), ROUNDING_BIAS + 127)
        return clamped - (ROUNDING_BIAS + zero_point + get_signedness_offset(quantize.dtype, I8))

    def _load(self, operand: str, offset: Value | int = 0) -> Value:
        source, stride = self.cursor[operand] + offset, self.axis.strides[operand]
        if stride == 0 or self.count == 1:
            return source.load()
        if stride == 1:
            return self.isa.load(source, self.count, self.lanes)
        if is_static(stride) and abs(stride) <= MAX_SHUFFLED_STRIDE:
            span = (self.count - 1) * abs(stride) + 1
            lowest = min((self.count - 1) * stride, 0)
            loaded = self.isa.load(source + lowest, span, round_up_to_power_of_two(span))
            return loaded.shuffle([min(lane, self.count - 1) * stride - lowest for lane in range(self.lanes)])
        return self._gather([source + lane * stride for lane in range(self.count)])

    def _load_indexed(self, operand: str, offset: Value) -> Value:
        if offset.lanes == 1:
            return self._load(operand, offset)
        offsets, stride = offset.split(1), self.axis.strides[operand]
        return self._gather([self.cursor[operand] + offsets[lane] + lane * stride for lane in range(self.count)])

    def _gather(self, sources: Sequence[Pointer]) -> Value:
        vector = self.cursor.function.make_constant(0, sources[0].dtype, self.lanes)
        for lane, source in enumerate(sources):
            vector = vector.insert_lane(lane, source.load())
        return vector
