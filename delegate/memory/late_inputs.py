"""Finds the inputs of a subgraph that one partition could overwrite before another has read them.

That happens if the application uses an input's buffer for an output, and a partition writes that output first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..host.subgraph import NodeSubset
from ..native.records import LateInputRecord
from ..native.template import Template
from ..partitioning.partition_spec import PartitionSpec


def find_late_inputs(
    specs: Sequence[PartitionSpec], full_partitioning: Sequence[NodeSubset]
) -> tuple[list[int], dict[int, int]]:
    """Return the subgraph's outputs in the order that `specs` write them, and the inputs that are read after some.

    Each input maps to the number of outputs that precede its last reader. `full_partitioning` covers all nodes.
    """
    outputs = {index for subset in full_partitioning for index in subset.outputs}
    inputs = {index for subset in full_partitioning for index in subset.inputs}.difference(outputs)
    written: list[int] = []
    output_counts: dict[int, int] = {}
    for spec in specs:
        if written:
            output_counts.update(dict.fromkeys(inputs.intersection(spec.inputs), len(written)))
        written += outputs.intersection(spec.outputs)
    return written, output_counts


def add_late_inputs(
    template: Template,
    specs: Sequence[PartitionSpec],
    full_partitioning: Sequence[NodeSubset],
    remap_tensor: Callable[[int], int] = int,
) -> tuple[LateInputRecord, int]:
    """Add a record for each late input of `specs`. Return the first record, and the number of records."""
    outputs, output_counts = find_late_inputs(specs, full_partitioning)
    output_indices = template.add_constant_words([*map(remap_tensor, outputs)])
    first_record = template.add_struct(LateInputRecord, len(output_counts))
    for index, (tensor_index, output_count) in enumerate(output_counts.items()):
        record = first_record + index
        record.tensor_index = remap_tensor(tensor_index)
        record.outputs = output_indices
        record.output_count = output_count
        template.register_buffer(record.buffer)
    return first_record, len(output_counts)


class LateInputs:
    """The late input records of a subgraph in this process: `count` of them, starting at `first`."""

    def __init__(self, specs: Sequence[PartitionSpec], full_partitioning: Sequence[NodeSubset]) -> None:
        template = Template()
        first_record, self.count = add_late_inputs(template, specs, full_partitioning)
        self.first = template.instantiate().resolve(first_record)
