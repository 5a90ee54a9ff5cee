"""Converts SmolLM2 to a LiteRT-LM bundle for chat.py. It needs litert-torch: see docs/transformers.md.

python examples/export_smollm.py smollm.litertlm
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import transformers.integrations
from ai_edge_litert import schema_py_generated

QUANTIZATION_SCHEMES = {8: "dynamic_wi8_afp32", 4: "dynamic_wi4b32_afp32"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path, help="the .litertlm file to write; an earlier one is replaced")
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, choices=QUANTIZATION_SCHEMES, default=8, help="of each weight")
    parser.add_argument("--cache-length", type=int, default=2048, help="the longest conversation, in tokens")
    arguments = parser.parse_args()
    if arguments.bundle.suffix != ".litertlm":
        parser.error(f"the bundle's name must end with .litertlm, got {arguments.bundle}")
    arguments.bundle.parent.mkdir(parents=True, exist_ok=True)
    # litert-torch imports TensorFlow, which it does not install, only for a schema that LiteRT has too.
    sys.modules["tensorflow.lite.python"] = SimpleNamespace(schema_py_generated=schema_py_generated)
    # Its importer also patches models with a decorator for GPU kernels, in a way that transformers now rejects.
    transformers.integrations.use_kernelized_func = lambda *_: lambda module_class: module_class
    from litert_torch.generative.export_hf.export import export

    # The finished file is renamed into position, so a program that has the earlier one mapped keeps running.
    with TemporaryDirectory(dir=arguments.bundle.parent) as directory:
        export(
            arguments.checkpoint,
            directory,
            cache_length=arguments.cache_length,
            quantization_recipe=QUANTIZATION_SCHEMES[arguments.bits],
            # The checkpoint's template takes a message as a string, but LiteRT-LM 0.21 passes it a list of parts.
            use_jinja_template=False,
        )
        [bundle_path] = Path(directory).rglob("*.litertlm")
        bundle_path.replace(arguments.bundle)


main()
