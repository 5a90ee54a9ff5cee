"""Tests the preprocessing of camera frames in each pixel format, against numpy and OpenCV."""

import fcntl
import mmap
import os
import struct

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu import samplers
from neonlite.graph.tensor import F32, I8, I16, U8
from support.guard_pages import copy_to_guarded_memory
from support.harness import TARGETS, create_default_interpreter, create_delegated_interpreter, host
from support.metadata import serialize_with_metadata
from support.net import Net, generate_values
from support.transformer import Transformer

BYTES_PER_PIXEL = {"RGB": 3, "BGR": 3, "XRGB8888": 4, "YUYV": 2, "YUV420": 0, "NV12": 0}
"""Zero marks the planar formats, whose frames are two-dimensional arrays."""
PIXEL_TOLERANCE = 0.65
"""Half a quantization step for rounding, plus a few 32nds of a step."""
DMA_BUF_IOCTL_SYNC = 0x40086200
SYNC_START_READ, SYNC_END_READ = 1, 5
LUMA_WEIGHTS = [[0.299], [0.587], [0.114]]
OPENCV_CONVERSIONS = {
    "BGR": "BGR2RGB",
    "XRGB8888": "BGRA2RGB",
    "YUYV": "YUV2RGB_YUYV",
    "YUV420": "YUV2RGB_I420",
    "NV12": "YUV2RGB_NV12",
}


def create_identity_interpreter(shape, *encoding, target=None):
    """Return a delegated interpreter that copies an input of `shape` and `encoding` to its output."""
    net = Net()
    x = net.add_input(shape, *encoding)
    net.add_outputs(net.add_op("MAXIMUM", [x, x]))
    return create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(target=target))


