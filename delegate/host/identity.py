"""Computes the key under which the cache finds a subgraph's partitions and programs, whatever its current shapes.

A cache key must change with anything that affects the code, since a collision would silently give wrong results. It is
computed in one of two ways: `compute_file_key` reads no weights and needs no converter, which makes a warm start fast;
`compute_content_key` serves models in writable memory, or on file systems whose timestamps cannot be trusted.

Two other digests of a model exist, and neither can be a cache key or be replaced by one:

- `export/fingerprints.py` is computed by a library that has no Python, and must be equal on every host and machine. It
  is not cryptographic, and it omits tensor names, on which cached partitioning results depend.
- `tuning.compute_tuning_checksum` is stored in version 1 tuning files, which move between machines and releases. It
  reads only the start of each constant, so that loading a tuned model stays fast.
"""

from __future__ import annotations

import hashlib
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...graph.tensor import I32, I64, U8, Array, UnsupportedError
from ...runtime.memory import view_bytes
from ...runtime.process.memory_map import MemoryMap, MemoryRegion
from ...runtime.process.page_map import list_private_pages
from . import abi
from .abi import ffi
from .file_identity import get_file_identity

if TYPE_CHECKING:
    from ...converter.model import ModelNode, ModelTensor

_TENSOR_FIELDS = {"type": I32, "data": I64, "scale": I32, "zero_point": I32, "allocation": I32, "bytes": I64}
_TENSOR_DTYPE = np.dtype(
    {
        "names": list(_TENSOR_FIELDS),
        "formats": list(_TENSOR_FIELDS.values()),
        "offsets": [ffi.offsetof("Tensor", name) for name in _TENSOR_FIELDS],
        "itemsize": ffi.sizeof("Tensor"),
    }
)


def get_tensor_table(context: Any) -> Array:
    """Return a structured array that views the tensors of `context`, with the fields in `_TENSOR_FIELDS`."""
    return np.frombuffer(ffi.buffer(context.tensors, context.tensor_count * _TENSOR_DTYPE.itemsize), _TENSOR_DTYPE)


def find_constant_region(tensors: Array) -> MemoryRegion | None:
    """Return the mapping that holds the largest constant in the tensor table `tensors`, or None if it has none."""
    constants = tensors[(tensors["allocation"] == abi.CONSTANT) & (tensors["bytes"] > 0)]
    return MemoryMap().find_region(int(constants["data"][constants["bytes"].argmax()])) if len(constants) else None


def compute_file_key(
    tensors: Array, subgraph_index: int | None, cache_directory: Path | None, has_fixed_constants: bool
) -> str:
    """Return the key of subgraph `subgraph_index` of a read-only mapped file, or "" if the model is not in one.

    Besides the file's identity, the key covers the fields of the tensor table `tensors` that a program can change.
    With `has_fixed_constants` the mapping may be copy-on-write, and the key also covers the pages that were copied.
    """
    region = None if subgraph_index is None else find_constant_region(tensors)
    if not region or region.permissions not in (("r--s", "rw-p") if has_fixed_constants else ("r--s",)):
        return ""
    file_identity = get_file_identity(region, cache_directory)
    if not file_identity:
        return ""
    is_constant = (tensors["allocation"] == abi.CONSTANT) & (tensors["bytes"] > 0)
    addresses, sizes = tensors["data"][is_constant], tensors["bytes"][is_constant]
    is_in_file = (region.start <= addresses) & (addresses < region.stop)
    file_offsets = np.where(is_in_file, addresses - (region.start - region.file_offset), 0)
    digest = hashlib.sha256(file_offsets.tobytes() + sizes.tobytes())
    # The host copies any constant that is misaligned in the file, so those are hashed by their contents.
    for address, size_bytes in zip(addresses[~is_in_file].tolist(), sizes[~is_in_file].tolist()):
        digest.update(view_bytes(address, size_bytes).data)
    if region.permissions == "rw-p":  # LiteRT writes the length of the KV caches into its mapping of the model.
        try:
            page_offsets = list_private_pages(region)
        except OSError:
            return ""
        for offset in page_offsets:
            digest.update((region.file_offset + offset).to_bytes(8, "little"))
            digest.update(view_bytes(region.start + offset, mmap.PAGESIZE).data)
    for field in ("type", "scale", "zero_point"):
        digest.update(tensors[field].tobytes())
    return f"{file_identity} {subgraph_index} {digest.hexdigest()}"


def compute_content_key(nodes: Sequence[ModelNode], io_tensors: Sequence[ModelTensor | None] = ()) -> str:
    """Return a hash of `nodes`, their tensors, constants and nested subgraphs, and a nested subgraph's `io_tensors`."""
    digest = hashlib.sha256()
    descriptions = []
    tensors = list(io_tensors)
    for node in nodes:
        operands = [_list_indices(group) for group in (node.inputs, node.outputs, node.intermediates)]
        bodies = [compute_content_key(body.nodes, (*body.inputs, None, *body.outputs)) for body in node.bodies]
        descriptions.append(
            (
                node.index,
                node.op,
                node.version,
                node.unsupported_reason,
                node.options,
                node.quant_spec,
                operands,
                bodies,
            )
        )
        tensors += (*node.inputs, *node.outputs, *node.intermediates)
    digest.update(ascii((descriptions, _list_indices(io_tensors))).encode())
    for operand in {tensor.index: tensor for tensor in tensors if tensor}.values():
        for tensor in filter(None, (operand, operand.block_scales, operand.block_zero_points)):
            digest.update(ascii(_describe_tensor(tensor)).encode())
            digest.update(tensor.stored_scales + tensor.stored_zero_points)
            digest.update(_read_constant_bytes(tensor))
    return digest.hexdigest()


def _list_indices(tensors: Sequence[ModelTensor | None]) -> list[int | None]:
    return [tensor.index if tensor else None for tensor in tensors]


def _read_constant_bytes(tensor: ModelTensor) -> bytes | memoryview:
    """Return the data of `tensor`, if it is a constant. A sparse one is densified, so that its indices count too."""
    if not (tensor.is_sparse and tensor.read):
        return b"" if tensor.stored is None else tensor.stored.data
    try:
        return np.ascontiguousarray(tensor.read()).reshape(-1).view(U8).data
    except UnsupportedError as error:
        return str(error).encode()


def _describe_tensor(tensor: ModelTensor) -> tuple[object, ...]:
    """Return the metadata of `tensor` that the key covers. That includes its shape only if it is a constant."""
    constant_shape = None if tensor.stored is None else (tensor.shape, tensor.stored.nbytes)
    return (
        tensor.index,
        tensor.name,
        tensor.type_name,
        tensor.zero_points,
        tensor.quantized_axis,
        tensor.is_variable,
        tensor.unsupported_reason,
        tensor.block_size,
        tensor.block_shape,
        tensor.variable,
        len(tensor.stored_scales),
        constant_shape,
    )
