"""Decodes and resamples an audio file of any length, as a stream of windows for a model's input."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from ..graph.tensor import Array

_BLOCK_FRAMES = 2**16

log = logging.getLogger("neonlite")


def read_audio_windows(path: Path, sample_rate: int, length: int | None) -> Iterator[Array]:
    """Yield the file at `path` in windows of `length` mono samples from -1 to 1. The last window may be shorter.

    If `length` is None, the whole file is one window.
    """
    pending_blocks = [np.zeros(0, np.float32)]
    window_count = 0
    for block in _read_resampled_blocks(path, sample_rate):
        pending_blocks.append(block)
        if length and sum(map(len, pending_blocks)) >= length:
            samples = np.concatenate(pending_blocks)
            *windows, remainder = np.split(samples, range(length, len(samples) + 1, length))
            yield from windows
            pending_blocks = [remainder]
            window_count += len(windows)
    remainder = np.concatenate(pending_blocks)
    if len(remainder):
        yield remainder
    elif not window_count:
        raise ValueError(f"{path} holds no audio samples")


def _read_resampled_blocks(path: Path, sample_rate: int) -> Iterator[Array]:
    """Yield the samples of the file at `path` in blocks, downmixed to mono and resampled to `sample_rate`."""
    # With a descriptor, soundfile detects the format by content. With a name that ends in .raw, it raises TypeError.
    with path.open("rb", buffering=0) as file:
        try:
            with soundfile.SoundFile(os.dup(file.fileno())) as audio_file:
                resampler = soxr.ResampleStream(audio_file.samplerate, sample_rate, 1)
                frame_count = 0
                while len(block := audio_file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                    frame_count += len(block)
                    yield resampler.resample_chunk(block.mean(axis=1))
                # A recorder that was interrupted leaves such a header too, so the samples are still used.
                if _is_truncated(audio_file, frame_count):
                    seconds = frame_count / audio_file.samplerate
                    log.warning("neonlite: %s ends after %.2f s, which is less than its header declares", path, seconds)
                yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(
                f"{path} cannot be read as audio: {error.error_string} If it is M4A, AAC, video or another format "
                "that libsndfile lacks, convert it with `ffmpeg -i INPUT audio.wav`"
            ) from None


def _is_truncated(audio_file: soundfile.SoundFile, frame_count: int) -> bool:
    """Return whether the header of `audio_file` declares more than the `frame_count` frames that were decoded.

    For uncompressed formats, libsndfile lowers `frames` to what the file holds, and only logs the mismatch.
    """
    if audio_file.format == "MP3":  # Its `frames` may be an estimate from the bit rate.
        return bool(frame_count < 0.9 * audio_file.frames)
    sizes = re.findall(r"(?:data|SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)", audio_file.extra_info)
    return frame_count < audio_file.frames or any(int(declared) > int(actual) for declared, actual in sizes)
