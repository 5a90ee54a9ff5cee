"""Converts a Piper voice for speak.py. It needs litert-torch: see docs/transformers.md.

python examples/export_piper.py en_US-ljspeech-medium DIRECTORY
"""

import argparse
import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import onnx
import torch
from conversion import export_model
from huggingface_hub import hf_hub_download
from piper_tts.train.vits import models, modules, transforms
from piper_tts.train.vits.config import ModelAudioConfig

PHONEME_ID_COUNTS, FRAME_COUNTS = (64, 128, 256, 512), (128, 256, 512)
"""The encoder and the decoder have one signature for each of these lengths."""

CHANNEL_COUNT = 192


class Encoder(torch.nn.Module):
    """Returns each phoneme's duration in frames, and the distribution of its latent vectors."""

    def __init__(self, voice):
        super().__init__()
        self.text_encoder, self.duration_predictor = voice.enc_p, voice.dp

    def forward(self, ids, noise, mask):
        hidden, means, log_deviations, mask = self.text_encoder(ids, mask.sum(1))
        with mock.patch("torch.randn", lambda *_: noise):  # As an input, it makes the model deterministic.
            durations = self.duration_predictor(hidden, mask, reverse=True).exp()
        return {"durations": durations[:, 0], "means": means, "deviations": log_deviations.exp()}


class Decoder(torch.nn.Module):
    def __init__(self, voice):
        super().__init__()
        self.flow, self.vocoder = voice.flow, voice.dec

    def forward(self, latents, mask):
        mask = mask[:, None]
        return {"audio": self.vocoder(self.flow(latents, mask, reverse=True) * mask)[:, 0]}


def invert_spline(y, widths, heights, slopes, tail_bound, **_):
    """Invert a rational quadratic spline (Durkan et al., 2019). Piper's own code has data-dependent shapes."""

    def compute_knots(logits):
        sizes = transforms.DEFAULT_MIN_BIN_WIDTH + (
            1 - transforms.DEFAULT_MIN_BIN_WIDTH * logits.shape[-1]
        ) * logits.softmax(-1)
        return torch.nn.functional.pad(sizes.cumsum(-1), (1, 0)) * 2 * tail_bound - tail_bound

    x_knots, y_knots = compute_knots(widths), compute_knots(heights)
    slopes = torch.nn.functional.softplus(slopes) + transforms.DEFAULT_MIN_DERIVATIVE
    slopes = torch.nn.functional.pad(slopes, (1, 1), value=1)
    widths, heights = x_knots.diff(), y_knots.diff()
    mean_slopes = heights / widths
    # Each bin contributes none of its width if it lies above y, all of it if below, and else the root of a quadratic.
    fractions = ((y[..., None] - y_knots[..., :-1]) / heights).clamp(0, 1)
    b = slopes[..., :-1] - fractions * (slopes[..., :-1] + slopes[..., 1:] - 2 * mean_slopes)
    discriminants = b * b + 4 * (mean_slopes - b) * mean_slopes * fractions
    roots = 2 * mean_slopes * fractions / (b + discriminants.relu().sqrt())
    x = torch.where(y.abs() < tail_bound, (roots * widths).sum(-1) - tail_bound, y)
    return x, torch.zeros_like(x)


def load_voice(path, config):
    """Return Piper's PyTorch model, with the weights of the ONNX file at `path`."""
    is_high_quality = config["audio"]["quality"] == "high"
    vocoder_config = ModelAudioConfig.high_quality() if is_high_quality else ModelAudioConfig.low_quality()
    voice = models.SynthesizerTrn(
        config["num_symbols"],
        spec_channels=513,
        segment_size=32,
        inter_channels=CHANNEL_COUNT,
        hidden_channels=CHANNEL_COUNT,
        filter_channels=768,
        n_heads=2,
        n_layers=6,
        kernel_size=3,
        p_dropout=0,
        **dataclasses.asdict(vocoder_config),
    )
    del voice.enc_q
    for module in voice.modules():
        if hasattr(module, "weight_g"):
            torch.nn.utils.remove_weight_norm(module)

    graph = onnx.load(path).graph
    weights = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    # The ONNX exporter has renamed the weights that it folded, but a node's name is still its module's path.
    for node in graph.node:
        module_name = ".".join(node.name.split("/")[1:-1])
        if node.op_type == "Conv":
            weights[f"{module_name}.weight"] = weights[node.input[1]]
        elif node.name == "/enc_p/emb/Gather":
            weights[f"{module_name}.weight"] = weights[node.input[0]]
        elif node.name == "/dp/flows.0/Exp":
            weights[f"{module_name}.logs"] = -weights[node.input[0]]
    for name in voice.load_state_dict(weights, strict=False).missing_keys:
        if not name.startswith(("dp.post_", "dp.flows.1.")):  # Only training uses these.
            raise ValueError(f"{path} has no weights for {name}")
    return voice


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("voice", help="LOCALE-NAME-QUALITY, in rhasspy/piper-voices on the Hugging Face hub")
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    language = arguments.voice.partition("_")[0]
    filename = f"{language}/{arguments.voice.replace('-', '/')}/{arguments.voice}.onnx"
    config_path = Path(hf_hub_download("rhasspy/piper-voices", f"{filename}.json"))
    config = json.loads(config_path.read_bytes())
    if config["num_speakers"] > 1 or config["audio"]["quality"] == "x_low":
        parser.error(f"{arguments.voice} must have one speaker, and a quality of low, medium or high")
    voice = load_voice(hf_hub_download("rhasspy/piper-voices", filename), config)

    modules.piecewise_rational_quadratic_transform = invert_spline
    signatures = {
        f"ids_{count}": {
            "ids": torch.zeros(1, count, dtype=torch.int32),
            "noise": torch.zeros(1, 2, count),
            "mask": torch.ones(1, count),
        }
        for count in PHONEME_ID_COUNTS
    }
    export_model(Encoder(voice), signatures, arguments.directory / "encoder.tflite", quantize=False)
    signatures = {
        f"frames_{count}": {"latents": torch.zeros(1, CHANNEL_COUNT, count), "mask": torch.ones(1, count)}
        for count in FRAME_COUNTS
    }
    export_model(Decoder(voice), signatures, arguments.directory / "decoder.tflite", quantize=False)
    shutil.copyfile(config_path, arguments.directory / "config.json")


main()
