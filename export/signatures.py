"""Reads the signatures that a model file declares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from ..converter.model import ModelTensor
from ..delegate.host.reader import read_tensor
from ..delegate.host.subgraph import Subgraph


class SignatureTensor(NamedTuple):
    """An input or an output of a signature."""

    name: str
    tensor: ModelTensor
    dynamic_axes: tuple[int, ...]


class ModelSignature(NamedTuple):
    """An entry point of a model. Its inputs and outputs are in the order of its subgraph's."""

    name: str
    subgraph_index: int
    inputs: list[SignatureTensor]
    outputs: list[SignatureTensor]


def count_subgraphs(model_buffer: Any) -> int:
    return int(schema.Model.GetRootAs(model_buffer).SubgraphsLength())


def read_signatures(model_buffer: Any, subgraphs: Sequence[Subgraph]) -> list[ModelSignature]:
    """Return the signatures in `model_buffer`, plus an unnamed one for the main subgraph if none refers to it."""
    model = schema.Model.GetRootAs(model_buffer)

    def read_declared_tensors(definition: Any, vector_name: str) -> list[SignatureTensor]:
        subgraph_index = definition.SubgraphIndex()
        order = _read_vector(model.Subgraphs(subgraph_index), vector_name)
        indices = {_decode(entry.Name()): entry.TensorIndex() for entry in _read_vector(definition, vector_name)}
        names = sorted(indices, key=lambda name: order.index(indices[name]) if indices[name] in order else len(order))
        return [_read_signature_tensor(subgraphs[subgraph_index], indices[name], name) for name in names]

    def read_main_tensors(vector_name: str) -> list[SignatureTensor]:
        indices = _read_vector(model.Subgraphs(0), vector_name)
        return [_read_signature_tensor(subgraphs[0], index) for index in indices if index >= 0]

    signatures = []
    for definition in _read_vector(model, "SignatureDefs"):
        inputs, outputs = read_declared_tensors(definition, "Inputs"), read_declared_tensors(definition, "Outputs")
        name = _decode(definition.SignatureKey())
        signatures.append(ModelSignature(name, definition.SubgraphIndex(), inputs, outputs))
    if all(signature.subgraph_index != 0 for signature in signatures):
        signatures.append(ModelSignature("", 0, read_main_tensors("Inputs"), read_main_tensors("Outputs")))
    return signatures


def _read_signature_tensor(subgraph: Subgraph, index: int, name: str | None = None) -> SignatureTensor:
    """Return tensor `index` of `subgraph` under `name`, which defaults to the tensor's own name."""
    tensor = subgraph.tensors.get(index) or read_tensor(index, subgraph.context.tensors[index], None)
    return SignatureTensor(tensor.name if name is None else name, tensor, subgraph.get_dynamic_axes(index))


def _read_vector(table: Any, field_name: str) -> list[Any]:
    """Return the elements of the vector `field_name` of the FlatBuffers `table`."""
    return [getattr(table, field_name)(index) for index in range(getattr(table, f"{field_name}Length")())]


def _decode(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")
