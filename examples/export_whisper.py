"""Converts Whisper for transcribe.py, with int8 weights. It needs litert-torch: see docs/transformers.md.

python examples/export_whisper.py openai/whisper-tiny DIRECTORY
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import torch
from conversion import export_model
from huggingface_hub import hf_hub_download
from litert_torch.generative.custom_ops.dynamic_update_slice import dynamic_update_slice
from transformers import WhisperForConditionalGeneration

CACHE_LENGTH = 224
"""Whisper makes at most this many tokens of half a minute."""

WINDOW_SECONDS = (5, 10, 30)
"""The encoder has one signature for each of these lengths of audio."""

SILENCE_LEVEL = -0.6
"""A typical value of the padding in the log-mel spectrogram of speech, which is 2 below its maximum."""


class WhisperModule(torch.nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.whisper, self.layers = whisper, whisper.model.decoder.layers

    def split_heads(self, x):
        return x.unflatten(-1, (self.whisper.config.decoder_attention_heads, -1)).transpose(1, 2)


class Encoder(WhisperModule):
    """The encoder, followed by the projections to the keys and values that each decoder layer attends to."""

    def forward(self, mel):
        encoder, gelu = self.whisper.model.encoder, torch.nn.functional.gelu  # Its own `forward` takes only 30 seconds.
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(mel)))).transpose(1, 2)
        hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
        for layer in encoder.layers:
            hidden = layer(hidden, None)
        hidden = encoder.layer_norm(hidden)
        return {
            f"cross_{kind}_{index}": self.split_heads(getattr(layer.encoder_attn, f"{kind}_proj")(hidden))
            for index, layer in enumerate(self.layers)
            for kind in "kv"
        }


class Decoder(WhisperModule):
    """The decoder, for one token."""

    def apply_attention(self, attention, x, keys_and_values, mask=None):
        heads = torch.nn.functional.scaled_dot_product_attention(
            self.split_heads(attention.q_proj(x)), *keys_and_values, mask
        )
        return attention.out_proj(heads.transpose(1, 2).flatten(2))

    def forward(self, tokens, input_pos, mask, **caches):
        decoder, updated = self.whisper.model.decoder, {}
        x = decoder.embed_tokens(tokens) + torch.nn.functional.embedding(input_pos, decoder.embed_positions.weight)
        start_indices = [input_pos[0] * (axis == 2) for axis in range(4)]
        for index, layer in enumerate(self.layers):
            normalized, names = layer.self_attn_layer_norm(x), [f"kv_cache_{kind}_{index}" for kind in "kv"]
            for name, project in zip(names, (layer.self_attn.k_proj, layer.self_attn.v_proj)):
                updated[name] = dynamic_update_slice(caches[name], self.split_heads(project(normalized)), start_indices)
            x = x + self.apply_attention(layer.self_attn, normalized, map(updated.get, names), mask)
            encoder_caches = [caches[f"cross_{kind}_{index}"] for kind in "kv"]
            x = x + self.apply_attention(layer.encoder_attn, layer.encoder_attn_layer_norm(x), encoder_caches)
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return updated | {"logits": self.whisper.proj_out(decoder.layer_norm(x))}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="on the Hugging Face hub")
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    whisper = WhisperForConditionalGeneration.from_pretrained(arguments.name).eval()
    signatures = {
        f"seconds_{seconds}": {"mel": torch.full((1, whisper.config.num_mel_bins, 100 * seconds), SILENCE_LEVEL)}
        for seconds in WINDOW_SECONDS
    }
    export_model(Encoder(whisper), signatures, arguments.directory / "encoder.tflite")

    with torch.no_grad():
        inputs = {name: value.contiguous() for name, value in Encoder(whisper)(**signatures["seconds_30"]).items()}
    np.savez(arguments.directory / "silence.npz", **{name: value.half().numpy() for name, value in inputs.items()})
    inputs |= {name.replace("cross", "kv_cache"): x[:, :, :CACHE_LENGTH].contiguous() for name, x in inputs.items()}
    inputs |= {"tokens": torch.zeros(1, 1, dtype=torch.int32), "input_pos": torch.zeros(1, dtype=torch.int32)}
    inputs["mask"] = torch.zeros(1, 1, 1, CACHE_LENGTH)
    export_model(Decoder(whisper), {"serving_default": inputs}, arguments.directory / "decoder.tflite")
    shutil.copyfile(hf_hub_download(arguments.name, "tokenizer.json"), arguments.directory / "tokenizer.json")


main()
