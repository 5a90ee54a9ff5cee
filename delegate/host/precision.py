"""Finds out whether a model itself asks for float16 arithmetic, through its metadata or through its tensors' types."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ...compiler.settings import Settings
from . import abi
from .abi import ffi, read_ints
from .subgraph import Subgraph

_METADATA_KEY = b"reduced_precision_support"
_FLOAT16_METADATA = rb"(bf16)*fp16(fp16|bf16)*accfp16"
"""The value lists inference types, and then one accumulation type. XNNPACK needs float16 for both."""
_WEIGHTED_OPERATOR_CODES = (3, 4, 9, 67, 126, 132)
"""CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED, TRANSPOSE_CONV, BATCH_MATMUL and CONV_3D."""


def apply_model_precision(settings: Settings, subgraph: Subgraph) -> Settings:
    """Return `settings`, whose target has float16 arithmetic, with that turned on if `subgraph` asks for it."""
    return replace(settings, half_precision=True) if _is_float16_requested(subgraph) else settings


def _is_float16_requested(subgraph: Subgraph) -> bool:
    """Return whether the metadata allows float16 arithmetic, or `subgraph` has float16 products and no float32 one."""
    if _has_float16_metadata(subgraph.context):
        return True
    type_codes = {
        subgraph.context.tensors[index].type
        for _, node, registration in subgraph.structs
        if registration.builtin_code in _WEIGHTED_OPERATOR_CODES
        for index in read_ints(node.outputs)
        if index >= 0
    }
    return abi.TYPE_NAMES.index("float16") in type_codes and abi.TYPE_NAMES.index("float32") not in type_codes


def _has_float16_metadata(context: Any) -> bool:
    data, size_bytes = ffi.new("char **"), ffi.new("size_t *")
    if not context.GetModelMetadata or context.GetModelMetadata(context, _METADATA_KEY, data, size_bytes) != abi.OK:
        return False
    return bool(size_bytes[0] and re.fullmatch(_FLOAT16_METADATA, ffi.unpack(data[0], size_bytes[0])))
