"""Tests that `neonlite exec` attaches the delegate to a program, and changes nothing else in its behavior."""

import json
import os
import platform
import shutil
import signal
import sys
from pathlib import Path

import neonlite.cli
import pytest
from support.commands import EXEC, run_command
from support.harness import HOST, HOST_MODULE
from support.models import build_small_network
from support.subprocesses import enable_child_subreaper, install_worker_hook

ATTACH_DIRECTORY = Path(neonlite.cli.__file__).with_name("attach")
LOAD = f"""
import sys
from {HOST_MODULE} import Interpreter
interpreter = Interpreter(sys.argv[1])
"""
RUN = """
interpreter.resize_tensor_input(0, [2, 7, 7, 3])
interpreter.allocate_tensors()
interpreter.invoke()
print([node.delegated for delegate in interpreter._delegates for node in delegate.report().nodes])
"""
ASSERT_NO_CHILD = """
import os
try:
    os.wait()
except ChildProcessError:
    pass
else:
    exit(1)
"""
ATTACHED_OUTPUT = "[True, True, True]\n"
UNATTACHED_OUTPUT = "[]\n"
ATTACHED_MESSAGE = "neonlite: attached to model.tflite: 3 of 3 nodes, in 1 partition"


@pytest.fixture
def run_program(save_model, tmp_path):
    """Return a function that runs the Python `source` under the command `prefix`, with a model as its argument."""
    model_path = save_model(build_small_network())

    def run_source(*prefix, source=LOAD + RUN, **environment):
        (tmp_path / "program.py").write_text(source)
        command = [*prefix, sys.executable, tmp_path / "program.py", model_path]
        return run_command(*command, env={**os.environ, "PYTHONWARNINGS": "ignore::FutureWarning", **environment})

    return run_source


def get_diagnostics(result):
    """Return the lines of `result.stderr`, without the host's INFO lines."""
    return [line for line in result.stderr.splitlines() if not line.startswith("INFO")]


def read_signal_masks(*prefix, **settings):
    """Return the ignored and blocked signals of a process that runs under the command `prefix`."""
    return run_command(*prefix, "grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status", **settings).stdout.splitlines()


def ignore_and_block_signals():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGPIPE])


def test_the_program_inherits_ignored_and_blocked_signals():
    setups = (None, ignore_and_block_signals)
    expected = [read_signal_masks(preexec_fn=setup) for setup in setups]
    assert expected[0] != expected[1]
    assert [read_signal_masks(*EXEC, "--", preexec_fn=setup) for setup in setups] == expected


@pytest.mark.parametrize("name", ["PIPE", "XFSZ"])
def test_signals_that_python_ignores_get_their_default_action(name):
    ignoring_shell = ["sh", "-c", f"trap '' {name}; exec \"$@\"", "sh"]
    assert read_signal_masks(*ignoring_shell, *EXEC, "--") == read_signal_masks()
    assert read_signal_masks(*EXEC, "--", *ignoring_shell) == read_signal_masks(*ignoring_shell) != read_signal_masks()


PRINT_IMPORTED_MODULES = """
specs = {name: getattr(module, "__spec__", None) for name, module in sys.modules.items()}
print(*(name for name, spec in specs.items() if getattr(spec, "has_location", False)))
"""


@pytest.mark.parametrize("scenario", ["before", "after", "PYTHONPATH"])
def test_a_program_may_shadow_any_module_that_only_neonlite_imports(run_program, tmp_path, scenario):
    """The program imports its modules before or after it loads the model, or it finds them through PYTHONPATH."""

    def list_imported_modules(*prefix):
        result = run_program(*prefix, source=LOAD + RUN + PRINT_IMPORTED_MODULES)
        return set(result.stdout.splitlines()[1].split())

    baseline_modules = list_imported_modules()
    added_modules = list_imported_modules(*EXEC, "--cache-dir=", "--") - baseline_modules
    shadowed_modules = {name for name in added_modules if name.isidentifier() and not name.startswith("_")}
    shadowed_modules -= {"neonlite", "sitecustomize"}
    shadowed_modules |= {"json", "signal", "logging"} - baseline_modules
    assert {"logging", "hashlib"} - baseline_modules <= shadowed_modules

    module_directory = tmp_path / "modules" if scenario == "PYTHONPATH" else tmp_path
    module_directory.mkdir(exist_ok=True)
    for name in shadowed_modules:
        # Python calls `threading._shutdown` at exit.
        (module_directory / f"{name}.py").write_text("IS_OWN = True\ndef _shutdown(): pass")
    imports = "".join(f"from {name} import IS_OWN\n" for name in sorted(shadowed_modules))
    source = LOAD + imports + RUN + imports
    if scenario == "before":
        source = imports + source
    result = run_program(*EXEC, "--json", "--cache-dir=", "--", source=source, PYTHONPATH=str(tmp_path / "modules"))
    assert (result.returncode, result.stdout) == (0, ATTACHED_OUTPUT), result.stderr
    [report] = get_diagnostics(result)
    assert report.startswith('{"nodes":')


