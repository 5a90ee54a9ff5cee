"""Runs a known bundle in LiteRT-LM with and without NeonLite. A wrong layout may crash, so only a worker does this."""

from __future__ import annotations

import inspect
import json
import math
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...converter.litertlm_file import MAIN_MODEL_NAME, build_bundle
from ...converter.writer import ModelWriter
from ...graph.tensor import F32, I8, I32
from ..delegate import Delegate
from ..host.litert_lm_classes import patch_engine_classes
from .engine_delegates import EngineDelegates

_VOCABULARY = "abcdefgh"
_WIDTH = len(_VOCABULARY)
_CACHE_SHAPE = (1, 16, 1, _WIDTH)
_METADATA = bytes.fromhex("1205 0a03 0a0107  2810  3202 0a00")
"""A serialized `LlmMetadata`: the stop token 7, a context of 16 tokens, and the generic model type."""
_SCORE_TOLERANCE = 0.05
"""The two sides quantize the input of the dense layer differently."""


def describe_self_check_failure() -> str:
    """Return how the installed LiteRT-LM fails to run the known bundle on NeonLite, or an empty string."""
    litert_lm = import_module("litert_lm")
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.SILENT)
    litert_lm.Engine.__init__ = inspect.unwrap(litert_lm.Engine.__init__)  # `neonlite exec` may have patched it.
    tokenizer = {"type": "BPE", "vocab": {token: index for index, token in enumerate(_VOCABULARY)}, "merges": []}
    tokenizer_json = json.dumps({"version": "1.0", "added_tokens": [], "model": tokenizer})
    delegates = EngineDelegates(lambda: Delegate(cache_dir=""), thread_count=1)
    with TemporaryDirectory(prefix="neonlite-") as directory:
        path = Path(directory, "self-check.litertlm")
        path.write_bytes(build_bundle(_METADATA, tokenizer_json, {MAIN_MODEL_NAME: _build_model()}))
        expected_score = _compute_score(litert_lm, path)
        patch_engine_classes(litert_lm, delegates.create_engine)
        score = _compute_score(litert_lm, path)
    nodes = delegates.report().nodes
    delegated_count = sum(node.delegated for node in nodes)
    if not nodes or delegated_count < len(nodes):
        return f"{delegated_count} of the {len(nodes)} nodes of a known model are delegated"
    if not math.isclose(score, expected_score, abs_tol=_SCORE_TOLERANCE):
        return f"a known model gives the score {score}, and not {expected_score}"
    return ""


def _compute_score(litert_lm: Any, path: Path) -> float:
    engine = litert_lm.Engine(str(path), litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache")
    with engine, engine.create_session(apply_prompt_template=False) as session:
        session.run_prefill(["abc"])
        return float(session.run_text_scoring(["def"]).scores[0])


def _build_model() -> bytes:
    """Return a model whose logits are a quantized dense layer, in a composite, of the token's embedding."""
    writer = ModelWriter()
    random = np.random.default_rng(0)
    row_shape = (1, 1, _WIDTH)
    for subgraph_index, (signature, length) in enumerate((("prefill", 4), ("decode", 1))):
        inputs = {
            "tokens": writer.add_input((1, length), I32),
            "input_pos": writer.add_input((length,), I32),
            "mask": writer.add_input((1, 1, length, _CACHE_SHAPE[1]), F32),
        }
        outputs = {}
        for name in ("kv_cache_k_0", "kv_cache_v_0"):
            inputs[name], outputs[name] = writer.add_input(_CACHE_SHAPE, F32), writer.add_tensor(_CACHE_SHAPE, F32)
            writer.add_operator("NEG", [inputs[name]], [outputs[name]])
        if signature == "decode":
            table = writer.add_constant(random.uniform(-1, 1, (_WIDTH, _WIDTH)).astype(F32))
            embedding, outputs["logits"] = writer.add_tensor(row_shape, F32), writer.add_tensor(row_shape, F32)
            writer.add_operator("GATHER", [table, inputs["tokens"]], [embedding], "Gather")
            writer.add_operator("STABLEHLO_COMPOSITE", [embedding], [outputs["logits"]])
            composite = writer.subgraph.operators[-1]
            composite.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
            composite.builtinOptions2 = schema.StableHLOCompositeOptionsT()
            composite.builtinOptions2.name = "neonlite.dense"
            composite.builtinOptions2.decompositionSubgraphIndex = 2
            composite.builtinOptions2.compositeAttributes = [0, 0, 36, 1]  # An empty FlexBuffers map.
        writer.add_outputs(*outputs.values())
        writer.add_signature_def(signature, subgraph_index, inputs, outputs)
        writer.start_subgraph()
    weights = writer.add_constant(random.integers(-127, 128, (_WIDTH, _WIDTH)).astype(I8), 1 / 127)
    logits = writer.add_tensor(row_shape, F32)
    operands = [writer.add_input(row_shape, F32), weights, writer.add_constant(np.zeros(_WIDTH, F32))]
    writer.add_operator("FULLY_CONNECTED", operands, [logits], "FullyConnected", version=5, keepNumDims=True)
    writer.add_outputs(logits)
    return writer.to_bytes()
