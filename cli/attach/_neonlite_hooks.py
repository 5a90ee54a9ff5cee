"""The patches that `neonlite exec` applies to each module through which a program can load a model."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._neonlite_attacher import Attacher

_HAS_OWN_DELEGATE = "the program gives it a delegate of its own"
_USES_REFERENCE_KERNELS = "the program asks for the reference kernels"
_LATEST_FEATURES = "experimental_default_delegate_latest_features"
_CPU_ACCELERATOR = 1


def patch_interpreter(module: Any, attacher: Attacher) -> None:
    """Make `module.Interpreter` load its model through `attacher`."""
    construct: Any = getattr(getattr(module, "Interpreter", None), "__init__", None)
    parameters = _get_parameter_names(construct)
    if "experimental_delegates" not in parameters:  # The class is a mock of the program's, or is already patched.
        return

    def construct_with_delegate(*arguments: Any, **keywords: Any) -> None:
        values = dict(zip(parameters, arguments), **keywords)
        if len(values) != len(arguments) + len(keywords):  # The host raises its own `TypeError`.
            construct(*arguments, **keywords)
            return
        skip_conditions = {
            _HAS_OWN_DELEGATE: values.get("experimental_delegates"),
            _USES_REFERENCE_KERNELS: getattr(values.get("experimental_op_resolver_type"), "name", "") == "BUILTIN_REF",
            "the program asks to preserve all tensors": values.get("experimental_preserve_all_tensors"),
        }
        overrides: dict[str, Any] = {}
        if values.get(_LATEST_FEATURES):
            # This flag applies XNNPACK first, whatever the resolver. The default resolver applies it last.
            overrides = {_LATEST_FEATURES: False, "experimental_op_resolver_type": module.OpResolverType.AUTO}
        attacher.load_model(
            _get_model_name(values.get("model_path")),
            skip_conditions,
            lambda delegate: construct(**dict(values, **overrides, experimental_delegates=[delegate])),
            lambda: construct(*arguments, **keywords),
            recovers_intermediates=True,
        )

    module.Interpreter.__init__ = _update_wrapper(construct_with_delegate, construct)


def patch_compiled_model(module: Any, attacher: Attacher) -> None:
    """Make the factories of `module.CompiledModel` load their model through `attacher`."""
    for name in ("from_file", "from_buffer"):
        factory = getattr(getattr(getattr(module, "CompiledModel", None), name, None), "__func__", None)
        if factory and not hasattr(factory, "__wrapped__"):
            setattr(module.CompiledModel, name, classmethod(_wrap_model_factory(factory, attacher)))


def _wrap_model_factory(factory: Any, attacher: Attacher) -> Any:
    parameters = _get_parameter_names(factory)

    def create_with_delegate(*arguments: Any, **keywords: Any) -> Any:
        values = dict(zip(parameters, arguments), **keywords)
        if len(values) != len(arguments) + len(keywords):  # The host raises its own `TypeError`.
            return factory(*arguments, **keywords)
        options = values.get("options")
        accelerators = getattr(options, "hardware_accelerators", values.get("hardware_accel"))
        kernel_mode = getattr(getattr(options, "cpu_options", None), "kernel_mode", None)
        skip_conditions = {
            "this LiteRT's CompiledModel takes no environment": "environment" not in parameters,
            _HAS_OWN_DELEGATE: hasattr(values.get("environment"), "_delegate"),  # It is a `neonlite.Environment`.
            "the program asks for a GPU or an NPU": accelerators not in (None, _CPU_ACCELERATOR),
            _USES_REFERENCE_KERNELS: getattr(kernel_mode, "name", "") == "REFERENCE",
        }
        return attacher.load_model(
            _get_model_name(values.get("model_path")),
            skip_conditions,
            lambda delegate: factory(**dict(values, environment=delegate.create_environment())),
            lambda: factory(*arguments, **keywords),
        )

    return _update_wrapper(create_with_delegate, factory)


def patch_ctypes(ctypes: Any, attacher: Attacher) -> None:
    """Observe the calls that the program makes to TensorFlow Lite's C library through the module `ctypes`.

    Each function must remain a ctypes function, so that the program can set its `argtypes` and `restype`. That takes a
    subclass of the library's private `_FuncPtr`, which tests/process/test_private_details.py checks.
    """
    if not hasattr(ctypes, "CDLL"):
        return
    get_function = ctypes.CDLL.__getitem__
    observer = _CApiObserver(ctypes, attacher)

    def get_observed_function(library: Any, name: Any) -> Any:
        function = get_function(library, name)
        on_return = getattr(observer, name, None) if isinstance(name, str) and name.startswith("TfLite") else None
        if on_return is None:
            return function

        def call(self: Any, *arguments: Any) -> Any:
            result = library._FuncPtr.__call__(self, *arguments)
            on_return(library, result, *arguments)
            return result

        members = {"_flags_": function._flags_, "_restype_": function._restype_, "__call__": call}
        function_class = type(library._FuncPtr)("_FuncPtr", (library._FuncPtr,), members)
        function = function_class((name, library))
        function.__name__ = name
        return function

    ctypes.CDLL.__getitem__ = _update_wrapper(get_observed_function, get_function)


class _CApiObserver:
    """Each public method runs after the C function of its name, with the library, the result and the arguments."""

    def __init__(self, ctypes: Any, attacher: Attacher) -> None:
        self._ctypes = ctypes
        self._attacher = attacher
        self._model_names: dict[int, str] = {}
        self._options_with_delegates: set[int] = set()
        self._delegates: dict[int, Any] = {}
        """Keeps each interpreter's delegate alive, by the interpreter's address."""

    def TfLiteModelCreateFromFile(self, _library: Any, model: Any, path: Any) -> None:
        self._model_names[self._get_address(model)] = _get_model_name(getattr(path, "value", path))

    def TfLiteModelDelete(self, _library: Any, _result: Any, model: Any) -> None:
        self._model_names.pop(self._get_address(model), None)

    def TfLiteInterpreterOptionsAddDelegate(self, _library: Any, _result: Any, options: Any, _delegate: Any) -> None:
        self._options_with_delegates.add(self._get_address(options))

    def TfLiteInterpreterOptionsDelete(self, _library: Any, _result: Any, options: Any) -> None:
        self._options_with_delegates.discard(self._get_address(options))

    def TfLiteInterpreterDelete(self, _library: Any, _result: Any, interpreter: Any) -> None:
        self._delegates.pop(self._get_address(interpreter), None)

    def TfLiteInterpreterCreate(self, library: Any, interpreter: Any, model: Any, options: Any) -> None:
        """Apply a delegate to the new `interpreter`. XNNPACK is applied later, when the tensors are allocated."""
        address = self._get_address(interpreter)
        if not address:
            return
        to_pointer = self._ctypes.c_void_p

        def apply_delegate(delegate: Any) -> None:
            modify_graph = library["TfLiteInterpreterModifyGraphWithDelegate"]
            self._delegates[address] = delegate
            status = modify_graph(to_pointer(address), to_pointer(delegate._get_native_delegate_pointer()))
            if status:
                raise RuntimeError(f"TfLiteInterpreterModifyGraphWithDelegate failed with status {status}")

        can_modify_graph = hasattr(library, "TfLiteInterpreterModifyGraphWithDelegate")
        skip_conditions = {
            _HAS_OWN_DELEGATE: self._get_address(options) in self._options_with_delegates,
            "this build of the library takes no delegate once an interpreter is made": not can_modify_graph,
        }
        name = self._model_names.get(self._get_address(model), _get_model_name(None))
        self._attacher.load_model(name, skip_conditions, apply_delegate, lambda: None)

    def _get_address(self, pointer: Any) -> int:
        return self._ctypes.cast(pointer, self._ctypes.c_void_p).value or 0


def create_unsupported_notice(library_name: str) -> Callable[[Any, Attacher], None]:
    """Return a patch that only reports that no delegate can be attached to the models of `library_name`."""
    reason = "it has TensorFlow Lite built in, with no way to add a delegate"
    return lambda _, attacher: attacher.print_once(f"left {library_name}'s models alone, since {reason}")


def _get_model_name(path: Any) -> str:
    is_path = isinstance(path, (str, bytes, os.PathLike)) and path
    return os.path.basename(os.fsdecode(path)) if is_path else "a model in memory"


def _get_parameter_names(function: Any) -> tuple[str, ...]:
    code = getattr(function, "__code__", None)
    return tuple(code.co_varnames[: code.co_argcount]) if code else ()


def _update_wrapper(wrapper: Any, original: Any) -> Any:
    """Do what `functools.update_wrapper` does, without importing a module that the program may shadow."""
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(wrapper, name, getattr(original, name))
    wrapper.__wrapped__ = original
    return wrapper
