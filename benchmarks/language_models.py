"""Times bundles inside LiteRT-LM: on NeonLite, on XNNPACK with its weight cache, and on YNNPACK.

uv run benchmarks/language_models.py BUNDLE... [--threads 1 4] [--prompts 20 500] [--option KEY=VALUE]

The ratio is the better stock engine's figure over NeonLite's. The engines take turns, each in a process of its own.
"""

import argparse
import itertools
from pathlib import Path

from neonlite.cli.engine_bench import PROMPT_LENGTHS, EngineVariant, list_measures, measure_engines
from tabulate import tabulate


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--prompts", nargs="+", type=int, default=PROMPT_LENGTHS, help="prompt lengths, in tokens")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-num-tokens", type=int, help="the length of the engines' KV caches")
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE", help="an option of NeonLite")
    parser.add_argument("--no-ynnpack", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="time prompts and tokens in CPU time, for one thread")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    settings = {"max_num_tokens": arguments.max_num_tokens}
    variants = {
        "NeonLite": EngineVariant(dict(option.split("=", 1) for option in arguments.option), settings),
        "XNNPACK": EngineVariant(None, settings),
    }
    if not arguments.no_ynnpack:
        variants["YNNPACK"] = EngineVariant(None, {**settings, "enable_ynnpack": True})
    clock_name = "process_time" if arguments.cpu_time else "perf_counter"
    for path, threads in itertools.product(arguments.bundles, arguments.threads):
        results = measure_engines(path, threads, [*variants.values()], arguments.prompts, arguments.rounds, clock_name)
        neonlite_measures, *stock_measures = map(list_measures, results)
        rows = []
        for label, value in neonlite_measures.items():
            stock_values = [measures[label] for measures in stock_measures]
            rows.append((label, value, *stock_values, min(stock_values) / value))
        print(f"{path.name}, threads {threads}: {results[0].delegated} of {results[0].nodes} nodes delegated")
        print(tabulate(rows, ["", *variants, "ratio"], floatfmt=".2f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
