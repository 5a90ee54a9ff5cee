"""Converts MiniLM for search.py, with int8 weights. It needs litert-torch: see docs/transformers.md.

python examples/export_minilm.py sentence-transformers/all-MiniLM-L6-v2 DIRECTORY
"""

import argparse
import shutil
from pathlib import Path

import torch
from conversion import export_model
from huggingface_hub import hf_hub_download
from transformers import AutoModel

TOKEN_COUNTS = (16, 32, 64, 128, 256)
"""The model has one signature for each of these lengths of text."""


class Embedder(torch.nn.Module):
    """Returns the mean of the tokens' hidden states, scaled to a length of 1."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        hidden = self.model(input_ids=tokens, attention_mask=mask).last_hidden_state
        return {"embedding": torch.nn.functional.normalize((hidden * mask[..., None]).sum(1))}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="on the Hugging Face hub")
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    signatures = {
        f"tokens_{count}": {"tokens": torch.zeros(1, count, dtype=torch.int32), "mask": torch.ones(1, count)}
        for count in TOKEN_COUNTS
    }
    export_model(Embedder(AutoModel.from_pretrained(arguments.name)), signatures, arguments.directory / "model.tflite")
    shutil.copyfile(hf_hub_download(arguments.name, "tokenizer.json"), arguments.directory / "tokenizer.json")


main()
