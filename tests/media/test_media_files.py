"""Tests that image, audio and array files are read completely, or else that a message gives the reason."""

import io

import numpy as np
import pytest
import soundfile
from neonlite.cli.inputs import MAX_SAMPLES_PER_FILE, PreprocessingFlags, iter_samples, read_samples
from neonlite.cli.model import Model
from neonlite.graph.tensor import F32
from neonlite.media.image_files import read_frames
from neonlite.media.pictures import read_picture
from PIL import Image
from support.net import Net

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


@pytest.fixture
def create_model(save_model):
    """Return a function that creates a `Model` with one input and one output for each of its shape arguments."""

    def create(*shapes):
        net = Net()
        outputs = [net.add_op("NEG", [net.add_random_input(*shape)]) for shape in shapes]
        return Model(save_model(net.finish(*outputs)))

    return create


def encode_jpeg(colour, size=(32, 16), **options):
    contents = io.BytesIO()
    Image.new("RGB", size, colour).save(contents, "JPEG", **options)
    return contents.getvalue()


def read_colours(path):
    return [frame.convert("RGB").getpixel((0, 0)) for frame in read_frames(path)]


@pytest.mark.parametrize("suffix", ["gif", "png", "tiff"])
def test_every_frame_of_an_animation_is_read(tmp_path, suffix):
    first, *others = (Image.new("RGB", (8, 8), colour) for colour in COLOURS)
    path = tmp_path / f"clip.{suffix}"
    first.save(path, save_all=True, append_images=others)
    assert read_colours(path) == COLOURS
    with pytest.raises(ValueError, match="several frames"):
        read_picture(path)


@pytest.mark.parametrize(("name", "separator"), [("a.mjpeg", b""), ("a.mjpg", b"\r\n--frame\r\n\r\n"), ("a.jpg", b"")])
def test_every_frame_of_an_mjpeg_stream_is_read(tmp_path, name, separator):
    thumbnail = encode_jpeg("white", (8, 8))
    contents = b"".join(separator + encode_jpeg(colour, comment=thumbnail) for colour in COLOURS)
    path = tmp_path / name
    path.write_bytes(contents)
    np.testing.assert_allclose(read_colours(path), COLOURS, atol=2)
    path.write_bytes(contents[:-20])
    with pytest.raises(ValueError, match="frame 2 of"):
        read_colours(path)


def test_a_gain_map_after_a_photo_is_not_a_frame(tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(encode_jpeg("white") + encode_jpeg("black", (8, 4)))
    assert read_colours(path) == [(255, 255, 255)]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_are_white(tmp_path, create_model, mode):
    options = {"transparency": 0} if mode == "P" else {}
    Image.new(mode, (4, 4)).save(tmp_path / "a.png", **options)
    [feeds] = read_samples(create_model((1, 4, 4, 3)), [tmp_path / "a.png"], PreprocessingFlags())
    np.testing.assert_allclose([*feeds.values()], 1)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("a.heic", (1, 4, 4, 3), "HEIC.*convert"),
        ("a.MOV", (1, 4, 4, 3), "MOV video.*convert"),
        ("a.jpg", (1, 4, 4, 3), "no supported image format; convert"),
        ("a.m4a", (1, 100), "M4A.*convert"),
        ("a.raw", (1, 100), "cannot be read as audio"),
    ],
)
def test_unsupported_format_is_rejected_with_a_conversion_hint(tmp_path, create_model, name, shape, message):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypmif1" + bytes(100))
    with pytest.raises(ValueError, match=message):
        read_samples(create_model(shape), [tmp_path / name], PreprocessingFlags())


def test_a_float_image_is_rejected(tmp_path):
    Image.new("F", (4, 4), 0.5).save(tmp_path / "a.tiff")
    with pytest.raises(ValueError, match="no defined range"):
        read_picture(tmp_path / "a.tiff")


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au"])
def test_truncated_audio_is_reported(tmp_path, create_model, caplog, suffix):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, np.zeros(3200), 16000)
    model = create_model((1, 1600))
    assert len(read_samples(model, [path], PreprocessingFlags())) == 2
    assert "header declares" not in caplog.text
    path.write_bytes(path.read_bytes()[:-3200])
    assert len(read_samples(model, [path], PreprocessingFlags())) == 1
    assert "ends after 0.10 s" in caplog.text


def test_the_sample_limit_is_reported(tmp_path, create_model, capsys):
    path = tmp_path / "a.wav"
    soundfile.write(path, np.zeros(100 * MAX_SAMPLES_PER_FILE + 1), 16000)
    assert len(read_samples(create_model((1, 100)), [path], PreprocessingFlags())) == MAX_SAMPLES_PER_FILE
    assert f"only the first {MAX_SAMPLES_PER_FILE} windows" in capsys.readouterr().err


def test_recordings_of_different_lengths_are_rejected(tmp_path, create_model):
    paths = [tmp_path / "short.wav", tmp_path / "long.wav"]
    for path, length in zip(paths, (100, 300)):
        soundfile.write(path, np.zeros(length), 16000)
    with pytest.raises(ValueError, match="differ in length"):
        list(iter_samples(create_model((1, 100), (1, 100)), paths, PreprocessingFlags()))


def test_arrays_appended_to_one_npy_file_fill_successive_inputs(tmp_path, create_model):
    path = tmp_path / "a.npy"
    with path.open("wb") as file:
        for value in (1, 2):
            np.save(file, np.full(3, value, F32))
    [feeds] = read_samples(create_model((3,), (3,)), [path], PreprocessingFlags())
    assert [values[0] for values in feeds.values()] == [1, 2]
    with pytest.raises(ValueError, match="one too many"):
        read_samples(create_model((3,)), [path], PreprocessingFlags())
