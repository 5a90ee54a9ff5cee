"""Finds the lines of a text file that are closest in meaning to each query. docs/transformers.md makes the model.

uv run examples/search.py minilm notes.txt "when do I water the plants?"
"""

import argparse
import math
import os
import sys
from pathlib import Path

import numpy as np
from signatures import THREAD_COUNT, load_runners, run_padded
from tokenizers import Tokenizer


class Embedder:
    def __init__(self, directory: Path, thread_count: int) -> None:
        self.runners = load_runners(directory / "model.tflite", "tokens", thread_count)
        self.tokenizer = Tokenizer.from_str((directory / "tokenizer.json").read_text("utf-8")).compile()

    def embed_text(self, text: str) -> np.ndarray:
        """Return a unit vector for each chunk of `text`. A text that fits the longest signature is one chunk."""
        first, *tokens, last = self.tokenizer.encode(
            text, encode_special_tokens=True, padding=None, truncation=None
        ).ids
        chunks = np.array_split(tokens, max(1, math.ceil(len(tokens) / (max(self.runners) - 2))))
        return np.array(
            [run_padded(self.runners, tokens=np.int32([first, *chunk, last]))["embedding"] for chunk in chunks]
        )


def search_file(directory: Path, path: Path, queries: list[str], result_count: int, thread_count: int) -> None:
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8: {error}") from None
    if not lines:
        raise ValueError(f"{path} has no text")
    embedder = Embedder(directory, thread_count)
    embeddings = [embedder.embed_text(line) for line in lines]
    for query in filter(str.strip, queries or sys.stdin):
        query_embeddings = embedder.embed_text(os.fsencode(query).decode())  # This rejects bytes that are not UTF-8.
        # A long text matches as well as its best chunk does.
        scores = np.array([(chunks @ query_embeddings.T).max() for chunks in embeddings])
        for index in np.argsort(-scores, kind="stable")[:result_count]:
            print(f"{scores[index]:.3f}  {lines[index]}")
        print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the output of export_minilm.py")
    parser.add_argument("file", type=Path, help="UTF-8 text, with one document on each line")
    parser.add_argument("queries", nargs="*", help="if there are none, each line of standard input is one")
    parser.add_argument("--results", type=int, default=3, help="the number of lines to print for each query")
    parser.add_argument("--threads", type=int, default=THREAD_COUNT)
    arguments = parser.parse_args()
    if arguments.results < 1:
        parser.error(f"--results must be at least 1, got {arguments.results}")
    if not all(map(str.strip, arguments.queries)):
        parser.error("a query is empty")
    try:
        search_file(arguments.directory, arguments.file, arguments.queries, arguments.results, arguments.threads)
    except (OSError, ValueError) as error:
        parser.exit(2, f"search: {error}\n")


if __name__ == "__main__":
    main()
