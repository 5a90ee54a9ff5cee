"""Tests `neonlite run` on images, audio, video and task bundles."""

import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from neonlite.graph.tensor import F32
from PIL import Image
from support.commands import get_error_message, run_json_command, run_neonlite
from support.metadata import append_zip_archive, serialize_with_metadata
from support.models import build_small_network, build_ssd
from support.net import Net

RGB_LABELS = "red\ngreen\nblue"


def build_channel_mean():
    """Return a classifier whose three scores are the means of its input's channels."""
    net = Net()
    return net.finish(net.add_op("MEAN", [net.add_random_input(1, 4, 4, 3), net.add_ints([1, 2])], "Reducer"))


def write_file(path, contents):
    path.write_bytes(contents)
    return path


def write_image(path, color):
    Image.new("RGB", (400, 200), color).save(path)
    return path


def get_top_class(report):
    """Return the label and the score of the highest-scoring class in the JSON `report`."""
    [output] = report["outputs"].values()
    return output["top"][0]["label"], output["top"][0]["score"]


def test_metadata_provides_the_normalization_and_the_labels(save_model, tmp_path):
    model_path = save_model(serialize_with_metadata(build_channel_mean(), [0], [255], labels=RGB_LABELS))
    image_path = write_image(tmp_path / "a.png", (0, 51, 0))
    assert get_top_class(run_json_command("run", model_path, image_path)) == ("green", 0.2)
    assert get_top_class(run_json_command("run", model_path, image_path, "--std=1")) == ("green", 51)
    labels_path = write_file(tmp_path / "names.txt", b"red\ngreen")
    message = get_error_message("run", model_path, image_path, "--labels", labels_path)
    assert "names.txt has 2 labels, but the model has 3 classes" in message


