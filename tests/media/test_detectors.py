"""Tests that each model family has one preprocessing in all APIs, and that metadata selects each head's decoder."""

import json

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu.samplers import Area
from neonlite.graph.tensor import F32, U8
from neonlite.media import model_file
from neonlite.media.boxes import detector_of, with_boxes
from neonlite.media.model_file import ModelFile
from neonlite.media.pixels import fit_region
from PIL import Image
from support.commands import run_json_command
from support.harness import HOST, create_delegated_interpreter, host
from support.metadata import append_zip_archive
from support.net import Net

CELL_COUNT = 84
"""The number of grid cells for a 64x64 input, with strides 8, 16 and 32."""
MAPPING = fit_region(Area(0, 0, 128, 64), 64, 64, "letterbox")
"""Maps the model input's point (x, y) to the image's point (2 * x, 2 * y - 32)."""


def build_model(output_shape, metadata=None, metadata_name="metadata.json"):
    """Return a serialized model that outputs a prefix of its negated input, with optional Ultralytics `metadata`."""
    net = Net()
    flat = net.add_op("RESHAPE", [net.add_op("NEG", [net.add_random_input(1, 64, 64, 3)]), net.add_ints([-1])])
    prefix = net.add_op("SLICE", [flat, net.add_ints([0]), net.add_ints([int(np.prod(output_shape))])])
    contents = net.finish(net.add_op("RESHAPE", [prefix, net.add_ints(output_shape)])).to_bytes()
    if metadata is None:
        return contents
    fields = {"author": "Ultralytics", "names": {0: "cat", 1: "dog"}, **metadata}
    text = json.dumps(fields) if metadata_name.endswith("json") else repr(fields)
    return append_zip_archive(contents, {metadata_name: text})


def decode_boxes(metadata, *outputs):
    """Return the boxes in `outputs` for a model with `metadata`, and assert that they can be drawn."""
    file = ModelFile(memoryview(build_model([1], metadata)))
    details = [{"shape": np.array(output.shape), "quantization": (0, 0)} for output in outputs]
    boxes = detector_of(file, [{"shape": np.array([1, 64, 64, 3])}], details).boxes(outputs, MAPPING)
    assert with_boxes(Image.new("RGB", (128, 64)), boxes, {}).getbbox()
    return boxes


def pad_rows(rows, row_count):
    return np.pad(np.array(rows, F32), [(0, row_count - len(rows)), (0, 0)])[None]


