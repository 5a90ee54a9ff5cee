"""Private details of Python and of the host are used in only three packages, and still work as those expect."""

import _thread
import ast
import ctypes
import importlib
import importlib.machinery
import importlib.util
import re
import sys
import threading
from pathlib import Path

import neonlite
import numpy as np
from neonlite.delegate.host import interpreters
from neonlite.runtime.process import cpython
from support.harness import host
from support.models import build_signature_model

ROOT = Path(__file__).parents[2]
PACKAGES = (
    "graph",
    "kernels",
    "runtime",
    "compiler",
    "converter",
    "delegate",
    "network",
    "media",
    "export",
    "cli",
    "api",
)
ALLOWED_PACKAGES = ("runtime/process/", "delegate/host/", "cli/attach/")
DOCUMENTED_NAMES = {"_asdict", "_exit", "_fields", "_make", "_replace"}
"""Public names of the standard library that start with an underscore."""
HOST_ATTRIBUTES = {"_delegates", "_inputs", "_interpreter", "_outputs", "_subgraph_index"}
"""The host's attributes that NeonLite's classes might have too. Host-facing packages use them only on `self`."""
HOST_FACING_PACKAGES = ("delegate/", "media/", "export/", "cli/")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED_NAMES


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def iter_defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr


def iter_private_uses(tree, own_names):
    """Yield the private modules, attributes and C symbols that `tree` uses, other than those in `own_names`."""
    for node in ast.walk(tree):
        attribute = ""
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if is_private(alias.name) or alias.name == "posix")
        elif isinstance(node, ast.ImportFrom) and not node.level:
            if is_private(node.module) or node.module == "posix":
                yield node.module
            yield from (alias.name for alias in node.names if is_private(alias.name))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"^_Py\w+|^_(?:imp|signal)$|\bimport _\w+", node.value)
        elif isinstance(node, ast.Attribute) and not is_self(node.value):
            attribute = node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            attribute = node.args[1].value if isinstance(node.args[1], ast.Constant) else ""
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("vars("):
            attribute = node.slice.value if isinstance(node.slice, ast.Constant) else ""
        if attribute == "pythonapi" or (is_private(attribute) and attribute not in own_names):
            yield attribute


def test_private_details_are_used_only_in_their_packages():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    trees = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text("utf-8")) for path in paths}
    own_names = {name for tree in trees.values() for name in iter_defined_names(tree)}
    uses = set()
    for path, tree in trees.items():
        allowed_names = own_names - HOST_ATTRIBUTES if path.startswith(HOST_FACING_PACKAGES) else own_names
        uses.update((path, name) for name in iter_private_uses(tree, allowed_names))
    assert {("runtime/process/forks.py", "_is_owned"), ("delegate/host/interpreters.py", "_interpreter")} <= uses
    assert sorted((path, name) for path, name in uses if not path.startswith(ALLOWED_PACKAGES)) == []


def test_rlock_releases_and_restores_all_recursion_levels():
    lock = _thread.RLock()
    with lock, lock:
        state = lock._release_save()
        assert state and not lock._is_owned()
        lock._acquire_restore(state)
        assert lock._is_owned()
    assert not lock._is_owned()
    lock.acquire()
    lock._at_fork_reinit()
    assert not lock._is_owned()


def test_threading_has_its_thread_table():
    main_thread = threading.main_thread()
    assert threading._active[main_thread.ident] is main_thread
    assert issubclass(threading._DummyThread, threading.Thread)
    if sys.version_info < (3, 13):  # Later versions need no `restore_main_thread`.
        assert {"_ident", "_native_id", "_tstate_lock"} <= vars(main_thread).keys()


def test_cpython_has_the_names_that_the_plugin_library_uses():
    assert cpython.get_python_function_address(cpython.IS_MAIN_THREAD_FUNCTION)
    assert cpython.get_python_function_address(cpython.TRUE_SYMBOL) == id(True)
    assert importlib.import_module(cpython.IMPORT_LOCK_MODULE).lock_held() is False
    assert cpython.SIGNAL_MODULE in sys.builtin_module_names


def test_python_has_the_names_that_the_exec_hooks_use():
    assert sys.modules["_frozen_importlib"].module_from_spec is importlib.util.module_from_spec
    assert sys.modules["_frozen_importlib_external"].PathFinder is importlib.machinery.PathFinder
    library = ctypes.CDLL(None)
    assert isinstance(library.getpid, library._FuncPtr)
    assert (library.getpid._flags_, library.getpid._restype_) == (library._func_flags_, ctypes.c_int)


def test_host_interpreter_has_its_private_attributes():
    model = build_signature_model("NEG").to_bytes()
    delegate = neonlite.Delegate()
    interpreter = host.Interpreter(model_content=model, experimental_delegates=[delegate])
    interpreter.allocate_tensors()
    assert list(interpreters.get_delegates(interpreter)) == [delegate]
    assert interpreters.get_model_content(interpreter) == model
    assert not interpreters.is_signature_runner(interpreter)
    [index] = interpreters.get_native_interpreter(interpreter).InputIndices()
    assert not interpreters.has_tensor_views(interpreter)
    view = interpreter.tensor(index)()
    assert isinstance(view, np.ndarray) and interpreters.has_tensor_views(interpreter)


def test_host_signature_runner_has_its_private_attributes():
    model = build_signature_model("NEG").to_bytes()
    interpreter = host.Interpreter(model_content=model)
    runner = interpreter.get_signature_runner()
    assert interpreters.is_signature_runner(runner)
    assert interpreters.get_runner_interpreter(runner) is interpreter
    assert interpreters.get_runner_native_interpreter(runner) is interpreters.get_native_interpreter(interpreter)
    assert interpreters.get_runner_subgraph_index(runner) == 0
    inputs, outputs = interpreters.get_runner_io(runner)
    assert inputs == {name: details["index"] for name, details in runner.get_input_details().items()}
    assert dict(outputs) == {name: details["index"] for name, details in runner.get_output_details().items()}