@pytest.mark.parametrize("name", ["signal", "json", "secrets"])
def test_neonlites_dependencies_do_not_import_a_shadowing_module(run_program, tmp_path, name):
    (tmp_path / f"{name}.py").write_text("IS_OWN = True")
    source = f"from {name} import IS_OWN" + LOAD + RUN
    if run_program(source=source).returncode:
        pytest.skip(f"this numpy needs the standard {name} module, so the program also fails without NeonLite")
    result = run_program(*EXEC, "--cache-dir=", "--", source=source)
    assert (result.stdout, get_diagnostics(result)) == (ATTACHED_OUTPUT, [ATTACHED_MESSAGE])


def test_a_program_may_shadow_a_package_and_otherwise_keeps_the_builtin_import(run_program, tmp_path):
    source = LOAD + RUN + "print(type(__import__).__name__)"
    assert run_program(*EXEC, "--", source=source).stdout == ATTACHED_OUTPUT + "builtin_function_or_method\n"
    (tmp_path / "multiprocessing").mkdir()
    (tmp_path / "multiprocessing" / "__init__.py").touch()
    (tmp_path / "multiprocessing" / "shared_memory.py").write_text("IS_OWN = True")
    imports = "from multiprocessing.shared_memory import IS_OWN\n"
    assert run_program(*EXEC, "--", source=imports + LOAD + RUN + imports).stdout == ATTACHED_OUTPUT


def test_nested_exec_with_two_installations_attaches_once_and_runs_sitecustomize_once(run_program, tmp_path):
    other_installation = shutil.copytree(ATTACH_DIRECTORY, tmp_path / "other")
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    (site_directory / "sitecustomize.py").write_text("import sys; sys.run_count = getattr(sys, 'run_count', 0) + 1")
    nested_exec = [*EXEC, "--last-delegate-node-index=0", "--", *EXEC, "--json", "--"]
    source = LOAD + RUN + "print(sys.run_count)"
    result = run_program(*nested_exec, source=source, PYTHONPATH=f"{other_installation}:{site_directory}")
    assert (result.stdout, len(get_diagnostics(result))) == (ATTACHED_OUTPUT + "1\n", 1), result.stderr


@pytest.mark.parametrize(
    ("flags", "injected_fault", "cause"),
    [
        ([], "import sys; sys.modules['_cffi_backend'] = None", "cannot import it"),
        ([], "import sys; sys.modules['_cffi_backend'] = object()", "cannot import it"),
        ([], "open(__file__.replace('program.py', 'neonlite.py'), 'w').write('print(0)')", "has its name"),
        (["--quiet"], "import neonlite.delegate.injected_delegate as module; module.InjectedDelegate = int", "int()"),
    ],
)
def test_a_failure_to_attach_prints_one_line_and_the_program_continues(run_program, flags, injected_fault, cause):
    result = run_program(*EXEC, *flags, "--", source=injected_fault + LOAD + LOAD + RUN)
    [line] = get_diagnostics(result)
    assert (
        (result.returncode, result.stdout) == (0, UNATTACHED_OUTPUT)
        and line.startswith("neonlite: not attached")
        and cause in line
    )


# 65 is PR_SET_MDWE, and 1 is PR_MDWE_REFUSE_EXEC_GAIN.
DENY_EXECUTABLE_MEMORY = "import ctypes; assert not ctypes.CDLL(None).prctl(65, *map(ctypes.c_long, (1, 0, 0, 0)))"


