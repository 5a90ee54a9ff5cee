"""Opens a model file for the commands, with a clear error if it cannot be run, and creates its interpreters."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from ..converter.external_weights import require_embedded_weights
from ..delegate.delegate import Delegate, create_inspection_delegate
from ..delegate.execution.partition import Partition, get_live_partitions
from ..delegate.host.interpreters import apply_delegate
from ..delegate.model_header import HEADER_BYTES, has_model_header
from ..delegate.tuning import Tuning, read_tuning
from ..delegate.zero_copy.external_buffers import import_memory
from ..graph.tensor import F16, F32, Array
from ..media.boxes import Detector, describe_input, detector_of
from ..media.metadata import TensorMetadata
from ..media.model_file import ModelFile
from ..media.pixels import TensorDetails, parse_image_shape
from ..runtime.memory import allocate
from ..runtime.profiler import measure_seconds
from ..runtime.progress import enable_progress
from .bundles import create_temporary_path, extract_models
from .command import OptionValues, get_path_option, parse_shape
from .decoder_inputs import DecoderStep, find_decoder_step
from .float32_copy import convert_model_to_float32
from .litertlm_bundles import extract_model, is_litertlm_path
from .operations import NodeCollector, Operation

Feeds = Mapping[str, Array]
"""The value of each input, by name."""

_STATEFUL_OPERATOR_WORDS = ("LSTM", "RNN", "SVDF", "VARIABLE")


class Session:
    """Runs `signature` of `interpreter`, or its main graph if `signature` is None."""

    def __init__(self, interpreter: Any, signature: str | None) -> None:
        self.interpreter = interpreter
        self.delegate: Delegate | None = None
        self.partitions: list[Partition] = []
        self.in_place_names: Sequence[str] = ()
        """The signature's inputs that share a buffer with the output of the same name, as KV caches do in LiteRT-LM."""
        self._runner = None if signature is None else interpreter.get_signature_runner(signature)
        self._feeds: Feeds = {}
        self._runner_outputs: Feeds = {}
        self._shared_buffers: dict[str, Array] = {}

    @property
    def inputs(self) -> dict[str, TensorDetails]:
        if self._runner:
            return dict(self._runner.get_input_details())
        return _map_details_by_name(self.interpreter.get_input_details())

    @property
    def outputs(self) -> dict[str, TensorDetails]:
        if self._runner:
            return dict(self._runner.get_output_details())
        return _map_details_by_name(self.interpreter.get_output_details())

    @property
    def uses_float16(self) -> bool:
        """Whether NeonLite runs any partition with float16 arithmetic."""
        return any(partition.settings.uses_float16 for partition in self.partitions)

    @property
    def float32_layers(self) -> tuple[str, ...]:
        """The names of the layers that have left the range of float16, and so run in float32."""
        return self.delegate.report().float32_layers if self.delegate else ()

    def feed(self, feeds: Feeds) -> None:
        """Set the inputs to `feeds`, resizing them if necessary."""
        feeds = self._widen_feeds(feeds)
        if not self._runner:
            details = self.inputs
            resized_names = [name for name, values in feeds.items() if values.shape != tuple(details[name]["shape"])]
            for name in resized_names:
                self.interpreter.resize_tensor_input(details[name]["index"], feeds[name].shape)
            if resized_names or not self._feeds:
                self.interpreter.allocate_tensors()
            for name, values in feeds.items():
                self.interpreter.set_tensor(details[name]["index"], values)
        if self.in_place_names and not self._feeds:
            self._import_shared_buffers(feeds)
        for name, buffer in self._shared_buffers.items():
            buffer[...] = feeds[name]
        self._feeds = {name: values for name, values in feeds.items() if name not in self._shared_buffers}

    def invoke(self) -> None:
        if self._runner:
            self._runner_outputs = self._runner(**self._feeds)
        else:
            self.interpreter.invoke()

    def time_invokes(self, feeds: Feeds, seconds: float, min_count: int = 3, pause: float = 0.02) -> list[float]:
        """Invoke on `feeds` for `seconds` and at least `min_count` times, and return the seconds that each took.

        It first sleeps for `pause` seconds, so that another interpreter's threads stop spinning.
        """
        time.sleep(pause)
        self(feeds)
        durations: list[float] = []
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline or len(durations) < min_count:
            self.feed(feeds)
            durations.append(measure_seconds(self.invoke))
        return durations

    def __call__(self, feeds: Feeds) -> dict[str, Array]:
        """Run on `feeds`, and return the outputs by name."""
        try:
            self.feed(feeds)
            self.invoke()
        except RuntimeError as error:
            shapes = ", ".join(str(list(values.shape)) for values in feeds.values())
            raise ValueError(f"the model cannot run on inputs of shape {shapes}: {error}") from None
        if self._runner:
            return dict(self._runner_outputs)
        return {name: self._read_output(details) for name, details in self.outputs.items()}

    def _import_shared_buffers(self, feeds: Feeds) -> None:
        inputs, outputs = self.inputs, self.outputs
        for name in self.in_place_names:
            values = feeds[name]
            if name in outputs and values.shape == tuple(inputs[name]["shape"]) == tuple(outputs[name]["shape"]):
                self._shared_buffers[name] = allocate(values.nbytes).view(values.dtype).reshape(values.shape)
                import_memory(self._runner, name, self._shared_buffers[name])

    def _widen_feeds(self, feeds: Feeds) -> Feeds:
        """Return `feeds` with float16 values widened where the input is float32, as in a model's float32 copy."""
        widened = {
            name: values.astype(F32)
            for name, values in feeds.items()
            if values.dtype == F16 and self.inputs[name]["dtype"] == F32
        }
        return {**feeds, **widened}

    def _read_output(self, details: TensorDetails) -> Array:
        if 0 in details["shape"]:  # `get_tensor` can reject an empty tensor.
            return np.empty(details["shape"], details["dtype"])
        values: Array = self.interpreter.get_tensor(details["index"])
        return values


