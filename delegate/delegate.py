"""The delegate object that users pass to an interpreter."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..graph.tensor import require
from ..runtime.cancellation import raise_if_cancelled
from ..runtime.process.libc import get_address
from . import callbacks
from .execution.installation import install_partitions
from .execution.partition import Partition
from .execution.shared_state import SharedState
from .host import abi
from .host.subgraph import Subgraph
from .host.verification import UnknownHostError, verify_host
from .interpreter_state import InterpreterState
from .options import Options, parse_options
from .partitioning.partition_result import PartitionResult
from .report import Report, build_report

if TYPE_CHECKING:
    from .execution.variables import VariableSync

log = logging.getLogger("neonlite")


class Delegate:
    """Runs the supported nodes of an interpreter's model on code generated for this CPU.

        interpreter = Interpreter("model.tflite", experimental_delegates=[neonlite.Delegate()])

    Options are passed as a mapping, as keywords, or both: `Delegate({"target": "neon"}, number_of_threads=4)`.
    One delegate may serve any number of interpreters. An intermediate tensor can be read only if the option
    `keep_tensors` names it.
    """

    def __init__(self, options: Mapping[str, object] | None = None, /, **more_options: object) -> None:
        self._options = parse_options({**(options or {}), **more_options})
        self._struct = callbacks.create_delegate_struct(self)
        self._load_error: Exception | None = None
        """Why the native routines could not be loaded, in which case no node is claimed."""
        self._interpreter_state = InterpreterState()
        self._matched_labels: set[str] = set()
        """The indices and names of the tensors that `keep-tensors` has matched, in any model so far."""
        self._pending_flushes: dict[int, VariableSync] = {}
        self._engine_thread_count: int | None = None
        """None unless the host is LiteRT-LM."""

    def report(self) -> Report:
        """Return where each node runs now, and why, for the last interpreter that was created with this delegate."""
        state = self._interpreter_state
        return build_report(list(state.subgraph_statuses.values()), state.list_float32_layers())

    def _get_native_delegate_pointer(self) -> int:
        """Return the address of the `TfLiteDelegate`. Each interpreter calls this once, by this name."""
        self._interpreter_state = InterpreterState()
        self._load_error = callbacks.connect(self._struct, self._options.settings.cache_directory)
        if self._load_error and not callbacks.can_call_back(self._struct):
            self._report_failure(repr(OSError(f"memory cannot be made executable: {self._load_error}")))
        return get_address(self._struct)

    def _configure_for_engine(self, thread_count: int) -> None:
        """Serve a LiteRT-LM engine with `thread_count` threads. It does not set its interpreters' `num_threads`."""
        self._engine_thread_count = thread_count
        self._configure_as_accelerator()

    def _configure_as_accelerator(self) -> None:
        """Serve a LiteRT environment, whose models write their outputs to the caller's buffers."""
        self._options = self._options._replace(selection=self._options.selection._replace(has_caller_buffers=True))

    def _prepare_subgraph(self, context: Any) -> int:
        """Claim the supported nodes of `context`, and return a `TfLiteStatus`."""
        # Some hosts free the partitions after a resize, and then apply the delegate again.
        if variable_sync := self._pending_flushes.pop(get_address(context), None):
            variable_sync.flush_variables(context)
        raise_if_cancelled()
        subgraph = None
        try:
            cache_directory = self._options.settings.cache_directory
            host = verify_host(context, cache_directory)._replace(has_fixed_constants=bool(self._engine_thread_count))
            subgraph = Subgraph(context, host, cache_directory)
            if self._load_error:
                raise self._load_error
            tuning_mismatch = self._check_tuning(subgraph)
            if not tuning_mismatch:
                options = self._options.adapt_to_model(subgraph)
                options = options._replace(threads=options.threads or self._engine_thread_count)
                result = self._interpreter_state.get_partition_result(subgraph, options)
                partitions = self._create_partitions(subgraph, result, options)
        except Exception as error:
            return self._decline_subgraph(subgraph, error)
        raise_if_cancelled()
        require(not tuning_mismatch, tuning_mismatch)
        self._report_partitions(subgraph, result, partitions)
        partitions_by_node = install_partitions(subgraph, result, partitions)
        if not partitions:
            return abi.OK
        return callbacks.replace_nodes(context, self._struct, result.claimed_nodes, partitions_by_node)

    def _create_partitions(self, subgraph: Subgraph, result: PartitionResult, options: Options) -> list[Partition]:
        state = self._interpreter_state
        shared = SharedState(
            subgraph,
            options,
            callbacks.runtime_table,
            state.fallback_warning,
            self._pending_flushes,
            state.range_guards,
        )
        return [Partition(shared, result, index) for index in range(len(result.specs))]

    def _report_partitions(self, subgraph: Subgraph, result: PartitionResult, partitions: Sequence[Partition]) -> None:
        """Log and record `result`, and raise `UnsupportedError` if it conflicts with the options."""
        options = self._options
        if result.failure:
            self._report_failure(result.failure)
        self._check_preserved_tensors(subgraph, result, partitions)
        self._interpreter_state.record_subgraph(subgraph, result, partitions)
        for index, reason in result.host_reasons.items():
            require(options.allows_fallback, f"node {index} cannot be delegated, and fallback is off: {reason}")
        if options.dot_path:
            self._interpreter_state.write_dot(options.dot_path, partitions)

    def _decline_subgraph(self, subgraph: Subgraph | None, error: Exception) -> int:
        """Leave all of `subgraph` to the host after the internal `error`, and return a `TfLiteStatus`."""
        log.debug("NeonLite has failed", exc_info=error)
        if isinstance(error, UnknownHostError) and not self._options.allows_fallback:
            log.error("%s", error)  # An unknown host's `ReportError` cannot be called safely.
            return abi.ERROR
        reason = self._report_failure(repr(error))
        if subgraph:
            operators = subgraph.get_operator_names()
            result = PartitionResult(operators, dict.fromkeys(operators, reason))
            self._interpreter_state.record_subgraph(subgraph, result, [])
        return abi.OK

    def _check_tuning(self, subgraph: Subgraph) -> str:
        """Return why the option `tuning` does not match `subgraph`, or an empty string."""
        tuning = self._options.tuning
        return tuning.describe_subgraph_mismatch(subgraph) if tuning else ""

    def _check_preserved_tensors(
        self, subgraph: Subgraph, result: PartitionResult, partitions: Sequence[Partition]
    ) -> None:
        """Raise `UnsupportedError` if an item of `keep-tensors` matches no tensor of this model or an earlier one."""
        self._matched_labels |= result.preserved_labels
        if not subgraph.index:
            for label in self._options.selection.preserved_tensors:
                message = f"option 'keep-tensors' has '{label}', which is no tensor's index or name"
                require(label in self._matched_labels, message)

    def _report_failure(self, failure: str) -> str:
        """Warn once for each interpreter of the internal `failure`, and return the reason for the report.

        Raises `UnsupportedError` if fallback is off.
        """
        reason = f"NeonLite has failed: {failure}"
        require(self._options.allows_fallback, reason)
        self._interpreter_state.failure_warning.log("the model, or a part of it, stays with the host. %s", reason)
        return reason


def create_inspection_delegate(options: Mapping[str, object], takes_all_supported: bool) -> Delegate:
    """Return a delegate with `options` that adopts no node, so that one program covers the whole of each partition."""
    delegate = Delegate(options)
    delegate._options = delegate._options.disable_adoption(takes_all_supported)
    return delegate