def generate_frame(pixel_format, width, height, seed=0):
    shape = (
        (height, width, BYTES_PER_PIXEL[pixel_format]) if BYTES_PER_PIXEL[pixel_format] else (height * 3 // 2, width)
    )
    return generate_values(shape, U8, np.random.default_rng(seed))


def convert_to_rgb(frame, pixel_format):
    """Return `frame` as RGB, by OpenCV's BT.601 formulas. This uses numpy because the emulated boards lack OpenCV."""
    if pixel_format == "RGB":
        return frame[..., :3]
    if pixel_format in ("BGR", "XRGB8888"):
        return frame[..., 2::-1]
    if pixel_format == "YUYV":
        y = frame[..., 0]
        u, v = (frame[:, offset::2, 1].repeat(2, 1) for offset in (0, 1))
    else:
        y, chroma = np.split(frame, [len(frame) * 2 // 3])
        planes = chroma.reshape(2, len(y) // 2, -1) if pixel_format == "YUV420" else (chroma[:, ::2], chroma[:, 1::2])
        u, v = (plane.repeat(2, 0).repeat(2, 1) for plane in planes)
    y = (y - 16.0).clip(0) * 255 / 219
    u = (u - 128.0) * 255 / 224
    v = (v - 128.0) * 255 / 224
    return np.stack([y + 1.402 * v, y - 0.344136 * u - 0.714136 * v, y + 1.772 * u], -1).clip(0, 255)


def resize_bilinear(image, width, height):
    """Return `image` resize_bilinear to `width` by `height`, with half-pixel centres."""

    def interpolate(values, count):
        coordinates = (np.arange(count) + 0.5) * len(values) / count - 0.5
        return np.interp(coordinates, range(len(values)), values)

    for axis, count in enumerate((height, width)):
        image = np.apply_along_axis(interpolate, axis, image, count)
    return image


@pytest.mark.kernels
@pytest.mark.parametrize("pixel_format", BYTES_PER_PIXEL)
@pytest.mark.parametrize(
    ("frame_size", "size"), [((202, 38), (35, 17)), ((40, 20), (67, 33)), ((64, 6), (32, 6)), ((4, 2), (5, 3))]
)
def test_every_format_at_any_size_reads_only_its_frame(pixel_format, frame_size, size):
    frame = copy_to_guarded_memory(generate_frame(pixel_format, *frame_size))
    expected = resize_bilinear(convert_to_rgb(frame, pixel_format), *size)
    for target in TARGETS:
        interpreter = create_identity_interpreter((1, *size[::-1], 3), U8, target=target)
        neonlite.FrameInput(interpreter, format=pixel_format, colour_space="bt601").set(frame)
        assert np.abs(interpreter.get_tensor(0)[0] - expected).max() < PIXEL_TOLERANCE


@pytest.mark.kernels
@pytest.mark.parametrize("pixel_format", ["BGR", "NV12"])
@pytest.mark.parametrize("encoding", [(F32,), (I8, 0.025, -3), (I16, 1e-4)], ids=str)
@pytest.mark.parametrize("shape", [(1, 21, 37, 3), (1, 3, 21, 37), (21, 37, 1)], ids=str)
def test_types_layouts_and_normalizations(pixel_format, encoding, shape):
    frame = generate_frame(pixel_format, 90, 30)
    is_grey = shape[-1] == 1
    mean, std = ([110], [60]) if is_grey else ([100, 110, 120], [55, 60, 65])
    expected = np.full((21, 37, 3), 114.0)
    expected[4:16] = resize_bilinear(convert_to_rgb(frame, pixel_format), 37, 12)
    expected = expected @ LUMA_WEIGHTS if is_grey else expected[..., ::-1]
    expected = (expected - mean) / std
    for target in TARGETS:
        interpreter = create_identity_interpreter(shape, *encoding, target=target)
        options = {"fit": "letterbox", "mean": mean, "std": std, "channel_order": "BGR"}
        neonlite.FrameInput(interpreter, format=pixel_format, **options).set(frame)
        scale, zero_point = (*encoding, 0, 0)[1:3]
        actual = (interpreter.get_tensor(0).astype(float) - zero_point) * (scale or 1)
        actual = actual[0].transpose(1, 2, 0) if shape[1] == 3 else actual.reshape(expected.shape)
        assert np.abs(actual - expected).max() < 0.15 / min(std) + scale / 2


@pytest.mark.slow
@pytest.mark.parametrize("pixel_format", BYTES_PER_PIXEL)
def test_crop_and_resize_match_opencv(pixel_format):
    import cv2

    frame = generate_frame(pixel_format, 1280, 720)
    interpreter = create_identity_interpreter((1, 224, 224, 3), U8)
    mapping = neonlite.FrameInput(interpreter, format=pixel_format, fit="crop", colour_space="bt601").set(frame)
    image = (
        frame
        if pixel_format == "RGB"
        else cv2.cvtColor(frame, getattr(cv2, f"COLOR_{OPENCV_CONVERSIONS[pixel_format]}"))
    )
    assert mapping.source == (280, 0, 720, 720)
    assert np.abs(interpreter.get_tensor(0)[0].astype(int) - cv2.resize(image[:, 280:1000], (224, 224))).max() <= 1


@pytest.mark.parametrize("pixel_format", BYTES_PER_PIXEL)
def test_padded_rows_as_an_array_and_as_mapped_memory(pixel_format):
    padded_frame = generate_frame(pixel_format, 64, 20)
    interpreter = create_identity_interpreter((1, 9, 11, 3), U8)
    expected = resize_bilinear(convert_to_rgb(padded_frame, pixel_format)[:, :50], 11, 9)
    memory = mmap.mmap(-1, padded_frame.nbytes)
    memory[:] = padded_frame.tobytes()
    for frame in (
        padded_frame,
        padded_frame.reshape(len(padded_frame), -1),
        memory,
        padded_frame if pixel_format == "YUV420" else padded_frame[:, :50],
    ):
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, np.zeros((1, 9, 11, 3), U8))
        options = {"size": (50, 20), "stride": padded_frame.strides[0], "colour_space": "bt601"}
        neonlite.FrameInput(interpreter, format=pixel_format, **options).set(frame)
        assert np.abs(interpreter.get_tensor(0)[0] - expected).max() < PIXEL_TOLERANCE
    memory.close()


def test_region_of_a_flipped_view_and_its_inverse_mapping():
    frame = generate_frame("XRGB8888", 100, 60)[::-1, ::-1, :3]
    interpreter = create_identity_interpreter((1, 20, 20, 3), U8)
    mapping = neonlite.FrameInput(interpreter, fit="letterbox", fill=(1, 2, 3)).set(frame, region=(30, 10, 20, 40))
    actual = interpreter.get_tensor(0)[0]
    assert np.abs(actual[:, 5:15] - resize_bilinear(frame[10:50, 30:50], 10, 20)).max() < PIXEL_TOLERANCE
    assert (actual[:, :5] == (1, 2, 3)).all()
    assert (actual[:, 15:] == (1, 2, 3)).all()
    assert mapping.to_frame([[5, 0, 15, 20]]).tolist() == [[30, 10, 50, 50]]
    assert mapping.to_frame([0.5, 0.25], normalized=True).tolist() == [40, 20]


def test_normalization_comes_from_the_metadata(save_model):
    net = Net()
    net.add_outputs(net.add_op("NEG", [net.add_random_input(1, 4, 4, 3)]))
    model = serialize_with_metadata(net, mean=[0], std=[255])
    path = save_model(model)
    with pytest.raises(ValueError, match="cannot see its metadata"):
        neonlite.FrameInput(host.Interpreter(str(path)))
    for interpreter, model_argument in (
        (create_delegated_interpreter(model), None),
        (create_default_interpreter(model), None),
        (host.Interpreter(str(path)), path),
    ):
        neonlite.FrameInput(interpreter, model=model_argument).set(np.full((8, 8, 3), 51, U8))
        np.testing.assert_allclose(interpreter.get_tensor(0), 0.2, rtol=1e-6)


@pytest.mark.parametrize("pixel_format", ["NV12", "YUV420"])
def test_plane_height_locates_the_chroma_after_padded_luma(pixel_format):
    frame = generate_frame(pixel_format, 64, 32)
    interpreter = create_identity_interpreter((1, 9, 11, 3), U8)
    expected = resize_bilinear(convert_to_rgb(frame, pixel_format)[:22], 11, 9)
    for buffer in (frame, frame.tobytes()):
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, np.zeros((1, 9, 11, 3), U8))
        neonlite.FrameInput(interpreter, format=pixel_format, size=(64, 22), plane_height=32, colour_space="bt601").set(
            buffer
        )
        assert np.abs(interpreter.get_tensor(0)[0] - expected).max() < PIXEL_TOLERANCE


def test_a_flat_buffer_may_be_rounded_up_to_a_page():
    frame = generate_frame("NV12", 2048, 30)
    interpreter = create_identity_interpreter((1, 9, 11, 3), U8)
    neonlite.FrameInput(interpreter, format="NV12", size=(2048, 30)).set(frame.tobytes() + bytes(2048))
    assert (
        np.abs(interpreter.get_tensor(0)[0] - resize_bilinear(convert_to_rgb(frame, "NV12"), 11, 9)).max()
        < PIXEL_TOLERANCE
    )


@pytest.mark.parametrize(("pixel_format", "expected"), [("YUV420", 235), ("NV12", 255), ("YUYV", 255)])
def test_the_default_colour_range_follows_the_format(pixel_format, expected):
    frame = np.full_like(generate_frame(pixel_format, 64, 8), 128)
    interpreter = create_identity_interpreter((1, 4, 4, 3), U8)
    luma = frame[..., 0] if pixel_format == "YUYV" else frame[:8]
    luma[...] = 235
    neonlite.FrameInput(interpreter, format=pixel_format).set(frame)
    assert (interpreter.get_tensor(0) == expected).all()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("pixel_format", "shape", "dtype"),
    [
        ("RGB", (1, 33, 70, 3), U8),
        ("BGR", (1, 3, 21, 37), F32),
        ("XRGB8888", (1, 9, 5, 3), U8),
        ("YUYV", (1, 21, 37, 1), U8),
        ("YUV420", (1, 33, 70, 3), U8),
        ("NV12", (1, 21, 37, 3), F32),
    ],
    ids=str,
)
def test_letterboxed_regions_of_any_size_share_two_programs(pixel_format, shape, dtype):
    frame = copy_to_guarded_memory(generate_frame(pixel_format, 400, 60))
    is_planar = shape[1] == 3
    image = convert_to_rgb(frame, pixel_format)
    if shape[3] == 1:
        image = image @ LUMA_WEIGHTS
    sizes = [(50, 40), (400, 60), (1, 60), (400, 1), (3, 2), (17, 59), (64, 31), (131, 60), (250, 7), (59, 60)]
    for target in TARGETS:
        interpreter = create_identity_interpreter(shape, dtype, target=target)
        options = {"fit": "letterbox", "colour_space": "bt601"} | ({"mean": 0, "std": 1} if dtype == F32 else {})
        frame_input = neonlite.FrameInput(interpreter, format=pixel_format, **options)
        miss_count = samplers._load_or_compile.cache_info().misses
        for width, height in sizes:
            mapping = frame_input.set(frame, region=(400 - width, 60 - height, width, height))
            x, y, target_width, target_height = mapping.target
            actual = interpreter.get_tensor(0)[0].transpose((1, 2, 0) if is_planar else (0, 1, 2))
            expected = np.full(actual.shape, 114.0)
            expected[y : y + target_height, x : x + target_width] = resize_bilinear(
                image[-height:, -width:], target_width, target_height
            )
            assert np.abs(actual - expected).max() < PIXEL_TOLERANCE
        assert samplers._load_or_compile.cache_info().misses - miss_count <= 2


def create_identity_runner(shape, dtype):
    net = Transformer()
    x = net.add_input(shape, dtype)
    net.add_signature("main", {"x": x}, {"y": net.add_op("MAXIMUM", [x, x])})
    return create_delegated_interpreter(net.to_bytes()).get_signature_runner("main")


def test_a_runner_reads_the_frame_that_was_set_last():
    runner = create_identity_runner((1, 4, 4, 3), U8)
    frame = np.full((8, 8, 3), (1, 2, 3), U8)
    rgb_input = neonlite.FrameInput(runner)
    rgb_input.set(frame)
    bgr_input = neonlite.FrameInput(runner, format="BGR")
    assert (runner()["y"] == (1, 2, 3)).all()
    for replacement in (np.zeros((1, 4, 4, 3), U8), None):
        for frame_input, expected in [(bgr_input, (3, 2, 1)), (rgb_input, (1, 2, 3))] * 2:
            frame_input.set(frame)
            assert (runner()["y"] == expected).all()
        neonlite.import_memory(runner, "x", replacement)
    bgr_input.set(frame)
    assert (runner()["y"] == (3, 2, 1)).all()


def test_a_signature_runner_takes_frames():
    runner = create_identity_runner((1, 9, 11, 3), U8)
    frame = generate_frame("YUYV", 40, 30)
    neonlite.FrameInput(runner, "x", format="YUYV").set(frame)
    assert np.abs(runner()["y"][0] - resize_bilinear(convert_to_rgb(frame, "YUYV"), 11, 9)).max() < PIXEL_TOLERANCE


@pytest.mark.parametrize(
    ("settings", "frame", "message"),
    [
        ({"format": "MJPEG"}, None, "format must be one of"),
        ({"format": "NV12"}, np.zeros((10, 8), U8), "one and a half times"),
        ({"format": "YUV420", "size": (8, 8)}, bytes(95), "does not hold 8x8"),
        ({"format": "YUYV"}, np.zeros((4, 5, 2), U8), "odd size"),
        ({}, np.zeros((4, 4, 4), U8), "3 bytes for each pixel"),
        ({}, np.zeros((4, 4, 3), F32), "not of float32"),
        ({}, bytes(48), "flat with a size"),
        ({"format": "NV12", "size": (8, 6)}, np.zeros((12, 8), U8), r"give plane_height.*such as 8"),
        ({"format": "YUV420", "size": (160, 120)}, bytes(160 * 128 * 3 // 2), "give plane_height"),
        ({"format": "NV12", "size": (8, 6), "plane_height": 8}, bytes(80), "plane_height=8 needs 12"),
        ({"format": "NV12", "size": (8, 6), "plane_height": 4}, bytes(72), "at least the height"),
        ({"size": (4, 4), "plane_height": 8}, bytes(96), "needs YUV420 or NV12"),
        ({"fit": "pad"}, None, "fit must be"),
        ({"channel_order": "GBR"}, None, "channel order must be"),
        ({"std": 0}, None, "cannot be zero"),
    ],
)
def test_invalid_settings_and_frames_are_rejected(settings, frame, message):
    with pytest.raises(ValueError, match=message):
        neonlite.FrameInput(create_identity_interpreter((1, 4, 4, 3), F32), **settings).set(frame)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [U8, F32], ids=str)
@pytest.mark.parametrize("view", [np.s_[:, :21, :3], np.s_[:, :21, 2::-1], np.s_[::-1, :2:-1, 1:]], ids=str)
def test_import_memory_accepts_a_view_with_any_strides(dtype, view):
    frame = copy_to_guarded_memory(np.zeros((5, 24, 4), dtype))
    shape = (1, 5, 21, 3)
    output_buffer = np.zeros((5, 30, 3), dtype)
    runner = create_identity_runner(shape, dtype)
    neonlite.import_memory(runner, "x", frame[view])
    for target in TARGETS:
        interpreter = create_identity_interpreter(shape, dtype, target=target)
        neonlite.import_memory(interpreter, 0, frame[view])
        neonlite.import_memory(interpreter, 1, output_buffer[:, 2:23])
        for seed in range(2):
            frame[...] = generate_values(frame.shape, dtype, np.random.default_rng(seed))
            interpreter.invoke()
            np.testing.assert_array_equal(output_buffer, np.pad(frame[view], [(0, 0), (2, 7), (0, 0)]))
            np.testing.assert_array_equal(runner()["y"][0], frame[view])
    np.testing.assert_array_equal(runner(x=np.ones(shape, dtype))["y"], 1)


@pytest.mark.parametrize("api", ["frames", "interpreter", "runner"])
def test_dma_buf_is_synchronized_around_each_read_and_can_be_closed(api, monkeypatch, tmp_path):
    descriptor = os.open(tmp_path / "frame", os.O_RDWR | os.O_CREAT)
    os.ftruncate(descriptor, 4 * 8 * 3)
    memory = mmap.mmap(descriptor, 0)
    calls = []
    real_ioctl = fcntl.ioctl

    def simulate_ioctl(file_descriptor, request, argument):
        """Fail the first call with EAGAIN, and expose the frame's data only between the start and end of a read."""
        [flags] = struct.unpack("Q", argument)
        calls.append((file_descriptor, request, flags))
        if len(calls) == 1:
            raise BlockingIOError
        memory[:] = bytes([7 if flags == SYNC_START_READ else 0]) * len(memory)
        real_ioctl(file_descriptor, request, argument)

    monkeypatch.setattr(fcntl, "ioctl", simulate_ioctl)
    create_model = create_identity_runner if api == "runner" else create_identity_interpreter
    model = create_model((1, 4, 8, 3), U8)
    if api == "frames":
        neonlite.FrameInput(model, size=(8, 4)).set(memory, dma_buf=descriptor)
        model.invoke()
    else:
        with neonlite.import_memory(model, 0, memory, dma_buf=descriptor):
            outputs = model() if api == "runner" else model.invoke()
    memory.close()
    os.close(descriptor)
    actual = outputs["y"] if api == "runner" else model.get_tensor(1)
    assert (actual == 7).all()
    expected_flags = (SYNC_START_READ, SYNC_START_READ, SYNC_END_READ)
    assert calls == [(descriptor, DMA_BUF_IOCTL_SYNC, flags) for flags in expected_flags]
