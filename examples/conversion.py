"""Converts PyTorch modules for the export scripts beside this file. It needs litert-torch: see docs/transformers.md."""

import tempfile
from pathlib import Path

import litert_torch
import torch
from ai_edge_quantizer import quantizer, recipe


def export_model(
    module: torch.nn.Module, signatures: dict[str, dict[str, torch.Tensor]], path: Path, quantize: bool = True
) -> None:
    """Write `module` to `path`, with int8 weights if `quantize` is set.

    `signatures` maps each signature's name to its sample inputs. The signatures share one copy of the weights.
    """
    converter = litert_torch
    for name, inputs in signatures.items():
        converter = converter.signature(name, module.eval(), sample_kwargs=inputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renaming replaces an earlier export only with a complete file, and leaves it intact for programs that map it.
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        model_path = Path(directory, "model.tflite")
        converter.convert().export(str(model_path))
        if quantize:
            result = quantizer.Quantizer(str(model_path), recipe.dynamic_wi8_afp32()).quantize()
            model_path = Path(directory, "quantized.tflite")
            result.export_model(str(model_path))
        model_path.replace(path)
