"""Tests the programs in examples/, and the seeded MobileNet that the benchmarks use."""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path

import neonlite
import numpy as np
import pytest
import soundfile
from neonlite.cli.mobilenet import build_mobilenet_v2
from neonlite.graph.tensor import F32, I8, I32, U8
from PIL import Image
from support.commands import run_command
from support.harness import (
    create_delegated_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.markers import requires_litert
from support.models import build_ssd, build_three_partitions
from support.net import Net
from support.transformer import VOCABULARY_SIZE, Transformer

ROOT = Path(__file__).parents[2]
IDENTITY_BATCH_NORM = {"running_mean": 0.0, "running_var": 1.0, "bias": 0.0}


def run_example(name, *arguments):
    return run_command(sys.executable, ROOT / "examples" / f"{name}.py", *arguments)


def test_detect_draws_the_boxes(save_model, tmp_path):
    Image.new("RGB", (400, 200), "lime").save(tmp_path / "image.png")
    result = run_example("detect", save_model(build_ssd()), tmp_path / "image.png", tmp_path / "boxes.png")
    assert result.stdout == "class 1 1.00\n", result.stderr
    assert Image.open(tmp_path / "boxes.png").getchannel("R").getbbox() == (150, 50, 251, 151)


MOCK_PICAMERA2 = """
import contextlib, mmap, numpy as np

class Picamera2(contextlib.AbstractContextManager):
    def create_preview_configuration(self, main):
        return {"main": main | {"stride": main["size"][0] + 64}}

    def configure(self, configuration):
        self.camera_configuration = lambda: configuration

    def start(self):
        main = self.camera_configuration()["main"]
        assert main["format"] == "YUV420"
        self.shape = (main["size"][1] * 3 // 2, main["stride"])
        self.memory = mmap.mmap(-1, self.shape[0] * self.shape[1])
        self.colors = [(29, 255, 107), (150, 44, 21)]  # Blue and green, in YUV.

    @contextlib.contextmanager
    def captured_request(self):
        chroma_size = len(self.memory) // 6
        self.memory[:] = np.repeat(np.uint8(self.colors.pop()), [4 * chroma_size, chroma_size, chroma_size]).tobytes()
        yield self
        self.memory[:] = bytes(len(self.memory))

    def __exit__(self, *_):
        self.memory.close()  # This raises BufferError if the example still references the buffer.

class MappedArray(contextlib.AbstractContextManager):
    def __init__(self, request, stream, reshape=True, write=True):
        self.array = np.frombuffer(request.memory, np.uint8).reshape(request.shape)

    def __exit__(self, *_):
        del self.array
"""


def test_picamera2_detect_processes_each_frame(save_model, tmp_path, monkeypatch):
    (tmp_path / "picamera2.py").write_text(MOCK_PICAMERA2)
    (tmp_path / "labels.json").write_text('["red", "green", "blue"]')
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    flags = ["--frames=2", "--labels", tmp_path / "labels.json"]
    result = run_example("picamera2_detect", save_model(build_ssd()), *flags)
    expected = ["frame 0: green 1.00 at [480, 180, 800, 540]", "frame 1: blue 0.99 at [480, 180, 800, 540]"]
    assert (result.returncode, result.stdout.splitlines()) == (0, expected), result.stderr


def test_camera_loop_classifies_imported_frames(save_model):
    net = Net(U8)
    net.finish(net.add_op("MEAN", [net.add_random_input(1, 8, 8, 3), net.add_ints([1, 2])], "Reducer"))
    result = run_example("camera_loop", save_model(net))
    assert [line[-1] for line in result.stdout.splitlines()] == list("012012"), result.stderr


def test_layer_support_lists_the_unsupported_nodes(save_model):
    result = run_example("layer_support", save_model(build_three_partitions()))
    assert result.returncode == 1 and result.stdout.count("MUL") == 2 and "6 of 8" in result.stdout


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
def test_the_seeded_mobilenet_responds_to_its_input(dtype):
    interpreter = create_delegated_interpreter(build_mobilenet_v2(dtype, size=32))
    first, second = (
        run_inference(interpreter, generate_random_inputs(interpreter, seed))[0].astype(float) for seed in (1, 2)
    )
    assert np.std(first - second) > 0.1 * np.std(first) > 0


def test_classify_ranks_the_labels_of_an_image(save_model, tmp_path):
    net = Net()
    channel_means = net.add_op("MEAN", [net.add_random_input(1, 8, 8, 3), net.add_ints([1, 2])], "Reducer")
    model_path = save_model(net.finish(net.add_op("SOFTMAX", [channel_means], "Softmax", beta=1.0)))
    (tmp_path / "labels.txt").write_bytes("\ufeffred\r\ngreen\r\nblue\r\n".encode())
    Image.new("RGBA", (40, 30), (250, 10, 90, 255)).save(tmp_path / "image.png")
    result = run_example("classify", model_path, tmp_path / "image.png", "--labels", tmp_path / "labels.txt")
    assert result.stdout.split()[1::2] == ["red", "blue", "green"], result.stderr


def test_shared_frames_reads_frames_from_shared_memory():
    result = run_example("shared_frames")
    assert result.stdout.splitlines()[-1] == "frame 5: mean colour [200, 100, 55]", result.stderr
    assert not result.stderr


def generate_mobilenet_weights(random):
    """Return random weights with the names and shapes of the pretrained ones, which would need a download."""
    weights = {}

    def add_layer(name, norm_name, *shape):
        weights[f"{name}.weight"] = random.standard_normal(shape, F32) * (2 / np.prod(shape[1:])) ** 0.5
        weights.setdefault(f"{norm_name}.weight", np.ones(shape[0]))
        for parameter, value in IDENTITY_BATCH_NORM.items():
            weights[f"{norm_name}.{parameter}"] = np.full(shape[0], value)

    channels = 16
    add_layer("conv_stem", "bn1", 32, 3, 3, 3)
    add_layer("blocks.0.0.conv_dw", "blocks.0.0.bn1", 32, 1, 3, 3)
    add_layer("blocks.0.0.conv_pw", "blocks.0.0.bn2", channels, 32, 1, 1)
    stages = [(24, 2), (32, 3), (64, 4), (96, 3), (160, 3), (320, 1)]
    for stage_index, (output_channels, block_count) in enumerate(stages, 1):
        for block_index in range(block_count):
            block = f"blocks.{stage_index}.{block_index}"
            add_layer(f"{block}.conv_pw", f"{block}.bn1", 6 * channels, channels, 1, 1)
            add_layer(f"{block}.conv_dw", f"{block}.bn2", 6 * channels, 1, 3, 3)
            add_layer(f"{block}.conv_pwl", f"{block}.bn3", output_channels, 6 * channels, 1, 1)
            channels = output_channels
    add_layer("conv_head", "bn2", 1280, 320, 1, 1)
    add_layer("classifier", "classifier", 1000, 1280)
    return weights


def test_mobilenet_graph_needs_at_most_ten_percent_more_memory_than_its_live_tensors():
    random = np.random.default_rng(0)
    weights = generate_mobilenet_weights(random)
    graph = runpy.run_path(str(ROOT / "examples" / "mobilenet_graph.py"))["build_mobilenet_v2"](weights)
    network = graph.finalize()
    [scores] = network(random.standard_normal((1, 224, 224, 3), F32))
    assert scores.shape == (1, 1000) and scores.sum() == pytest.approx(1) and scores.max() > 2 * scores.min()
    peak_live_bytes = 4 * 96 * (112**2 + 56**2)  # The input and output of the first strided depthwise layer.
    assert network.working_bytes < 1.1 * peak_live_bytes


def test_host_notices_are_hidden_and_errors_are_not(save_model):
    program = """if True:
        import os, sys
        from ai_edge_litert.interpreter import Interpreter
        from host_log import hide_host_notices

        with hide_host_notices():
            Interpreter(sys.argv[1]).allocate_tensors()
            os.write(2, b"ERROR: from the host\\n")
            sys.exit("from Python")
    """
    result = run_command(sys.executable, "-c", program, save_model(build_three_partitions()), cwd=ROOT / "examples")
    assert result.stderr.splitlines() == ["ERROR: from the host", "from Python"]


def test_classify_prints_no_notice_for_a_partly_delegated_model(save_model, tmp_path):
    net = Net()
    means = net.add_op("MEAN", [net.add_random_input(1, 8, 8, 3), net.add_ints([1, 2])], "Reducer")
    model_path = save_model(net.finish(net.add_op("MUL", [means, means], "Mul", fusedActivationFunction=4)))
    Image.new("RGB", (8, 8)).save(tmp_path / "image.png")
    assert "1 of 2" in run_example("layer_support", model_path).stdout
    result = run_example("classify", model_path, tmp_path / "image.png")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture
def import_example(monkeypatch):
    """Return a function that imports an example. Every node of the models that it loads must be delegated."""
    delegates, create_delegate = [], neonlite.Delegate

    def record_delegate():
        delegates.append(create_delegate())
        return delegates[-1]

    monkeypatch.setattr(neonlite, "Delegate", record_delegate)
    monkeypatch.syspath_prepend(ROOT / "examples")
    yield importlib.import_module
    assert all(node.delegated for delegate in delegates for node in delegate.report().nodes)


def save_signatures(path, lengths, add_graph):
    """Save a model with a signature for each of `lengths`. `add_graph(net, length)` returns its inputs and outputs."""
    net = Transformer()
    for index, length in enumerate(lengths):
        if index:
            net.start_subgraph()
        net.add_signature(f"length_{length}", *add_graph(net, length))
    path.write_bytes(net.to_bytes())


def add_lookup(net, table, indices):
    return net.add_op("GATHER", [net.add_constant(np.float32(table)), indices], "Gather")


def save_tokenizer(directory, special_tokens, encloses_text=False):
    """Save a tokenizer in which token N is the word `wN`, with `special_tokens` last.

    If `encloses_text` is set, it puts the two special tokens around each text.
    """
    tokenizers = pytest.importorskip("tokenizers")
    words = [f"w{token}" for token in range(VOCABULARY_SIZE - len(special_tokens))] + special_tokens
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special_tokens)
    if encloses_text:
        first, last = ({"ids": [vocabulary[word]]} for word in special_tokens)
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing([first, {"seq": "A"}, last])
    tokenizer.save(str(directory / "tokenizer.json"))


