"""Accesses the private attributes of the host's `Interpreter` and `SignatureRunner`.

The hosts have no public API for any of this. Each attribute is the same in all supported releases, which
tests/process/test_private_details.py checks for the installed host. A missing one raises `AttributeError`.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

INTERPRETER_MODULES = {
    "ai_edge_litert": "ai_edge_litert.interpreter",
    "tflite_runtime": "tflite_runtime.interpreter",
    "tensorflow": "tensorflow.lite.python.interpreter",
}
"""For each host's package, the module that defines its `Interpreter`."""


class SignatureIO(NamedTuple):
    """The names and tensor indices of a signature's inputs and outputs."""

    inputs: dict[str, int]
    outputs: Collection[tuple[str, int]]


def get_native_interpreter(interpreter: Any) -> Any:
    """Return the C++ wrapper inside `interpreter`, whose methods take a subgraph index and skip the check for views."""
    return interpreter._interpreter


def set_native_interpreter(interpreter: Any, proxy: Any) -> None:
    """Replace the C++ wrapper inside `interpreter` with `proxy`, to intercept the calls of just that interpreter."""
    interpreter._interpreter = proxy


def has_tensor_views(interpreter: Any) -> bool:
    """Return whether an array from `interpreter.tensor` is alive. Any reference to the C++ wrapper counts as one."""
    return not interpreter._safe_to_run()


def get_delegates(interpreter: Any) -> Sequence[Any]:
    """Return the `experimental_delegates` that `interpreter` was created with."""
    return interpreter._delegates  # type: ignore[no-any-return]


def apply_delegate(interpreter: Any, delegate: Any) -> None:
    """Apply `delegate` to an existing `interpreter`. The public API applies delegates only before XNNPACK."""
    interpreter._interpreter.ModifyGraphWithDelegate(delegate._get_native_delegate_pointer())


def get_model_content(interpreter: Any) -> bytes | None:
    """Return the `model_content` that `interpreter` was created with, or None if it was loaded from a path."""
    return getattr(interpreter, "_model_content", None)


def is_signature_runner(interpreter_or_runner: Any) -> bool:
    return hasattr(interpreter_or_runner, "_signature_key")


def get_runner_interpreter(runner: Any) -> Any:
    """Return the `Interpreter` that the signature `runner` belongs to."""
    return runner._interpreter


def get_runner_native_interpreter(runner: Any) -> Any:
    """Return the C++ wrapper that the signature `runner` calls."""
    return runner._interpreter_wrapper


def get_runner_subgraph_index(runner: Any) -> int:
    return runner._subgraph_index  # type: ignore[no-any-return]


def get_runner_io(runner: Any) -> SignatureIO:
    """Return the tensors of the signature `runner`. Its public methods build a dictionary of details for each."""
    return SignatureIO(runner._inputs, runner._outputs)