def test_a_directory_of_images_is_processed_despite_a_corrupt_file(save_model, tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for name, color in (("b.JPG", "blue"), ("a.png", "red"), (".hidden.png", "lime")):
        write_image(directory / name, color)
    (directory / "notes.txt").touch()
    model_path = save_model(serialize_with_metadata(build_channel_mean(), labels=RGB_LABELS))
    assert "skipped notes.txt" in run_neonlite("run", model_path, directory).stderr
    runs = run_json_command("run", model_path, directory, directory / ".hidden.png", "-o", tmp_path / "o.npz")["runs"]
    assert [get_top_class(run)[0] for run in runs] == ["red", "blue", "green"]
    assert [array.shape for array in np.load(tmp_path / "o.npz").values()] == [(3, 1, 3)]

    (directory / "aa.jpg").write_bytes(b"truncated")
    result = run_neonlite("run", model_path, directory)
    assert result.returncode == 2 and "aa.jpg cannot be read" in result.stderr and result.stdout.count("output") == 2


def test_ssd_boxes_are_labeled_and_drawn(save_model, tmp_path):
    model_path = save_model(build_ssd())
    labels_path = write_file(tmp_path / "names.txt", b"???\nred\ngreen\nblue")
    image_path = write_image(tmp_path / "a.png", "lime")
    flags = ["--labels", labels_path, "--draw", tmp_path / "boxes.png"]
    [box] = run_json_command("run", model_path, image_path, *flags)["boxes"]
    assert (box["label"], box["box"]) == ("green", [150, 50, 250, 150])
    assert Image.open(tmp_path / "boxes.png").getchannel("R").getbbox() == (150, 50, 251, 151)
    assert "would be overwritten" in get_error_message("run", model_path, image_path, "--draw", image_path)

    np.save(tmp_path / "a.npy", np.full((8, 8, 3), (-1, 1, -1), F32))
    [box] = run_json_command("run", model_path, tmp_path / "a.npy", "--draw", tmp_path / "array.png")["boxes"]
    assert box["box"] == [3, 2, 5, 6] and Image.open(tmp_path / "array.png").getpixel((0, 0)) == (0, 255, 0)

    run_json_command("run", model_path, image_path, image_path, "--draw", tmp_path / "drawn")
    assert len(list((tmp_path / "drawn").iterdir())) == 2


def build_yolo_output(variant):
    """Return the output of a YOLO `variant` for a 64x64 input, which has 84 grid cells.

    There are three identical boxes at the center, of which two have class 0 and one has class 1. The "final" variant
    includes NMS, so it has one box of each class.
    """
    rows = np.zeros({"v5": (252, 7), "X": (84, 7), "final": (300, 6)}.get(variant, (84, 6)), F32)
    class_scores = [[0.9, 0], [0.8, 0], [0, 0.7]]
    if variant == "final":
        rows[:2] = [[0.25, 0.375, 0.75, 0.625, score, class_index] for class_index, score in enumerate((0.9, 0.7))]
    elif variant == "X":
        rows[:3] = [[4 - cell, 4, np.log(4), np.log(2), 1, *scores] for cell, scores in enumerate(class_scores)]
        rows[-1, 0] = -1
    else:
        box = [32, 32, 32, 16] if variant == "v8 in pixels" else [0.5, 0.5, 0.5, 0.25]
        objectness = [1] if variant == "v5" else []
        rows[:3] = [[*box, *objectness, *scores] for scores in class_scores]
    return (rows.T if variant.startswith("v8") else rows)[None]


@pytest.mark.parametrize("variant", ["v8", "v8 in pixels", "v5", "X", "final"])
def test_yolo_boxes_are_mapped_back_through_the_letterbox(save_model, tmp_path, variant):
    net = Net()
    max_pixel = net.add_op("REDUCE_MAX", [net.add_random_input(1, 64, 64, 3), net.add_ints([0, 1, 2, 3])], "Reducer")
    expected_max_pixel = F32.type(255 if variant == "X" else 1)
    constant = net.add_constant(build_yolo_output(variant) / expected_max_pixel)
    model_path = save_model(net.finish(net.add_op("MUL", [constant, max_pixel], "Mul")))
    boxes = run_json_command("run", model_path, write_image(tmp_path / "a.png", "white"))["boxes"]
    assert [(box["index"], box["score"], box["box"]) for box in boxes] == [
        (0, 0.9, [100, 50, 300, 150]),
        (1, 0.7, [100, 50, 300, 150]),
    ]


@pytest.mark.parametrize("name", ["a.aiff", "a.caf", "a.w64", "recording"])
def test_every_window_of_an_audio_file_is_processed_in_any_format(save_model, tmp_path, name):
    net = Net()
    samples = net.add_random_input(1, 8000)
    reductions = [net.add_op(op, [samples, net.add_ints([1])], "Reducer") for op in ("REDUCE_MAX", "MEAN")]
    net.finish(net.add_op("CONCATENATION", reductions, "Concatenation"))
    model_path = save_model(serialize_with_metadata(net, sample_rate=8000))
    levels = [0.125, 0.25, 0.5] * 4
    soundfile.write(tmp_path / name, np.repeat(levels, 8000)[:-4000], 8000, format=None if "." in name else "FLAC")
    windows = run_json_command("run", model_path, tmp_path / name)["windows"]
    assert [get_top_class(window)[1] for window in windows] == levels
    assert [(window["start"], window["end"]) for window in windows[-2:]] == [(10, 11), (11, 11.5)]


def test_each_video_frame_is_processed_and_drawn(save_model, tmp_path):
    frames = [write_image(tmp_path / "a.jpg", color).read_bytes() for color in ("blue", "red", "lime")]
    video_path = write_file(tmp_path / "clip.mjpeg", b"".join(frames))
    runs = run_json_command("run", save_model(build_ssd()), video_path, "--draw", tmp_path / "boxes.png")["runs"]
    assert [(run["frame"], run["boxes"][0]["index"]) for run in runs] == [(0, 2), (1, 0), (2, 1)]
    assert sorted(path.name for path in tmp_path.glob("boxes*")) == [f"boxes.{index}.png" for index in range(3)]


def test_the_channel_order_flag_reorders_the_channels(save_model, tmp_path):
    model_path = save_model(serialize_with_metadata(build_channel_mean(), labels="first\nsecond\nthird"))
    report = run_json_command("run", model_path, write_image(tmp_path / "a.png", "red"), "--channel-order=BGR")
    assert get_top_class(report) == ("third", 1)


def test_models_are_loaded_from_nested_task_bundles(tmp_path):
    classifier = serialize_with_metadata(build_channel_mean(), labels=RGB_LABELS)
    inner_bundle = write_file(tmp_path / "one.task", append_zip_archive(b"\0\0", {"../m.tflite": classifier}))
    members = {"a.tflite": build_small_network().to_bytes(), "b.task": inner_bundle.read_bytes(), "c.txt": "text"}
    outer_bundle = write_file(tmp_path / "two.task", append_zip_archive(b"", members))
    image_path = write_image(tmp_path / "a.png", "blue")

    for model_argument in (inner_bundle, f"{outer_bundle}:m.tflite"):
        assert get_top_class(run_json_command("run", model_argument, image_path)) == ("blue", 1)
    runs = run_json_command("run", outer_bundle, image_path)["runs"]
    assert [run["model"] for run in runs] == ["a.tflite", "m.tflite"]
    assert "holds a.tflite, m.tflite; name one" in get_error_message("check", outer_bundle)
    assert run_json_command("check", f"{outer_bundle}:a.tflite")["delegated_share"] == 1
    message = get_error_message("run", f"{outer_bundle}:m.tflite", image_path, "-o", outer_bundle)
    assert "would be overwritten" in message


@pytest.mark.parametrize("quiet_seconds", [0, 1000])
def test_a_long_compile_shows_progress_on_a_terminal(save_model, quiet_seconds):
    script = f"""
from neonlite.cli import main
from neonlite.runtime import progress
progress.QUIET_SECONDS = {quiet_seconds}
main()
"""
    master_descriptor, slave_descriptor = pty.openpty()
    command = [sys.executable, "-c", script, "check", save_model(build_small_network())]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=slave_descriptor, check=True)
    os.write(slave_descriptor, b".")  # The read would block if the command had written nothing.
    assert (b"neonlite: converting" in os.read(master_descriptor, 4096)) == (quiet_seconds == 0)
    os.close(master_descriptor)
    os.close(slave_descriptor)
