"""Patches the host's Python classes under `neonlite exec`, so that a program can read a tensor inside a partition.

The host notifies a delegate neither of a failed read, nor of a write to an input that a replay would need.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from ..graph.tensor import I64
from .execution.replay import Replayer
from .host.interpreters import (
    INTERPRETER_MODULES,
    get_delegates,
    get_native_interpreter,
    get_runner_interpreter,
    get_runner_io,
    get_runner_subgraph_index,
)
from .memory.input_history import InputHistory

_NULL_DATA_MESSAGE = "Tensor data is null"


def patch_host_classes() -> None:
    """Patch the `Interpreter` and the `SignatureRunner` of each host that is imported, once."""
    for module in filter(None, map(sys.modules.get, INTERPRETER_MODULES.values())):
        interpreter_class = getattr(module, "Interpreter", None)
        if not isinstance(interpreter_class, type) or not hasattr(module, "SignatureRunner"):
            continue
        if "neonlite_is_patched" not in vars(interpreter_class):
            _patch_reads(interpreter_class)
            _patch_writes(interpreter_class)
            _patch_signature_runner(module.SignatureRunner)
            interpreter_class.neonlite_is_patched = True  # type: ignore[attr-defined]


def _get_replayer(interpreter: Any) -> Replayer | None:
    delegates = get_delegates(interpreter)
    return getattr(delegates[0], "replayer", None) if delegates else None


def _get_history(interpreter: Any, subgraph_index: int = 0) -> InputHistory | None:
    replayer = _get_replayer(interpreter)
    return replayer.histories.get(subgraph_index) if replayer else None


def _save_constant(interpreter: Any, history: InputHistory | None, index: int) -> None:
    """Preserve tensor `index` for a replay, if it is a constant. The program is about to write to it."""
    memory = history.view_constant(index) if history else None
    if memory is not None and (replayer := _get_replayer(interpreter)):
        replayer.save_constant(index, memory)


def _patch_reads(interpreter_class: Any) -> None:
    """Make `get_tensor` and `tensor` compute an intermediate tensor that has no data, by a replay."""
    get_tensor, tensor = interpreter_class.get_tensor, interpreter_class.tensor

    def try_recover_tensor(error: ValueError, interpreter: Any, tensor_index: int, subgraph_index: int = 0) -> bool:
        replayer = _get_replayer(interpreter)
        if not replayer or _NULL_DATA_MESSAGE not in str(error):
            return False
        return replayer.recover_tensor(int(tensor_index), int(subgraph_index))

    @wraps(get_tensor)
    def get_or_recover_tensor(*arguments: Any, **keywords: Any) -> Any:
        try:
            return get_tensor(*arguments, **keywords)
        except ValueError as error:
            if not try_recover_tensor(error, *arguments, **keywords):
                raise
        return get_tensor(*arguments, **keywords)

    @wraps(tensor)
    def create_view_getter(self: Any, tensor_index: int) -> Callable[[], Any]:
        get_host_view = tensor(self, tensor_index)

        def get_view() -> Any:
            history = _get_history(self)
            if history:
                history.copy_input(int(tensor_index))
                _save_constant(self, history, int(tensor_index))
            try:
                view = get_host_view()
            except ValueError as error:
                if not try_recover_tensor(error, self, tensor_index):
                    raise
                view = get_host_view()
            if history:
                history.add_view(int(tensor_index), view)
            return view

        return get_view

    interpreter_class.get_tensor, interpreter_class.tensor = get_or_recover_tensor, create_view_getter


def _patch_writes(interpreter_class: Any) -> None:
    """Make the methods that overwrite or move an input preserve its contents first."""
    allocate_tensors = interpreter_class.allocate_tensors
    resize_tensor_input = interpreter_class.resize_tensor_input
    set_tensor = interpreter_class.set_tensor

    @wraps(allocate_tensors)
    def allocate_and_watch_inputs(self: Any) -> Any:
        if history := _get_history(self):
            history.watch_inputs(get_native_interpreter(self).InputIndices().tolist())
        return allocate_tensors(self)

    @wraps(resize_tensor_input)
    def preserve_and_resize(self: Any, input_index: int, tensor_size: Any, *arguments: Any, **keywords: Any) -> Any:
        history = _get_history(self)
        # After a change of shape, the host may move every input.
        if history and not history.has_shape(int(input_index), tensor_size):
            history.copy_all_inputs()
        return resize_tensor_input(self, input_index, tensor_size, *arguments, **keywords)

    @wraps(set_tensor)
    def preserve_and_set_tensor(self: Any, tensor_index: int, value: Any) -> Any:
        history = _get_history(self)
        if not history or not history.has_source(int(tensor_index)):
            _save_constant(self, history, int(tensor_index))
            return set_tensor(self, tensor_index, value)
        return history.overwrite_input(int(tensor_index), lambda: set_tensor(self, tensor_index, value))

    interpreter_class.allocate_tensors = allocate_and_watch_inputs
    interpreter_class.resize_tensor_input = preserve_and_resize
    interpreter_class.set_tensor = preserve_and_set_tensor


def _patch_signature_runner(runner_class: Any) -> None:
    """Make a runner's call, which writes all its inputs, report that to the subgraph's `InputHistory`."""
    call = runner_class.__call__

    @wraps(call)
    def call_and_watch_inputs(self: Any, /, **inputs: Any) -> Any:
        history = _get_history(get_runner_interpreter(self), get_runner_subgraph_index(self))
        if not history:
            return call(self, **inputs)
        if not hasattr(self, "neonlite_inputs"):
            input_types = {name: np.dtype(details["dtype"]) for name, details in self.get_input_details().items()}
            self.neonlite_inputs = (input_types, np.array(list(get_runner_io(self).inputs.values()), I64))
        input_types, input_indices = self.neonlite_inputs
        if input_types == {name: getattr(value, "dtype", None) for name, value in inputs.items()}:
            history.discard_inputs(input_indices)
        else:  # The call may fail after it has written some inputs.
            history.copy_all_inputs()
        try:
            return call(self, **inputs)
        finally:
            history.copy_viewed_inputs()

    runner_class.__call__ = call_and_watch_inputs
