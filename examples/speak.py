"""Synthesizes speech with a Piper voice, and writes it as a WAV file. docs/transformers.md makes the models.

uv run examples/speak.py piper speech.wav "The kitchen light is on."
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from piper_tts import PiperConfig, PiperVoice
from signatures import THREAD_COUNT, load_runners, run_padded

CONTEXT_FRAMES = 48
"""A frame's audio depends on up to this many frames on either side: 32 in the flow, and the rest in the vocoder."""


class Synthesizer:
    def __init__(self, directory: Path, thread_count: int, seed: int) -> None:
        self.config = PiperConfig.from_dict(json.loads((directory / "config.json").read_bytes()))
        self.phonemizer = PiperVoice(session=None, config=self.config)
        self.encoders = load_runners(directory / "encoder.tflite", "ids", thread_count)
        self.decoders = load_runners(directory / "decoder.tflite", "latents", thread_count)
        self.random = np.random.default_rng(seed)

    def synthesize_text(self, text: str) -> Iterator[np.ndarray]:
        """Yield the audio of `text`, in chunks that can be played as they arrive."""
        for sentence in filter(None, self.phonemizer.phonemize(text)):
            for ids in self.split_sentence(sentence):
                yield from self.decode_latents(self.sample_latents(ids))

    def split_sentence(self, phonemes: list[str]) -> list[list[int]]:
        """Return the ids of `phonemes` in parts that fit the encoder, by halving them at the nearest word boundary."""
        ids = self.phonemizer.phonemes_to_ids(phonemes)
        if len(ids) <= max(self.encoders):
            return [ids]
        middle = len(phonemes) // 2
        spaces = [index for index in range(1, len(phonemes)) if phonemes[index] == " "]
        boundary = min(spaces, key=lambda index: abs(index - middle), default=middle)
        return self.split_sentence(phonemes[:boundary]) + self.split_sentence(phonemes[boundary:])

    def sample_latents(self, ids: list[int]) -> np.ndarray:
        """Return a latent vector for each frame of the speech, as an array of channels by frames."""
        noise = self.random.standard_normal((2, len(ids)), np.float32) * self.config.noise_w_scale
        outputs = run_padded(self.encoders, ids=np.int32(ids), noise=noise)
        frame_counts = np.ceil(outputs["durations"][: len(ids)] * self.config.length_scale).astype(int)
        indices = np.repeat(np.arange(len(ids)), frame_counts)
        means, deviations = outputs["means"][:, indices], outputs["deviations"][:, indices]
        return means + deviations * self.random.standard_normal(means.shape, np.float32) * self.config.noise_scale

    def decode_latents(self, latents: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the audio of `latents`, in windows that overlap by `CONTEXT_FRAMES` and so join without a seam."""
        start, frame_count, hop_length = 0, latents.shape[1], self.config.hop_length
        while start < frame_count:
            window_start = max(start - CONTEXT_FRAMES, 0)
            window_end = window_start + max(self.decoders)
            end = frame_count if window_end >= frame_count else window_end - CONTEXT_FRAMES
            audio = run_padded(self.decoders, latents=latents[:, window_start:window_end])["audio"]
            yield audio[(start - window_start) * hop_length : (end - window_start) * hop_length]
            start = end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the output of export_piper.py")
    parser.add_argument("output", type=Path, help="the WAV file to write")
    parser.add_argument("text", nargs="?", help="if it is omitted, standard input is read")
    parser.add_argument("--seed", type=int, default=0, help="another one varies the timing and the intonation")
    parser.add_argument("--threads", type=int, default=THREAD_COUNT)
    arguments = parser.parse_args()
    if arguments.output.suffix.lower() != ".wav":
        parser.error(f"the output's name must end in .wav, got '{arguments.output}'")
    try:
        synthesizer = Synthesizer(arguments.directory, arguments.threads, arguments.seed)
        chunks = list(synthesizer.synthesize_text(sys.stdin.read() if arguments.text is None else arguments.text))
        if not chunks:
            raise ValueError("the text has nothing to pronounce")
        with arguments.output.open("wb") as file:
            soundfile.write(file, np.concatenate(chunks), synthesizer.config.sample_rate, format="WAV")
    except (OSError, ValueError) as error:
        parser.exit(2, f"speak: {error}\n")


if __name__ == "__main__":
    main()
