"""The kernel language's structs, typed native functions and if/else, run as native code."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from neonlite.compiler.cpu.codegen.linker import ObjectFunction, link
from neonlite.compiler.cpu.codegen.llvm import compile_to_object
from neonlite.delegate.host import structs as host_structs
from neonlite.export import records as export_records
from neonlite.graph.tensor import I32, I64, U8
from neonlite.kernels.language import Function, Value
from neonlite.kernels.native_functions import define_native_function, iter_elements
from neonlite.kernels.structs import DataPointer, FunctionPointer, InlineStruct, Integer, PointerTo, Struct
from neonlite.kernels.targets import find_target
from neonlite.runtime.memory import copy_to_executable_memory

ROOT = Path(__file__).parents[2]
C_STRUCT_TYPES = {
    value
    for module in (host_structs, export_records)
    for value in vars(module).values()
    if isinstance(value, type) and host_structs.CStruct in value.__bases__
}


class Point(Struct):
    flag = Integer(U8)
    x = Integer(I32)
    y = Integer()


class ListNode(Struct):
    next = PointerTo(lambda: ListNode)
    points = InlineStruct(Point, 2)
    weights = DataPointer(I32)


class CallbackNode(ListNode):
    callback = FunctionPointer(I64)


def call_native(native_function, *arguments):
    """Compile `native_function` for this machine, and return its result for the int64 `arguments`."""
    target = find_target().baseline
    module = native_function.build(target.machine).module
    image, [offset] = link([ObjectFunction(compile_to_object(str(module), *target.llvm_arguments))])
    code = copy_to_executable_memory(image)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
    return prototype(code.ctypes.data + offset)(*arguments)


def test_fields_are_aligned_and_a_subclass_appends_its_own():
    assert Point.get_layout(8) == (16, {"flag": (0, 1), "x": (4, 4), "y": (8, 8)})
    expected = {"next": (0, 8), "points": (8, 32), "weights": (40, 8), "callback": (48, 8)}
    assert CallbackNode.get_layout(8) == CallbackNode.get_layout(4) == (56, expected)


def test_generated_code_reads_what_python_writes_and_the_reverse():
    @define_native_function("sum_list")
    def sum_list(function: Function, head: ListNode, result: Point):
        cursor = function.make_variable(head.address)
        with function.while_true() as loop:
            node = ListNode.from_address(cursor[0])
            loop.break_if(node.is_null)
            for index, point in iter_elements(node.points, function.make_constant(2, I64)):
                result.x += point.x * node.weights[index]
                result.y += point.y
            cursor[0] = node.next
        result.flag = result.x < 0

    first = ListNode.allocate(2)
    first.next = first + 1
    weights = np.array([1, -10], I32)
    for node_index in range(2):
        node = first + node_index
        node.weights = weights
        for point_index in range(2):
            point = node.points + point_index
            point.x = 1 + node_index + point_index
            point.y = 2**40
    result = Point.allocate()
    assert call_native(sum_list, first.process_address, result.process_address) == 0
    assert [result.read(field) for field in (Point.flag, Point.x, Point.y)] == [1, -47, 2**42]
    assert first.next.process_address == first.process_address + ListNode.get_size()


def test_a_function_pointer_field_is_called_with_structs_and_integers():
    @define_native_function("call_back")
    def call_back(function: Function, node: CallbackNode):
        function.emit_return(node.callback(node.points + 1, -3))

    callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(lambda address, shift: address + shift)
    node = CallbackNode.allocate()
    node.callback = ctypes.cast(callback, ctypes.c_void_p).value
    assert call_native(call_back, node.process_address) == (node.points + 1).process_address - 3


def test_python_cannot_read_an_integer_field_as_an_attribute():
    with pytest.raises(TypeError, match="use `read`"):
        _ = Point.allocate().x


@pytest.mark.parametrize("struct_type", sorted(C_STRUCT_TYPES, key=str), ids=lambda struct_type: struct_type.__name__)
def test_a_c_struct_has_the_layout_that_cffi_computes(struct_type):
    layout = struct_type.get_layout(8)
    members = dict(struct_type.c_type.fields)
    assert layout.size_bytes == host_structs.ffi.sizeof(struct_type.c_type)
    assert all(offset == members[name].offset for name, (offset, _) in layout.fields.items())
    assert struct_type.get_size(4) <= layout.size_bytes


def test_a_host_struct_has_4_byte_pointers_on_a_32_bit_machine():
    layout = host_structs.TfLiteTensor.get_layout(4)
    assert (layout.size_bytes, layout.fields["data"], layout.fields["bytes"]) == (64, (4, 4), (24, 4))


def test_a_field_whose_size_differs_from_its_c_member_is_rejected():
    class WrongTensor(host_structs.CStruct):
        c_type = host_structs.TfLiteTensor.c_type
        allocation = Integer(I64)

    with pytest.raises(TypeError, match="allocation has 8 bytes, but 4 bytes in C"):
        WrongTensor.get_layout(8)


@pytest.mark.parametrize(("number", "expected"), [(-5, 101), (0, 120), (7, 400)])
def test_each_clause_of_an_if_else_starts_from_the_same_carried_values(number, expected):
    @define_native_function("classify")
    def classify(function: Function, number: Value):
        carried = [function.make_constant(100, I64)]
        with function.if_then(number < 0, carried) as negative:
            carried[0] += 1
        with negative.otherwise():
            with function.if_then(number.equals(0), carried) as zero:
                carried[0] += 20
            with zero.otherwise():
                carried[0] *= 4
        function.emit_return(carried[0])

    assert call_native(classify, number) == expected


@pytest.mark.parametrize("then_returns", [False, True])
@pytest.mark.parametrize("else_returns", [False, True])
def test_either_clause_of_an_if_else_may_return(then_returns, else_returns):
    @define_native_function("choose")
    def choose(function: Function, number: Value):
        carried = [number]
        with function.if_then(number > 0, carried) as positive:
            carried[0] += 10
            if then_returns:
                function.emit_return(-1)
        with positive.otherwise():
            carried[0] += 20
            if else_returns:
                function.emit_return(-2)
        function.emit_return(carried[0])

    assert call_native(choose, 1) == (-1 if then_returns else 11)
    assert call_native(choose, 0) == (-2 if else_returns else 20)


def test_an_else_clause_must_directly_follow_its_if():
    function = Function("misuse", 1)
    with function.if_then(function.parameters[0] > 0) as branch:
        pass
    function.make_variable(0)
    with pytest.raises(RuntimeError, match="must directly follow"), branch.otherwise():
        pass


def test_declaring_and_filling_records_does_not_import_the_code_generator():
    script = (
        "import sys; from neonlite.delegate.native.records import BindingRecord; "
        "BindingRecord.allocate().input_count = 1; sys.exit('neonlite.kernels.language' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_mypy_rejects_an_unknown_field_and_a_pointer_to_another_struct(tmp_path):
    pytest.importorskip("mypy")
    statements = {
        "context.table = TableHeader.allocate()": None,
        "context.flag_count = context.table.cycles + 1": None,
        "context.flag_total = 1": "attr-defined",
        "context.table.arena_size": "attr-defined",
        "context.table = context.pool": "assignment",
        "context.flag_count = context.pool": "assignment",
    }
    # Only the struct modules are checked, under a package name that mypy can resolve from the file system.
    package = tmp_path / "checked"
    package.mkdir()
    (package / "__init__.py").touch()
    for name in ("graph", "kernels", "runtime"):
        (package / name).symlink_to(ROOT / name)
    header = ["from checked.runtime.records import RunContext, TableHeader", "context: RunContext"]
    (tmp_path / "usage.py").write_text("\n".join([*header, *statements]))
    options = ["--follow-imports=silent", "--no-site-packages", f"--cache-dir={os.devnull}"]  # numpy is slow to check.
    command = [sys.executable, "-m", "mypy", *options, "usage.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if ": error: " in line]
    actual = {int(line.split(":")[1]): line.rpartition("[")[2].rstrip("]") for line in errors}
    expected = {number: code for number, code in enumerate(statements.values(), len(header) + 1) if code}
    assert actual == expected, output
