"""A script that loads a bundle in LiteRT-LM, and then times one round for each line on its standard input.

It is run as source text, so that a stock engine's figures include nothing of NeonLite.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

DECODED_TOKENS = 16
TEXT = "The old lighthouse keeper climbed the stairs each evening, and wrote down what he saw on the water. " * 64


def time_generation(
    engine: Any, prompt_length: int, max_tokens: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Return the seconds for a prompt of `prompt_length` tokens, and for each of up to `max_tokens` that follow."""
    prompt = engine.detokenize(engine.tokenize(TEXT)[:prompt_length])
    sampler = import_module("litert_lm").SamplerConfig(top_k=1)
    settings = {"apply_prompt_template": False, "sampler_config": sampler, "max_output_tokens": max_tokens}
    with engine.create_session(**settings) as session:
        start_time = clock()
        session.run_prefill([prompt])
        prefill_end_time = clock()
        session.run_decode()
        decode_seconds = clock() - prefill_end_time
        token_count = max(session.get_benchmark_info().last_decode_token_count, 1)
    return [prefill_end_time - start_time, decode_seconds / token_count]


def print_result(**fields: object) -> None:
    """Print `fields` and the peak memory as one line of JSON."""
    [peak_kb] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({**fields, "peak_mb": int(peak_kb) * 1024 / 1e6}), flush=True)


def main(
    path: str, threads: int, engine_settings: dict[str, Any], options: dict[str, object] | None, clock_name: str
) -> None:
    """Serve rounds on the bundle `path`. If `options` is None, NeonLite is not imported."""
    litert_lm = import_module("litert_lm")
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    clock = getattr(time, clock_name)
    start_time = time.perf_counter()
    attachment = None if options is None else import_module("neonlite").attach_litert_lm(options)
    backend = litert_lm.Backend.CPU(thread_count=threads)
    with litert_lm.Engine(path, backend, enable_benchmark=True, **engine_settings) as engine:
        load_seconds = time.perf_counter() - start_time
        time_generation(engine, prompt_length=2, max_tokens=1)
        first_token_seconds = time.perf_counter() - start_time
        nodes = attachment.report().nodes if attachment else ()
        print_result(
            load_seconds=load_seconds,
            first_token_seconds=first_token_seconds,
            delegated=sum(node.delegated for node in nodes),
            nodes=len(nodes),
        )
        for line in sys.stdin:
            print_result(seconds=time_generation(engine, int(line), DECODED_TOKENS, clock))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