@pytest.mark.internal_failure
@pytest.mark.nothing_delegated
@pytest.mark.parametrize("flag", ["--quiet", "--json", "--cache-dir="])
def test_a_process_without_executable_memory_gets_one_line_with_the_cause(run_program, flag):
    if run_program(source=DENY_EXECUTABLE_MEMORY).returncode:
        pytest.skip("this kernel has no PR_SET_MDWE")
    result = run_program(*EXEC, flag, "--", source=DENY_EXECUTABLE_MEMORY + LOAD + RUN)
    [line] = get_diagnostics(result)
    assert (
        result.stdout == UNATTACHED_OUTPUT
        and line.startswith("neonlite: not attached")
        and "cannot be made executable" in line
    )


@pytest.mark.internal_failure
@pytest.mark.nothing_delegated
def test_a_failed_compiler_gets_one_line_with_the_cause(run_program, tmp_path):
    site_directory = install_worker_hook(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)")
    source = f"import os; os.environ['PYTHONPATH'] = {str(site_directory)!r}" + LOAD + RUN
    result = run_program(*EXEC, "--cache-dir=", "--", source=source)
    [line] = get_diagnostics(result)
    assert (
        result.stdout == UNATTACHED_OUTPUT and line.startswith("neonlite: not attached") and "process has ended" in line
    )


@pytest.mark.nothing_delegated
def test_a_model_with_no_delegated_node_is_not_reported_as_attached(run_program):
    [line] = get_diagnostics(run_program(*EXEC, "--first-delegate-node-index=9", "--"))
    assert line.startswith("neonlite: not attached to model.tflite, since no node can be delegated (node 0, CONV_2D")


@pytest.mark.skipif(HOST == "tflite_runtime", reason="tflite-runtime has no flag for the latest features")
@pytest.mark.parametrize("resolver", ["AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"])
def test_xnnpack_with_its_latest_features_gets_only_the_declined_nodes(run_program, resolver):
    source = f"""
import sys
from {HOST_MODULE} import Interpreter, OpResolverType
interpreter = Interpreter(
    sys.argv[1],
    experimental_op_resolver_type=OpResolverType.{resolver},
    experimental_default_delegate_latest_features=True,
)
{RUN}
print(sum(operator["op_name"] == "DELEGATE" for operator in interpreter._get_ops_details()))
"""
    assert run_program(*EXEC, "--", source=source).stdout == ATTACHED_OUTPUT + "1\n"
    assert run_program(*EXEC, "--last-delegate-node-index=0", "--", source=source).stdout == "[True, False, False]\n2\n"


def test_exceptions_propagate_to_the_program(run_program):
    result = run_program(*EXEC, "--", source=LOAD.replace("sys.argv[1]", "'missing.tflite'"))
    assert "ValueError: Could not open" in result.stderr and "neonlite:" not in result.stderr
    result = run_program(*EXEC, "--disable-tflite-runtime-fallback", "--last-delegate-node-index=0", "--")
    assert result.returncode == 1 and "fallback is off" in result.stderr
    alarm_during_import = """
import signal, sys
def raise_timeout(*_):
    raise TimeoutError("from the handler")
signal.signal(signal.SIGALRM, raise_timeout)
def on_event(event, details):
    if event == "import" and details[0] == "_cffi_backend":
        signal.raise_signal(signal.SIGALRM)
sys.addaudithook(on_event)
"""
    result = run_program(*EXEC, "--", source=alarm_during_import + LOAD)
    assert result.stderr.splitlines()[-1] == "TimeoutError: from the handler"


def test_an_exception_from_a_signal_handler_leaks_no_import_lock(run_program):
    source = """
import random, signal, sys
[attacher] = [finder._attacher for finder in sys.meta_path if hasattr(finder, "_attacher")]
attacher._import_error = "a failed import is looked up under the lock at each load"
def raise_interrupt(*_):
    raise KeyboardInterrupt
signal.signal(signal.SIGALRM, raise_interrupt)
for _ in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
        while True:
            attacher._import_once()
    except KeyboardInterrupt:
        assert not attacher._import_lock._is_owned()
"""
    result = run_program(*EXEC, "--quiet", "--", source=source)
    assert result.returncode == 0, result.stderr


