"""Gets a subgraph's partitioning from memory or from the disk cache, and runs the partitioner if neither has it."""

from __future__ import annotations

from collections import OrderedDict
from weakref import WeakValueDictionary

from ...runtime.cache.disk_cache import CacheEntry
from ...runtime.memory import can_allocate
from ...runtime.program import deserialize_value, serialize_value
from ..host import abi
from ..host.subgraph import Subgraph
from ..options import Options
from .partition_result import PartitionResult
from .partition_spec import PartitionSpec
from .program_cache import ProgramCache, create_program_cache

MAX_RETAINED_RESULTS = 64
MAX_RETAINED_BYTES = 256 * 2**20
MAX_LOAD_COUNTERS = 1024
CONVERSION_HEADROOM_BYTES = 32 * 2**20
"""A conversion that runs out of memory does not release what it has allocated, so the host would then run out too."""
_STORED_FIELDS = (
    "operators",
    "reasons",
    "host_tensors",
    "allocations",
    "types",
    "preserved_labels",
    "partition_nodes",
    "ordered_nodes",
)


class PartitionMemoryCache:
    """The partitioning results in this process.

    A result normally lives only as long as its interpreters. It is retained once its model has been loaded again after
    being dropped.
    """

    def __init__(self) -> None:
        self.in_use: WeakValueDictionary[object, PartitionResult] = WeakValueDictionary()
        self.retained: OrderedDict[object, PartitionResult] = OrderedDict()
        """Strong references, with the least recently used first."""
        self.load_counts: OrderedDict[int, int] = OrderedDict()
        """By the hash of its key, how often a subgraph has been loaded while it had no successful result."""

    def find(self, key: object) -> PartitionResult | None:
        """Return the result for `key`, or None if the subgraph must be partitioned.

        A failure is retried with exponential backoff, because an application may load its model for every frame.
        """
        result = self.in_use.get(key)
        if result and not result.failure:
            if key in self.retained:
                self.retained.move_to_end(key)
            return result
        load_count = self.load_counts.pop(hash(key), 0) + 1
        self.load_counts[hash(key)] = load_count
        if len(self.load_counts) > MAX_LOAD_COUNTERS:
            self.load_counts.popitem(last=False)
        is_power_of_two = load_count.bit_count() == 1
        return None if is_power_of_two else result

    def add(self, key: object, result: PartitionResult) -> None:
        """Store `result`, and retain it if this is not the first load for `key`."""
        self.in_use[key] = result
        if self.load_counts.get(hash(key), 0) > 1:
            self.retained.pop(key, None)
            while len(self.retained) >= MAX_RETAINED_RESULTS or self._count_retained_bytes() > MAX_RETAINED_BYTES:
                self.retained.popitem(last=False)
            self.retained[key] = result
            result.is_reloaded = True

    def _count_retained_bytes(self) -> int:
        return sum(result.weight_bytes for result in self.retained.values())


MEMORY_CACHE = PartitionMemoryCache()


def get_partition_result(subgraph: Subgraph, options: Options) -> PartitionResult:
    """Return the partitioning of `subgraph`, with programs for its declared shapes."""
    if subgraph.is_inlined:
        return _partition_inlined_body(subgraph, options)
    if options.workload_backends:  # No key covers a registered backend's code, so its answers cannot be cached.
        return _run_partitioner(subgraph, options)
    disk_key = f"{subgraph.identity} {subgraph.shape_digest} {subgraph.host} {options.settings.key} {options.selection}"
    memory_key = (disk_key, options.settings, options.waits_for_compile)
    if result := MEMORY_CACHE.find(memory_key):
        return result
    entry = CacheEntry(options.settings.cache_directory, "index", disk_key)
    result = _read_result(entry, subgraph, options)
    if not result:
        result = _run_partitioner(subgraph, options)
        _write_result(entry, result)
    MEMORY_CACHE.add(memory_key, result)
    return result


def _run_partitioner(subgraph: Subgraph, options: Options) -> PartitionResult:
    required_bytes = CONVERSION_HEADROOM_BYTES + subgraph.constant_bytes
    if not can_allocate(required_bytes):
        raise MemoryError(f"too little memory is left to compile the model, which needs {required_bytes} bytes")
    # A warm start imports none of these modules. The workers start up while this thread imports the converter.
    from ...compiler.workers.pool import prestart_workers

    with prestart_workers(options.settings, reserved_count=1):  # This thread needs a core too.
        from .host_nodes import find_costly_control_flow
        from .partitioner import partition_subgraph

        excluded_nodes = {} if options.selection.takes_all_supported else find_costly_control_flow(subgraph)
        return partition_subgraph(subgraph, options, excluded_nodes)


def _partition_inlined_body(subgraph: Subgraph, options: Options) -> PartitionResult:
    """Claim `subgraph`, which runs only if its caller falls back, without compiling it.

    XNNPACK would prepare the subgraph if it were left unclaimed.
    """
    result = PartitionResult(subgraph.get_operator_names(), subgraph.describe_earlier_delegates())
    tensors = subgraph.context.tensors
    for subset in subgraph.preview_partitions(result.claimed_nodes):
        inputs = tuple(index for index in subset.inputs if index >= 0 and tensors[index].allocation != abi.CONSTANT)
        input_types = tuple(tensors[index].type for index in inputs)
        spec = PartitionSpec(subset.nodes, inputs, input_types, subset.outputs)
        result.add_partition(subset.nodes, spec, ProgramCache("", "", options.settings))
    return result


def _read_result(entry: CacheEntry, subgraph: Subgraph, options: Options) -> PartitionResult | None:
    """Return the result in `entry`, or None unless the cache also has its programs for the declared shapes."""
    contents = entry.read()
    if contents is None:
        return None
    field_values, spec_tuples = deserialize_value(contents)
    result = PartitionResult({})
    vars(result).update(zip(_STORED_FIELDS, field_values))
    result.specs = list(map(PartitionSpec._make, spec_tuples))
    result.program_caches = [create_program_cache(subgraph, spec, options) for spec in result.specs]
    for spec, cache in zip(result.specs, result.program_caches):
        if spec.has_valid_shapes and not cache.find(spec.declared_signature.shape_key):
            return None
    return result


def _write_result(entry: CacheEntry, result: PartitionResult) -> None:
    if not result.failure and entry.read() is None:
        field_values = [getattr(result, name) for name in _STORED_FIELDS]
        contents = serialize_value((field_values, list(map(tuple, result.specs))))
        entry.write(len(contents), lambda: [contents])
