"""Tests that, whenever its guards hold, a symbolic computation gives the same values and branches as Python ints."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from neonlite.compiler.cpu.shape_function import compile_shape_function
from neonlite.compiler.routine_sets import load_driver
from neonlite.graph.scalar_operations import SCALAR_OPERATIONS, decode_float, encode_float, evaluate_operation
from neonlite.graph.sizes import Symbols, apply_operation, is_known_equal, symbolic_max, symbolic_min
from neonlite.graph.tensor import I64, U8, ceil_div
from neonlite.runtime.executable import CompiledProgram, Executable
from neonlite.runtime.program import Program

OPERATIONS = (
    operator.add,
    operator.sub,
    operator.mul,
    symbolic_max,
    symbolic_min,
    max,
    min,
    lambda x, y: x * 3 - 2,
    operator.floordiv,
    operator.mod,
    ceil_div,
    lambda x, y: x // 2,
    lambda x, y: -x % 4,
    lambda x, y: x if x == y else y + 1,
    lambda x, y: y if x > 5 else x,
    lambda x, y: len(range(x % 3)),
)


def run_random_computation(seed, inputs):
    """Return `inputs` followed by the results of seven random operations, or None after a division by zero."""
    generator = random.Random(seed)
    values = list(inputs)
    try:
        for _ in range(7):
            operation = generator.choice(OPERATIONS)
            values.append(operation(generator.choice(values[-4:]), generator.choice(values)))
    except ZeroDivisionError:
        return None
    return values


def compile_evaluator(values, symbols):
    """Return an executable whose `resize` checks the guards of `symbols`, and writes `values` to its `table`."""
    table, shape_operations, patches = compile_shape_function(values, symbols)
    program = Program(np.empty(0, U8), table, shape_operations=shape_operations, patches=patches)
    return Executable(CompiledProgram(program, "", load_driver(None)))


@pytest.mark.kernels
def test_native_shape_function_matches_python_whenever_the_guards_hold():
    accepted_count = rejected_count = 0
    for seed in range(300):
        example_key, *other_keys = np.random.default_rng(seed).integers(1, 12, (20, 2)).tolist()
        symbols = Symbols()
        inputs = [symbols.create_symbol(index, size, 8, (1, 100)) for index, size in enumerate(example_key)]
        values = run_random_computation(seed, inputs)
        if values is None:
            continue
        evaluator = compile_evaluator(values, symbols)
        assert evaluator.resize(np.array(example_key, I64))
        for shape_key in other_keys:
            if evaluator.resize(np.array(shape_key, I64)):
                assert evaluator.table.tolist() == run_random_computation(seed, shape_key), seed
                accepted_count += 1
            else:
                rejected_count += 1
    assert min(accepted_count, rejected_count) > 1000


@pytest.mark.kernels
@pytest.mark.parametrize("operation", SCALAR_OPERATIONS)
def test_native_scalar_operations_match_numpy(operation):
    symbols = Symbols()
    operands = (symbols.create_symbol(index, 1, 1, (-math.inf, math.inf)) for index in range(2))
    result = apply_operation(operation, *operands)
    symbols.guards.clear()  # The bits of a float exceed the maximum size.
    evaluator = compile_evaluator([result], symbols)
    floats = (0.0, -0.0, 0.3, -2.5, 2.0**40 + 0.5, 2.0**63, 1e300, -math.inf, math.nan)
    for shape_key in itertools.product((0, 1, -1, 23, 64, 0x3FC00000, *map(encode_float, floats)), repeat=2):
        assert evaluator.resize(np.array(shape_key, I64))
        actual = int(evaluator.table[0])
        expected = evaluate_operation(operation, *shape_key)
        is_arithmetic = operation in ("float_add", "float_multiply", "float_divide", "float_sqrt")
        if is_arithmetic and math.isnan(decode_float(expected)):  # The NaN payload depends on the CPU.
            assert math.isnan(decode_float(actual))
        else:
            assert actual == expected, shape_key


def test_provable_conditions_add_no_guard():
    symbols = Symbols()
    height, width = (symbols.create_symbol(index, 9, 8, (1, 1000)) for index in range(2))
    padding = (ceil_div(height, 2) - 1) * 2 + 3 - height
    assert 1 <= padding <= 2
    assert height * width * 4 != 0
    assert (height + 2) * width // width == height + 2
    assert is_known_equal(symbolic_max(padding, 0), padding)
    assert not is_known_equal(height, width)
    assert len(symbols.guards) == 2


def test_a_size_that_would_overflow_fails_its_guards():
    symbols = Symbols()
    x = symbols.create_symbol(0, 2, 2, (1, 2**24))
    evaluator = compile_evaluator([x * x * x], symbols)
    assert evaluator.resize(np.array([2**20]))
    assert not evaluator.resize(np.array([2**22]))
    assert evaluator.table.tolist() == [2**60]


def test_simplifier_follows_a_chain_of_equalities():
    """Each cache of a language model has a symbol of its own, which is compared with only some of the others."""
    symbols = Symbols()
    mask, keys, values, last_values = (symbols.create_symbol(index, 7, 100, (1, 1000)) for index in range(4))
    assert last_values == keys and values == last_values and mask == values
    symbols.is_built = True
    simplify = symbols.make_simplifier()
    assert {simplify(size).terms for size in (keys, values, last_values)} == {mask.terms}