def test_one_line_reports_the_status_of_each_model(run_program):
    load_with_resolvers = f"""
from {HOST_MODULE} import OpResolverType
for name in ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    Interpreter(model_content=open(sys.argv[1], "rb").read(), experimental_op_resolver_type=OpResolverType[name])
"""
    assert get_diagnostics(run_program(*EXEC, "--", source=LOAD + LOAD + load_with_resolvers)) == [
        ATTACHED_MESSAGE,
        "neonlite: left a model in memory alone, since the program asks for the reference kernels",
        ATTACHED_MESSAGE.replace("model.tflite", "a model in memory"),
    ]
    assert get_diagnostics(run_program(*EXEC, "--quiet", "--", source=LOAD + load_with_resolvers)) == []


@pytest.mark.parametrize(
    ("prefix", "source", "creates_interpreter"),
    [
        ([], "pass", False),
        ([], "import os; os._exit(0)", False),
        (["sh", "-c", '"$1" -I "$2" "$3"; exit', "sh"], LOAD, False),
        (["sh", "-c", '"$1" -c pass; "$@"; exit', "sh"], LOAD, True),
        ([], f"import subprocess, sys; subprocess.run([sys.executable, '-c', {LOAD!r}, sys.argv[1]])", True),
        ([], ASSERT_NO_CHILD, False),
    ],
)
def test_a_program_that_creates_no_interpreter_gets_a_warning_at_exit(
    run_program, tmp_path, prefix, source, creates_interpreter
):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    result = run_program(*EXEC, "--", *prefix, source=source, TMPDIR=str(temporary_directory))
    [line] = get_diagnostics(result)
    assert result.returncode == 0
    if creates_interpreter:
        assert line == ATTACHED_MESSAGE
    else:
        assert "made no interpreter" in line
    assert not list(temporary_directory.iterdir())


def test_a_subreaper_has_no_child_to_wait_for():
    result = run_command(*EXEC, "--", sys.executable, "-c", ASSERT_NO_CHILD, preexec_fn=enable_child_subreaper)
    assert result.returncode == 0 and "made no interpreter" in result.stderr


def test_a_library_with_a_statically_linked_host_is_reported(run_program, tmp_path):
    (tmp_path / "mediapipe.py").touch()
    first, last = get_diagnostics(run_program(*EXEC, "--", source="import mediapipe"))
    assert "left MediaPipe's models alone" in first and "made no interpreter" in last


def test_options_for_another_model_do_not_prevent_attaching(run_program, tmp_path):
    fields = json.loads((Path(__file__).parents[1] / "stored" / "tuning-version-1.json").read_bytes())
    fields |= {"checksums": ["0"], "float16": [], "target": f"{platform.machine()} portable"}
    tuning_path = tmp_path / "tuning.json"
    tuning_path.write_text(json.dumps(fields))
    result = run_program(*EXEC, "--keep-tensors=absent", f"--tuning={tuning_path}", "--target=portable", "--")
    [line] = get_diagnostics(result)
    assert (
        result.stdout == ATTACHED_OUTPUT
        and line.startswith(ATTACHED_MESSAGE)
        and "absent" in line
        and "the tuning is for" in line
    )


@pytest.mark.skipif(HOST != "ai_edge_litert", reason="only LiteRT has CompiledModel")
def test_exec_attaches_to_a_compiled_model(run_program):
    source = """
import sys, numpy as np
from ai_edge_litert.compiled_model import CompiledModel, Environment, HardwareAccelerator
path = sys.argv[1]
for model in (
    CompiledModel.from_file(path),
    CompiledModel.from_buffer(open(path, "rb").read(), HardwareAccelerator.CPU, Environment.create()),
):
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(np.linspace(-1, 1, 108, dtype=np.float32))
    model.run_by_index(0, inputs, outputs)
    print(outputs[0].read(10, np.float32).round(3))
"""
    result = run_program(*EXEC, "--", source=source)
    assert (result.returncode, result.stdout) == (0, run_program(source=source).stdout), result.stderr
    messages = [line for line in get_diagnostics(result) if line.startswith("neonlite")]
    assert messages == [ATTACHED_MESSAGE, ATTACHED_MESSAGE.replace("model.tflite", "a model in memory")]
