"""Runs a model that has one signature for each of several input lengths, so that a short input costs less."""

import os
from pathlib import Path

import neonlite
import numpy as np
from ai_edge_litert.interpreter import Interpreter, SignatureRunner
from host_log import hide_host_notices

THREAD_COUNT = len(os.sched_getaffinity(0))


def load_runners(path: Path, input_name: str, thread_count: int, axis: int = -1) -> dict[int, SignatureRunner]:
    """Return a runner for each signature of the model at `path`, by the length of `input_name` along `axis`."""
    with hide_host_notices():
        interpreter = Interpreter(str(path), experimental_delegates=[neonlite.Delegate()], num_threads=thread_count)
        interpreter.allocate_tensors()
    runners = {}
    for name, signature in interpreter.get_signature_list().items():
        if input_name in signature["inputs"]:
            runner = interpreter.get_signature_runner(name)
            runners[int(runner.get_input_details()[input_name]["shape"][axis])] = runner
    if not runners:
        raise ValueError(f"{path} has no signature with an input named '{input_name}'")
    return runners


def run_padded(runners: dict[int, SignatureRunner], **inputs: np.ndarray) -> dict[str, np.ndarray]:
    """Run the shortest signature that fits `inputs`, padded with zeros along their last axis.

    The signature's `mask` input gets ones for the elements that are not padding.
    """
    length = next(iter(inputs.values())).shape[-1]
    padded_length = min(size for size in runners if size >= length)
    inputs["mask"] = np.ones(length, np.float32)
    padding = (0, padded_length - length)
    padded = {name: np.pad(value[None], [(0, 0)] * value.ndim + [padding]) for name, value in inputs.items()}
    return {name: value[0] for name, value in runners[padded_length](**padded).items()}
