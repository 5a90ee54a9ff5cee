"""Tests tensor handles, sub-tensors and memory groups."""

import gc
import mmap
import weakref
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from neonlite import MemoryGroup, MemoryImportError, MemoryPool, Quantization, Source, TensorHandle

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def create_importable_handle(shape=VALUES.shape, **settings):
    return TensorHandle(shape, **{"import_from": Source.ANY, **settings})


class DlpackWrapper:
    """Exposes `array` through DLPack and through no other protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("dtype", ["f4", "f2", "i4", "i2", "i1", "u1"])
def test_data_is_readable_through_every_accessor(dtype):
    handle = TensorHandle(VALUES.shape, dtype).allocate()
    handle.copy_from(VALUES.astype(dtype))
    for array in (handle.map(), np.asarray(handle), np.from_dlpack(handle)):
        assert (array.ctypes.data, array.dtype, array.tolist()) == (handle.address, dtype, VALUES.tolist())
    assert handle.copy_to().ctypes.data != handle.address
    assert handle.copy_to(np.empty(VALUES.shape, dtype)).tolist() == VALUES.tolist()


def test_a_mapped_view_is_writable_until_it_is_unmapped():
    handle = TensorHandle((3,)).allocate()
    with handle as view:
        view[1] = 5
    assert handle.copy_to().tolist() == [0, 5, 0]
    with pytest.raises(ValueError, match="read-only"):
        view[1] = 6


@pytest.mark.parametrize(
    ("values", "message"), [([1, 2], "shape"), ([1, 2, 300], "not uint8"), ([0.5, 1, 2], "not uint8")]
)
def test_copy_from_rejects_a_wrong_shape_or_unrepresentable_values(values, message):
    with pytest.raises(ValueError, match=message):
        TensorHandle((3,), np.uint8).allocate().copy_from(values)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": np.float64}, "the type must be"),
        ({"layout": "HWC"}, "NHWC or NCHW"),
        ({"strides": (8, 4)}, "overlap"),
        ({"strides": (24, 8)}, "the last 4"),
        ({"quantization": Quantization(0.5)}, "cannot be quantized"),
        ({"dtype": np.int8, "quantization": Quantization(0.0)}, "positive"),
        ({"dtype": np.int8, "quantization": Quantization([1, 2, 3], axis=0)}, "3 scales do not fit"),
    ],
    ids=str,
)
def test_invalid_constructor_arguments_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        TensorHandle((2, 3), **settings)


@pytest.mark.parametrize("kind", ["NUMPY", "BUFFER", "MMAP", "SHARED_MEMORY", "DLPACK", "ADDRESS"])
def test_each_source_is_imported_without_a_copy_where_it_is_accepted(kind):
    array = np.zeros_like(VALUES)
    shared_memory = SharedMemory(create=True, size=VALUES.nbytes)
    shared_memory.unlink()
    source = {
        "NUMPY": array,
        "BUFFER": bytearray(VALUES.nbytes),
        "MMAP": mmap.mmap(-1, VALUES.nbytes),
        "SHARED_MEMORY": shared_memory,
        "DLPACK": DlpackWrapper(array),
        "ADDRESS": array.ctypes.data,
    }[kind]
    with pytest.raises(MemoryImportError, match=f"not Source.{kind}"):
        create_importable_handle(import_from=Source.ANY ^ Source[kind]).import_memory(source, size=VALUES.nbytes)
    handle = create_importable_handle(import_from=Source[kind])
    handle.import_memory(source, size=VALUES.nbytes)
    assert not handle.map().any()
    buffer = {"BUFFER": source, "MMAP": source, "SHARED_MEMORY": shared_memory.buf}.get(kind, array)
    memoryview(buffer).cast("B")[:] = VALUES.tobytes()
    np.testing.assert_array_equal(handle.map(), VALUES)
    del handle


def test_an_imported_array_is_referenced_until_the_next_import():
    handle = create_importable_handle()
    array = VALUES.copy()
    array_reference = weakref.ref(array)
    handle.import_memory(array)
    del array
    gc.collect()
    assert array_reference() is not None
    handle.import_memory(VALUES + 1)
    assert array_reference() is None
    np.testing.assert_array_equal(handle.map(), VALUES + 1)


def test_padded_rows_are_imported_as_bytes_or_as_an_array():
    frame = np.arange(2 * 16, dtype=np.uint8).reshape(2, 16)
    pixels = frame[:, :12].reshape(2, 4, 3)
    for source in (frame, pixels, frame.tobytes()[:28]):
        handle = create_importable_handle((2, 4, 3), dtype=np.uint8, strides=(16, 3, 1))
        handle.import_memory(source)
        np.testing.assert_array_equal(handle.map(), pixels)


def test_a_strided_handle_imports_only_frames_with_its_strides():
    frame = np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
    handle = create_importable_handle((1, 2, 4, 3), dtype="u1", strides=(90, 18, 3, 1))
    for source, offset in ((frame, 21), (frame[1:3, 1:5], 0)):
        handle.import_memory(source, offset=offset)
        np.testing.assert_array_equal(handle.map()[0], frame[1:3, 1:5])
    with pytest.raises(MemoryImportError, match="do not match the handle's"):
        handle.import_memory(np.zeros((5, 6, 4), np.uint8))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (bytearray(200), {"offset": 2}, "not aligned"),
        (bytearray(95), {}, "too small: 95 bytes for a tensor of 96"),
        (np.zeros((2, 3, 8), np.float32)[..., :4], {}, "strides .* do not match"),
        (np.zeros((2, 4, 3), np.float32), {}, r"of shape \(2, 4, 3\), but the tensor is float32 of shape \(2, 3, 4"),
        (np.zeros((8, 8), np.float32), {}, "of shape"),
        (np.zeros((2, 3, 17), np.uint8), {}, "of shape"),
        (np.zeros((2, 3, 4)), {}, "is float64"),
        (bytes(96), {}, "read-only"),
        (4096, {}, "must come with a size"),
        ([1.0] * 24, {}, "a list does not give access"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rejected_import_reports_its_cause_and_keeps_the_previous_memory(source, settings, message):
    handle = create_importable_handle()
    previous_array = VALUES.copy()
    handle.is_output = True
    handle.import_memory(previous_array)
    with pytest.raises(MemoryImportError, match=message):
        handle.import_memory(source, **settings)
    assert handle.map().ctypes.data == previous_array.ctypes.data


def test_importing_excludes_allocation_and_memory_groups():
    for handle, message in [
        (TensorHandle((24,)), "not enabled"),
        (TensorHandle((24,)).allocate(), "already allocated"),
        (MemoryGroup().manage(TensorHandle((24,))), "already allocated or managed"),
        (create_importable_handle((25,)).sub_tensor((24,), (0,)), "sub-tensor"),
    ]:
        with pytest.raises(MemoryImportError, match=message):
            handle.import_memory(VALUES)
    for assign_memory in (TensorHandle.allocate, MemoryGroup().manage):
        with pytest.raises(ValueError, match="import enabled"):
            assign_memory(create_importable_handle())


def test_a_sub_tensor_aliases_its_parents_current_memory():
    parent = create_importable_handle()
    child = parent.sub_tensor((2, 2, 3), (0, 1, 1)).sub_tensor((1, 2, 2), (1, 0, 1))
    assert child.parent.parent is parent
    for array in (VALUES.copy(), -VALUES):
        parent.import_memory(array)
        np.testing.assert_array_equal(child.map(), array[1:, 1:, 2:])
        assert np.shares_memory(child.map(), array)


def test_a_sub_tensor_may_extend_only_an_unallocated_parent():
    parent = TensorHandle((2, 1))
    left = parent.sub_tensor((2, 1), (0, 0))
    with pytest.raises(ValueError, match="does not lie in"):
        parent.sub_tensor((2, 2), (0, 1))
    right = parent.sub_tensor((2, 2), (0, 1), extend_parent=True)
    parent.allocate()
    left.copy_from([[1], [4]])
    right.copy_from([[2, 3], [5, 6]])
    assert parent.copy_to().tolist() == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(ValueError, match="can be extended"):
        parent.sub_tensor((3, 1), (0, 0), extend_parent=True)


def test_a_sub_tensor_slices_per_channel_scales():
    parent = TensorHandle((2, 3), np.int8, quantization=Quantization([1, 2, 4], axis=1))
    assert parent.sub_tensor((2, 2), (0, 1)).quantization == Quantization([2, 4], axis=1)


@pytest.mark.parametrize(("plan", "size"), [("offsets", 1024), ("buffers", 1536)])
def test_a_group_shares_memory_between_disjoint_lifetimes(plan, size):
    group = MemoryGroup(MemoryPool(), plan)
    first = group.manage(TensorHandle((256,)), 0, 1)
    second = group.manage(TensorHandle((128,)), 2, 3)
    third = group.manage(TensorHandle((128,)), 3, 4)
    assert group.nbytes == size
    with group.acquired():
        assert np.shares_memory(first, second) and not np.shares_memory(second, third)
        with pytest.raises(ValueError, match="pool is in use"), MemoryGroup(group.pool).acquired():
            pass
    with pytest.raises(ValueError, match="no memory"):
        first.map()