class Model:
    """The model file `path`, which may name a member of a bundle, with the `signature` that the command runs.

    A .litertlm bundle stands for its decoder, whose default signature is `decode`.
    `shapes` are the values of `--shape`. The constructor raises `ValueError` for a model that LiteRT cannot run.
    """

    def __init__(self, path: Path, signature: str | None = None, shapes: Sequence[str] = ()) -> None:
        is_from_litertlm = is_litertlm_path(path)
        self.path = extract_model(path) if is_from_litertlm else _resolve_model_path(path)
        if not is_from_litertlm:
            path = self.path
        collector = NodeCollector()
        try:
            interpreter = Interpreter(str(self.path), experimental_delegates=[collector.delegate])
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is truncated or damaged, or too new for this LiteRT: {error}") from None
        require_embedded_weights(self.path)
        self.checksums = tuple(collector.checksums)
        self.operations = collector.operations
        operators = {operation.op for operation in self.operations}
        _require_litert_operators(path, operators)
        self.signatures = list(interpreter.get_signature_list())
        if signature is not None and signature not in self.signatures:
            raise ValueError(f"{path} has no signature '{signature}'; it has {', '.join(self.signatures) or 'none'}")
        if signature is None and is_from_litertlm and self.signatures:
            signature = "decode" if "decode" in self.signatures else self.signatures[0]
        self.signature = signature
        self.is_quantized = any(operation.has_8_bit_arithmetic for operation in self.operations) or any(
            len(details["quantization_parameters"]["scales"]) for details in interpreter.get_tensor_details()
        )
        self.has_float16_tensors = any(operation.has_float16_tensors for operation in self.operations)
        self.has_state = any(word in operator for operator in operators for word in _STATEFUL_OPERATOR_WORDS)
        self.inputs = Session(interpreter, signature).inputs
        self._main_inputs = []
        if signature is None:
            self._main_inputs = [details["index"] for details in interpreter.get_input_details()]
        self.shapes = {name: tuple(map(int, details["shape"])) for name, details in self.inputs.items()}
        for position, text in enumerate(shapes):
            name, _, extents = text.rpartition("=")
            self.shapes[self.resolve_input_name(name or position)] = parse_shape(extents)

    @property
    def decoder_step(self) -> DecoderStep | None:
        """The positions that generated inputs have, if the signature is a language model's."""
        return find_decoder_step(self.shapes)

    @cached_property
    def file(self) -> ModelFile:
        return ModelFile(self.path)

    @cached_property
    def float32_model(self) -> Model:
        """A copy of the model in which float16 tensors are float32, or the model itself if it has none."""
        if not self.has_float16_tensors:
            return self
        path = create_temporary_path(self.path.name)
        path.write_bytes(convert_model_to_float32(self.path.read_bytes()))
        model = Model(path, self.signature)
        model.shapes = self.shapes
        return model

    @cached_property
    def stock_model(self) -> Model:
        """The model itself, or `float32_model` if the stock interpreter cannot run its float16 tensors."""
        if self.has_float16_tensors:
            try:
                self.create_stock_session()(self._make_zero_feeds())
            except (RuntimeError, ValueError):
                return self.float32_model
        return self

    @cached_property
    def detector(self) -> Detector | None:
        """The decoder for the model's boxes, if it is a known kind of object detector."""
        if len(self.inputs) > 1 or not any(map(parse_image_shape, self.shapes.values())):
            return None
        # The outputs have their real shapes only after the tensors are allocated.
        session = self.float32_model._create_session(1, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, [])
        with suppress(RuntimeError):  # If the host lacks an operator, the declared shapes are used.
            session.feed(self._make_zero_feeds())
        return detector_of(self.file, [*session.inputs.values()], [*session.outputs.values()])

    def get_input_metadata(self, name: str) -> TensorMetadata:
        """Return the preprocessing that the model expects for input `name`, as far as that is known."""
        return describe_input(self.file, self.detector, self.inputs[name]["index"], self._main_inputs, len(self.inputs))

    def resolve_input_name(self, key: str | int) -> str:
        """Return the name of the input that has `key` as its name or its position."""
        names = list(self.inputs)
        if key not in (*names, *range(len(names))):
            raise ValueError(f"the model has no input {key!r}; it has {len(names)}: {', '.join(names)}")
        return names[key] if isinstance(key, int) else key

    def load_tuning(self, options: OptionValues) -> Tuning | None:
        """Read the tuning file that `options` names, if any. Raise `ValueError` if it is for another model."""
        path = get_path_option(options, "tuning")
        if not path:
            return None
        tuning = read_tuning(path)
        if self.checksums and (mismatch := tuning.describe_checksum_mismatch(self.checksums[0])):
            raise ValueError(mismatch)
        return tuning

    def find_non_xnnpack_operations(self, feeds: Feeds) -> list[Operation]:
        """Return the nodes that the stock interpreter runs on its builtin kernels, for the shapes of `feeds`."""
        session = self.create_stock_session()
        session(feeds)
        # Only a delegate can read the execution plan, and only one that follows XNNPACK sees the remaining nodes.
        collector = NodeCollector()
        apply_delegate(session.interpreter, collector.delegate)
        remaining_keys = {operation.key for operation in collector.operations}
        return [operation for operation in self.operations if operation.key in remaining_keys]

    def create_stock_session(self, threads: int = 1) -> Session:
        """Return a session of the default interpreter, which uses XNNPACK."""
        return self._create_session(threads, OpResolverType.AUTO, [])

    def create_reference_session(self) -> Session:
        """Return a session on the host's reference kernels, which compute float16 tensors in float32."""
        return self.float32_model._create_session(1, OpResolverType.BUILTIN_REF, [])

    def create_delegated_session(
        self,
        options: OptionValues,
        threads: int = 1,
        uses_reference_kernels: bool = False,
        is_inspected: bool = False,
        takes_all_supported: bool = False,
    ) -> Session:
        """Return a session on NeonLite, which uses `threads` unless `options` or their tuning file give a count.

        `uses_reference_kernels` applies to the nodes that are not delegated. `is_inspected` means that the caller needs
        one program for the whole of each partition, and `takes_all_supported` then sets that field of `NodeSelection`.
        """
        tuning = self.load_tuning(options)
        other_partitions = get_live_partitions()
        options = {"number-of-threads": (tuning and tuning.threads) or threads, **options}
        delegate = create_inspection_delegate(options, takes_all_supported) if is_inspected else Delegate(options)
        resolver = OpResolverType.BUILTIN_REF if uses_reference_kernels else OpResolverType.AUTO
        with enable_progress():
            session = self._create_session(threads, resolver, [delegate])
        session.delegate = delegate
        if self.decoder_step and self.signature is not None:
            session.in_place_names = self.decoder_step.cache_names
        session.partitions = [partition for partition in get_live_partitions() if partition not in other_partitions]
        return session

    def _make_zero_feeds(self) -> Feeds:
        return {name: np.zeros(shape, self.inputs[name]["dtype"]) for name, shape in self.shapes.items()}

    def _create_session(self, threads: int, resolver: Any, delegates: list[Delegate]) -> Session:
        interpreter = Interpreter(
            str(self.path),
            experimental_delegates=delegates,
            num_threads=threads,
            experimental_op_resolver_type=resolver,
        )
        return Session(interpreter, self.signature)