WHISPER_TOKENS = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", "en", "transcribe", "notimestamps")]
TONE_HERTZ = {"w5": 440, "w27": 3000}  # The bands whose centres are 441 and 2,984 Hz.


def save_mock_whisper(directory, frame_counts, short_window_gain=1000, silence_level=1):
    """Save a model that emits the index of the loudest mel band, and return the paths that transcribe.py takes.

    The full window emits `w27` for any audio if there are short ones, which shows which window ran. Like Whisper, the
    decoder repeats itself unless the last of the encoder's positions has a value.
    """
    end_token = VOCABULARY_SIZE - len(WHISPER_TOKENS)
    position_count = max(frame_counts) // 100

    def add_encoder(net, frame_count):
        mel = net.add_random_input(1, VOCABULARY_SIZE, frame_count)
        bands = net.add_op("REDUCE_MAX", [mel, net.add_ints([2])], "Reducer")
        gains = np.full((1, 1, frame_count // 100, VOCABULARY_SIZE), 1000, F32)
        if frame_count < max(frame_counts):
            gains[...] = short_window_gain
        elif len(frame_counts) > 1:
            gains[..., np.arange(VOCABULARY_SIZE) != 27] = 0
        levels = net.add_sum(bands, net.add_scalar(2))
        return {"mel": mel}, {"cross_k_0": net.add_product(levels, net.add_constant(gains))}

    def add_decoder(net, cache_length):
        inputs = {
            "tokens": net.add_input((1, 1), I32),
            "input_pos": net.add_input((1,), I32),
            "mask": net.add_random_input(1, 1, 1, cache_length),
            "cross_k_0": net.add_random_input(1, 1, position_count, VOCABULARY_SIZE),
        }
        first, last = (
            net.add_op("GATHER", [inputs["cross_k_0"], net.add_ints([index])], "Gather", axis=2)
            for index in (0, position_count - 1)
        )
        # After any token other than a special one, the end token gets a large bias.
        bias_table = np.zeros((VOCABULARY_SIZE, VOCABULARY_SIZE))
        bias_table[:end_token, end_token] = 1e5
        last_value = net.add_op("REDUCE_MAX", [last, net.add_ints([3])], "Reducer")
        bias = net.add_product(add_lookup(net, bias_table, inputs["tokens"]), last_value)
        return inputs, {"logits": net.add_sum(first, bias)}

    save_tokenizer(directory, WHISPER_TOKENS)
    save_signatures(directory / "encoder.tflite", frame_counts, add_encoder)
    save_signatures(directory / "decoder.tflite", [8], add_decoder)
    if len(frame_counts) > 1:
        silence = np.full((1, 1, position_count, VOCABULARY_SIZE), silence_level, np.float16)
        np.savez(directory / "silence.npz", cross_k_0=silence)
    return [directory / name for name in ("encoder.tflite", "decoder.tflite", "tokenizer.json")]


def generate_tone(word, seconds, rate):
    return np.sin(2 * np.pi * TONE_HERTZ[word] * np.arange(round(seconds * rate)) / rate) / 2


@requires_litert
def test_transcribe_decodes_each_audio_segment(tmp_path):
    paths = save_mock_whisper(tmp_path, [100])
    tones = np.concatenate([generate_tone(word, 1, 44100) for word in TONE_HERTZ])
    soundfile.write(tmp_path / "audio.flac", np.stack([tones, tones], axis=1), 44100)
    result = run_example("transcribe", *paths, tmp_path / "audio.flac")
    assert (result.stdout.split(), result.stderr) == (["w5", "w27"], "")

    result = run_example("transcribe", *paths, tmp_path / "tokenizer.json")
    assert result.returncode == 2 and "cannot be read as audio" in result.stderr


@requires_litert
@pytest.mark.parametrize(
    ("seconds", "settings", "expected"),
    [
        pytest.param(1, {}, "w5", id="short window"),
        pytest.param(1.1, {}, "w27", id="no margin"),
        pytest.param(1, {"short_window_gain": 0.1}, "w27", id="improbable token"),
        pytest.param(1, {"silence_level": 0}, "w27", id="repetition"),
    ],
)
def test_transcribe_uses_a_short_window_only_if_it_is_reliable(seconds, settings, expected, import_example, tmp_path):
    paths = save_mock_whisper(tmp_path, [200, 400], **settings)
    transcriber = import_example("transcribe").Transcriber(*paths, "en", 1)
    assert transcriber.transcribe_audio(generate_tone("w5", seconds, 16000)) == expected


def save_mock_embedder(directory):
    """Save a model whose embedding is the normalized count of each word but the special ones."""

    def add_embedder(net, length):
        inputs = {"tokens": net.add_input((1, length), I32), "mask": net.add_random_input(1, length)}
        vectors = add_lookup(net, np.eye(VOCABULARY_SIZE, VOCABULARY_SIZE - 2), inputs["tokens"])
        counts = net.add_matmul(net.add_reshape(inputs["mask"], 1, 1, length), vectors)
        return inputs, {"embedding": net.add_op("L2_NORMALIZATION", [net.add_reshape(counts, 1, -1)], "L2Norm")}

    save_tokenizer(directory, ["[CLS]", "[SEP]"], encloses_text=True)
    save_signatures(directory / "model.tflite", [4, 8], add_embedder)


@requires_litert
def test_search_ranks_lines_by_their_best_chunk(import_example, tmp_path, capsys):
    save_mock_embedder(tmp_path)
    long_line = "w5 " * 12 + "w1 w1 w1 w1 w1 w1"
    (tmp_path / "notes.txt").write_text(f"\ufeffw1 w2\r\n\r\nw3 größe 世界\r\n{long_line}\r\n", "utf-8")
    import_example("search").search_file(tmp_path, tmp_path / "notes.txt", ["w1", "été"], 2, 1)
    expected = [f"1.000  {long_line}", "0.707  w1 w2", "", "0.894  w3 größe 世界", "0.000  w1 w2", ""]
    assert capsys.readouterr().out.splitlines() == expected


@requires_litert
def test_search_reads_queries_from_standard_input_and_rejects_empty_text(tmp_path):
    save_mock_embedder(tmp_path)
    command = [sys.executable, ROOT / "examples" / "search.py", tmp_path, tmp_path / "notes.txt", "--results=1"]
    (tmp_path / "notes.txt").write_text("w1\nw2\n")
    result = run_command(*command, input="w2\n\nw1\n")
    assert (result.stdout, result.stderr) == ("1.000  w2\n\n1.000  w1\n\n", "")

    result = run_command(*command[:-1], "w1\udcff")
    assert result.returncode == 2 and "can't decode byte 0xff" in result.stderr

    (tmp_path / "notes.txt").write_text("größe", "cp1252")
    result = run_command(*command, input="w1")
    assert result.returncode == 2 and "notes.txt must be saved as UTF-8" in result.stderr

    (tmp_path / "notes.txt").write_text(" \n")
    result = run_command(*command, input="w1")
    assert result.returncode == 2 and "has no text" in result.stderr


FRAMES_PER_ID, HOP_LENGTH, RECEPTIVE_RADIUS = 5, 2, 48


def save_mock_voice(directory):
    """Save a voice whose latent is the phoneme's id / 256, and whose audio is the moving average of the latents."""
    phoneme_ids = pytest.importorskip("piper_tts.phoneme_ids")
    config = {
        "audio": {"sample_rate": 8000},
        "espeak": {"voice": "en"},
        "inference": {"noise_scale": 0},
        "hop_length": HOP_LENGTH,
        "num_symbols": 256,
        "num_speakers": 1,
        "phoneme_id_map": phoneme_ids.DEFAULT_PHONEME_ID_MAP,
    }
    (directory / "config.json").write_text(json.dumps(config))

    def add_encoder(net, length):
        ids, mask = net.add_input((1, length), I32), net.add_random_input(1, length)
        means = net.add_reshape(add_lookup(net, np.arange(256) / 256, ids), 1, 1, length)
        durations = net.add_product(mask, net.add_scalar(FRAMES_PER_ID - 0.5))
        outputs = {"durations": durations, "means": means, "deviations": net.add_sum(means, means)}
        return {"ids": ids, "noise": net.add_random_input(1, 2, length), "mask": mask}, outputs

    def add_decoder(net, length):
        inputs = {"latents": net.add_random_input(1, 1, length), "mask": net.add_random_input(1, length)}
        distances = np.subtract.outer(np.arange(length), np.arange(length).repeat(HOP_LENGTH))
        weights = np.float32((abs(distances) <= RECEPTIVE_RADIUS) / (2 * RECEPTIVE_RADIUS + 1))
        audio = net.add_matmul(net.add_reshape(inputs["latents"], 1, length), net.add_constant(weights))
        return inputs, {"audio": audio}

    save_signatures(directory / "encoder.tflite", [32, 64], add_encoder)
    save_signatures(directory / "decoder.tflite", [64, 128], add_decoder)


@requires_litert
def test_speak_joins_windows_without_a_seam_and_splits_long_sentences(import_example, tmp_path):
    save_mock_voice(tmp_path)
    synthesizer = import_example("speak").Synthesizer(tmp_path, 1, 0)
    text = "The naïve café is open."
    [phonemes] = synthesizer.phonemizer.phonemize(text)
    latents = np.repeat(synthesizer.phonemizer.phonemes_to_ids(phonemes), FRAMES_PER_ID) / 256
    expected = np.convolve(latents, np.full(2 * RECEPTIVE_RADIUS + 1, 1 / (2 * RECEPTIVE_RADIUS + 1)), "same")
    chunks = list(synthesizer.synthesize_text(text))
    assert len(chunks) > 2
    np.testing.assert_allclose(np.concatenate(chunks), expected.repeat(HOP_LENGTH), atol=1e-6)

    [phoneme_id] = synthesizer.config.phoneme_id_map["a"]
    parts = synthesizer.split_sentence(list("aaaaaaa " * 20 + "a" * 100))
    counts = [part.count(phoneme_id) for part in parts]
    assert max(map(len, parts)) <= 64 and sum(counts) == 240
    assert all(count % 7 == 0 for count in counts[:-4])  # Only the last word is too long to stay whole.


@requires_litert
def test_speak_writes_a_file_unless_the_text_is_empty(tmp_path):
    save_mock_voice(tmp_path)
    result = run_example("speak", tmp_path, tmp_path / "speech.wav", "Hello. Goodbye.")
    assert (result.returncode, result.stderr) == (0, "")
    audio, rate = soundfile.read(tmp_path / "speech.wav")
    assert rate == 8000 and audio.min() > 0

    result = run_example("speak", tmp_path, tmp_path / "speech.wav", " ")
    assert result.returncode == 2 and "nothing to pronounce" in result.stderr
    assert soundfile.info(tmp_path / "speech.wav").frames == len(audio)