# Each entry is (output shape, metadata, expected fit mode, expected input values for the RGB pixel (255, 102, 51)).
FAMILIES = {
    "YOLO by shape": ([1, 6, CELL_COUNT], None, "letterbox", (1, 0.4, 0.2)),
    "YOLOX": ([1, CELL_COUNT, 7], None, "letterbox", (51, 102, 255)),
    "end to end": ([1, 10, 6], {"task": "detect", "end2end": True}, "letterbox", (1, 0.4, 0.2)),
    "classify": ([1, 2], {"task": "classify"}, "crop", (1, 0.4, 0.2)),
    "RT-DETR": ([1, 10, 6], {"task": "detect", "head": "RTDETRDecoder"}, "stretch", (1, 0.4, 0.2)),
    "unknown": ([1, 2], None, "stretch", (1, -0.2, -0.6)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_frames_and_image_files_use_the_preprocessing_of_the_family(tmp_path, save_model, family):
    from neonlite.cli.inputs import PreprocessingFlags, iter_samples
    from neonlite.cli.model import Model

    output_shape, metadata, fit, expected_pixel = FAMILIES[family]
    contents = build_model(output_shape, metadata)
    path = save_model(contents)
    frame = np.full((64, 128, 3), (255, 102, 51), U8)
    Image.fromarray(frame).save(tmp_path / "a.png")
    [sample] = iter_samples(Model(path), [tmp_path / "a.png"], PreprocessingFlags())
    [expected] = sample.feeds.values()
    assert sample.mapping == fit_region(Area(0, 0, 128, 64), 64, 64, fit)
    np.testing.assert_allclose(expected[0, 32, 32], expected_pixel, rtol=1e-6)
    from_path = host.Interpreter(str(path), experimental_delegates=[neonlite.Delegate()])
    path.unlink()
    for interpreter in (from_path, create_delegated_interpreter(contents)):
        assert neonlite.FrameInput(interpreter).set(frame) == sample.mapping
        np.testing.assert_allclose(interpreter.get_tensor(0), expected, atol=1e-6)


@pytest.mark.skipif(HOST != "ai_edge_litert", reason="export does not depend on the host")
def test_export_uses_the_preprocessing_of_the_family(tmp_path, save_model):
    from support.c_interface import LibraryInstance

    contents = build_model([1, CELL_COUNT, 7])
    path = save_model(contents)
    result = run_json_command("export", path, "--frame=NV12:128x60:128:64", "-o", tmp_path / "model.so")
    assert "bt601 colours, letterboxed to 64x64, (pixel - 0) / 1, in BGR order" in result["frames"][0]
    frame = np.random.default_rng(0).integers(0, 256, 128 * 96, U8)
    interpreter = create_delegated_interpreter(contents)
    neonlite.FrameInput(interpreter, format="NV12", size=(128, 60), plane_height=64).set(frame)
    np.testing.assert_array_equal(
        LibraryInstance(tmp_path / "model.so").convert_frame(0, frame), interpreter.get_tensor(0)
    )


@pytest.mark.parametrize("name", ["metadata.json", "temp_meta.txt"])
def test_metadata_is_found_at_the_end_of_a_large_model(monkeypatch, name):
    contents = build_model([1], {"task": "pose", "kpt_shape": [4, 2]}, name)
    monkeypatch.setattr(model_file, "_MAX_ARCHIVE_BYTES", len(contents) - 100)
    assert ModelFile(memoryview(contents)).ultralytics.keypoint_shape == (4, 2)


@pytest.mark.parametrize("form", ["raw", "pixels", "normalized"])
@pytest.mark.parametrize("has_negative_centre", [False, True])
def test_yolox_grid_decoding_is_applied_exactly_once(form, has_negative_centre):
    strides = np.repeat([8, 16, 32], [64, 16, 4])[:, None]
    cells = np.vstack([np.indices((size, size))[::-1].reshape(2, -1).T for size in (8, 4, 2)])
    rows = np.full((CELL_COUNT, 7), (0.5, 0.5, 1, 1, 0, 0, 0), F32)
    rows[0, 0] = -0.5 if has_negative_centre else 0.5
    rows[80] = (1, 1, np.log(1), np.log(1), 1, 0, 0.9)
    if form != "raw":
        rows[:, :4] = np.hstack([rows[:, :2] + cells, np.exp(rows[:, 2:4])]) * strides / (1 if form == "pixels" else 64)
    [box] = decode_boxes(None, rows[None])
    assert (box.corners, box.number) == ((32, 0, 96, 64), 1)


@pytest.mark.parametrize(
    ("metadata", "row", "row_count", "is_transposed"),
    [
        ({}, [32, 32, 32, 16, 0, 0.9], 50, True),
        ({}, [32, 32, 32, 16, 0, 0.9], CELL_COUNT, False),
        ({"end2end": True}, [16, 24, 48, 40, 0.9, 1], CELL_COUNT, False),
        ({"args": {"nms": True}}, [0.25, 0.375, 0.75, 0.625, 0.9, 1], CELL_COUNT, False),
        ({}, [16, 24, 48, 40, 0.9, 1], 100, False),
        ({"head": "RTDETRDecoder"}, [0.5, 0.5, 0.5, 0.25, 0.9, 1], 100, False),
        ({"description": "Ultralytics RT-DETR-l"}, [0.5, 0.5, 0.5, 0.25, 0.1, 0.9], 100, False),
    ],
    ids=["raw", "raw in rows", "end to end", "NMS", "YOLOv10", "RT-DETR", "early RT-DETR"],
)
def test_detect_heads(metadata, row, row_count, is_transposed):
    output = pad_rows([row], row_count)
    [box] = decode_boxes({"task": "detect", **metadata}, output.swapaxes(1, 2) if is_transposed else output)
    assert (box.corners, box.number, box.score) == ((32, 16, 96, 48), 1, pytest.approx(0.9))


def build_output(is_end_to_end, extra_columns):
    """Return one box of class 1 in the input's centre, with normalized coordinates."""
    if is_end_to_end:
        return pad_rows([[0.25, 0.375, 0.75, 0.625, 0.9, 1, *extra_columns]], 20)
    return pad_rows([[0.5, 0.5, 0.5, 0.25, 0, 0.9, *extra_columns]], CELL_COUNT).swapaxes(1, 2)


@pytest.mark.parametrize("is_end_to_end", [False, True])
def test_a_pose_head_gives_keypoints(is_end_to_end):
    metadata = {"task": "pose", "kpt_shape": [2, 3], "end2end": is_end_to_end}
    [box] = decode_boxes(metadata, build_output(is_end_to_end, [0.5, 0.5, 1, 0.25, 0.75, 0.25]))
    assert (box.corners, box.number, box.keypoints.tolist()) == ((32, 16, 96, 48), 1, [[64, 32, 1], [32, 64, 0.25]])


@pytest.mark.parametrize("is_end_to_end", [False, True])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["NHWC", "NCHW"])
def test_a_segment_head_gives_masks(is_end_to_end, axes):
    prototypes = np.zeros((1, 16, 16, 32), F32)
    prototypes[0, :, :, 3] = np.where(np.arange(16) < 8, 1, -1)
    output = build_output(is_end_to_end, 5 * np.eye(32)[3])
    [box] = decode_boxes({"task": "segment", "end2end": is_end_to_end}, prototypes.transpose(axes), output)
    assert (box.corners, box.number) == ((32, 16, 96, 48), 1)
    assert box.mask.shape == (32, 64)
    assert box.mask[:, :32].all()
    assert not box.mask[:, 32:].any()


@pytest.mark.parametrize("is_end_to_end", [False, True])
def test_an_obb_head_gives_rotated_boxes(is_end_to_end):
    """The first two boxes cross at right angles. The third nearly equals the first."""
    scores_and_angles = [(0.9, np.pi / 4), (0.8, -np.pi / 4), (0.7, np.pi / 4 + 0.02)]
    size = (32 * 2**0.5, 4 * 2**0.5)
    if is_end_to_end:
        output = pad_rows([[32, 32, *size, score, 1, angle] for score, angle in scores_and_angles[:2]], 20)
    else:
        rows = [[32, 32, *size, 0, score, angle] for score, angle in scores_and_angles]
        output = pad_rows(rows, CELL_COUNT).swapaxes(1, 2)
    boxes = decode_boxes({"task": "obb", "end2end": is_end_to_end}, output)
    assert [(box.number, round(box.score, 2)) for box in boxes] == [(1, 0.9), (1, 0.8)]
    np.testing.assert_allclose(boxes[0].polygon, [[36, -4], [100, 60], [92, 68], [28, 4]], atol=1e-4)
    np.testing.assert_allclose(boxes[0].corners, [28, 0, 100, 64], atol=1e-4)
