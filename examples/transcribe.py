"""Transcribes an audio file with Whisper, half a minute at a time. docs/transformers.md makes the files.

uv run examples/transcribe.py whisper/encoder.tflite whisper/decoder.tflite whisper/tokenizer.json speech.flac
"""

import argparse
import itertools
import string
from collections.abc import Iterator
from pathlib import Path

import neonlite
import numpy as np
from neonlite.media.audio import read_audio_windows
from signatures import THREAD_COUNT, load_runners
from tokenizers import Tokenizer

RATE, WINDOW, HOP = 16000, 400, 160

MARGIN_FRAMES = 100
"""A short window must have room for this much silence after the audio."""

MIN_PROBABILITY = 0.5
"""A short window's transcript is rejected at the first token that is less probable than this."""


def compute_mel_filters(bands):
    """Return Slaney's mel filters: equal-area triangles on a scale that is linear to 1 kHz, then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = (np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(bands))
    return np.array(list(triangles))


def compute_log_mel(audio, bands, frames):
    padded = np.pad(np.pad(audio, (0, frames * HOP - len(audio))), WINDOW // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:frames] * np.hanning(WINDOW + 1)[:-1]
    levels = np.log10(np.maximum(compute_mel_filters(bands) @ np.abs(np.fft.rfft(windows)).T ** 2, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)[None]


class Transcriber:
    def __init__(self, encoder: Path, decoder: Path, tokenizer: Path, language: str, thread_count: int) -> None:
        self.tokenizer = Tokenizer.from_str(tokenizer.read_text("utf-8")).compile()
        names = ("startoftranscript", language, "transcribe", "notimestamps", "endoftext")
        *self.prompt, self.end_token = (self.tokenizer.token_to_id(f"<|{name}|>") for name in names)
        if None in self.prompt:
            raise ValueError(f"the tokenizer has no language '{language}'")
        self.silence_path = encoder.with_name("silence.npz")
        self.encoders = load_runners(encoder, "mel", thread_count)
        [(self.cache_length, self.decoder)] = load_runners(decoder, "mask", thread_count).items()
        # The decoder reads the audio's keys and values from these buffers, and updates its caches in place.
        self.buffers = {}
        for name, detail in self.decoder.get_input_details().items():
            if name.startswith(("kv_", "cross_")):
                self.buffers[name] = np.zeros(detail["shape"], np.float32)
                neonlite.import_memory(self.decoder, name, self.buffers[name])

    def transcribe_audio(self, audio: np.ndarray) -> str:
        """Return the text of `audio`, from the shortest window that fits it, or else from the full one."""
        min_count, full_count = len(audio) / HOP + MARGIN_FRAMES, max(self.encoders)
        frame_count = min((count for count in self.encoders if count >= min_count), default=full_count)
        tokens = None
        if frame_count < full_count:
            tokens = collect_reliable_tokens(self.generate_tokens(audio, frame_count))
        if tokens is None:
            tokens = [token for token, _ in self.generate_tokens(audio, full_count)]
        return self.tokenizer.decode(tokens).strip()

    def encode_audio(self, audio: np.ndarray, frame_count: int) -> None:
        encoder = self.encoders[frame_count]
        mel = compute_log_mel(audio, encoder.get_input_details()["mel"]["shape"][1], frame_count)
        if frame_count < max(self.encoders):
            # The decoder was trained on full windows, and repeats itself unless it can attend to silence at their end.
            with np.load(self.silence_path) as silence:
                for name, value in silence.items():
                    self.buffers[name][...] = value
        for name, value in encoder(mel=mel).items():
            self.buffers[name][:, :, : value.shape[2]] = value

    def generate_tokens(self, audio: np.ndarray, frame_count: int) -> Iterator[tuple[int, float]]:
        """Yield each token of `audio` with its probability, up to the end token or the end of the cache."""
        self.encode_audio(audio, frame_count)
        positions = np.arange(self.cache_length, dtype=np.int32)
        tokens = list(self.prompt)
        for position in positions:
            mask = np.where(positions <= position, 0, -1e30).astype(np.float32).reshape(1, 1, 1, -1)
            outputs = self.decoder(tokens=np.int32([[tokens[position]]]), input_pos=positions[[position]], mask=mask)
            if position + 1 == len(tokens):
                logits = outputs["logits"].ravel()[: self.end_token + 1]  # Only special tokens follow the end token.
                tokens.append(int(logits.argmax()))
                yield tokens[-1], self.compute_probability(logits, tokens[-1])
                if tokens[-1] == self.end_token:
                    break

    def compute_probability(self, logits: np.ndarray, token: int) -> float:
        """Return the probability of `token`, plus the likely tokens that differ only in case or punctuation."""
        probabilities = np.exp(logits - logits.max())
        probabilities /= probabilities.sum()
        candidates = [token, *np.flatnonzero(probabilities > 0.01).tolist()]
        texts = {
            index: self.tokenizer.decode([index]).casefold().strip(string.punctuation + " ") for index in candidates
        }
        return sum(probabilities[index] for index in texts if texts[index] == texts[token])


def collect_reliable_tokens(predictions: Iterator[tuple[int, float]]) -> list[int] | None:
    """Return the tokens of `predictions`, or None as soon as one is improbable or a pair of them repeats."""
    tokens = []
    for token, probability in predictions:
        if probability < MIN_PROBABILITY or (tokens and (tokens[-1], token) in itertools.pairwise(tokens)):
            return None
        tokens.append(token)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("encoder", "decoder", "tokenizer", "audio"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--language", default="en")
    parser.add_argument("--threads", type=int, default=THREAD_COUNT)
    arguments = parser.parse_args()
    try:
        paths = (arguments.encoder, arguments.decoder, arguments.tokenizer)
        transcriber = Transcriber(*paths, arguments.language, arguments.threads)
        for audio in read_audio_windows(arguments.audio, RATE, max(transcriber.encoders) * HOP):
            print(transcriber.transcribe_audio(audio), flush=True)
    except (OSError, ValueError) as error:
        parser.exit(2, f"transcribe: {error}\n")


if __name__ == "__main__":
    main()