def get_local_options(model: Model | None, options: OptionValues) -> OptionValues:
    """Return `options`, which may be for any target, adapted to load `model` on this CPU without a cache.

    Every target claims the same nodes, so the resulting partitions are also those of the requested target.
    """
    if model:
        model.load_tuning(options)  # It raises an error for another model's tuning.
    reset_options = dict.fromkeys(("target", "reduce-fp32-to-fp16", "tuning", "wait-for-compile"))
    return {**options, **reset_options, "cache-dir": ""}


def _resolve_model_path(path: Path) -> Path:
    """Return the path of the one model that `path` is or contains."""
    model_paths = extract_models(path)
    if len(model_paths) > 1:
        names = ", ".join(model_path.name for model_path in model_paths)
        raise ValueError(f"{path} holds {names}; name one, as in {path}:{model_paths[0].name}")
    [model_path] = model_paths
    with model_path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if not has_model_header(header):
        raise ValueError(f"{model_path} is {'not a TensorFlow Lite model' if header else 'empty'}")
    return model_path


def _require_litert_operators(path: Path, operators: set[str]) -> None:
    """Raise `ValueError` if one of the `operators` of the model `path` needs an Edge TPU or all of TensorFlow."""
    for operator in operators:
        if operator == "edgetpu-custom-op":
            raise ValueError(f"{path} is compiled for an Edge TPU; use the model that it was compiled from")
        if operator.startswith("Flex"):
            raise ValueError(
                f"{path} is a Flex model: its {operator} needs all of TensorFlow; convert it with builtins only"
            )


def _map_details_by_name(tensors: Sequence[TensorDetails]) -> dict[str, TensorDetails]:
    """Return `tensors` by name. A name that is empty or repeated gets the tensor's index as a suffix."""
    names = [details["name"] for details in tensors]
    return {
        name if name and names.count(name) == 1 else f"{name}#{details['index']}": details
        for name, details in zip(names, tensors)
    }
