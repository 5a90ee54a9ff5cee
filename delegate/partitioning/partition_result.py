"""The result of partitioning one subgraph."""

from __future__ import annotations

from .partition_spec import PartitionSpec
from .program_cache import ProgramCache


class PartitionResult:
    """The partitions of a subgraph, their programs, and the reasons for the nodes that are not claimed.

    It holds no host pointers, so interpreters of the same model can share it.
    """

    def __init__(self, operators: dict[int, str], reasons: dict[int, str] | None = None) -> None:
        self.operators = operators
        """The operator name of every node, by node index."""
        self.reasons = reasons or {}
        """Why a node is not claimed, by node index."""
        self.partition_nodes: list[tuple[int, ...]] = []
        """The node indices of each partition, as the host lists them. Each phase counts as a partition."""
        self.specs: list[PartitionSpec] = []
        self.program_caches: list[ProgramCache] = []
        self.host_tensors: set[int] = set()
        """The indices of the tensors that unclaimed nodes read or write."""
        self.allocations: dict[int, int] = {}
        """By tensor index, the allocation kind for a variable handle or for a tensor that must stay readable."""
        self.types: dict[int, int] = {}
        """By tensor index, the type code for an output whose type in the model file is wrong."""
        self.preserved_labels: set[str] = set()
        """The indices, as text, and the names of the tensors that the option `keep-tensors` matches."""
        self.ordered_nodes: list[int] = []
        """The nodes that the host must not reorder when it forms partitions."""
        self.failure = ""
        """The first internal error that has left nodes to the host."""
        self.is_reloaded = False
        """Whether the application has dropped the model and loaded it again, as some do for every frame."""

    @property
    def claimed_nodes(self) -> list[int]:
        return [index for index in self.operators if index not in self.reasons]

    @property
    def host_reasons(self) -> dict[int, str]:
        """Why a node runs on the host's kernels, by node index. Unlike `reasons`, it includes the adopted nodes."""
        return self.reasons | {index: reason for spec in self.specs for index, reason in spec.host_nodes}

    @property
    def weight_bytes(self) -> int:
        # A background compilation can add a program at any time, so each dictionary is copied first.
        return sum(program.weight_bytes for cache in self.program_caches for program in list(cache.loaded.values()))

    def add_partition(self, node_indices: tuple[int, ...], spec: PartitionSpec, cache: ProgramCache) -> None:
        self.partition_nodes.append(node_indices)
        self.specs.append(spec)
        self.program_caches.append(cache)
