"""`neonlite.environment()` on a LiteRT release that NeonLite has not been tested with."""

import platform

import pytest
from neonlite.delegate.plugin.shim import build_plugin_library
from neonlite.kernels.targets import PYTHON_BASELINES
from support.markers import requires_litert
from support.subprocesses import run_in_subprocess

pytestmark = [requires_litert, pytest.mark.slow]

SCRIPT = """
    import ai_edge_litert
    from neonlite.delegate import environments
    from support.harness import load_compiled_model

    ai_edge_litert.__version__ = "9.9.9"
    if directory := os.environ.get("ACCELERATOR_DIRECTORY"):
        environments.accelerator_folder = lambda: directory
    try:
        environment = neonlite.environment()
    except RuntimeError as error:
        print(error)
    else:
        model = load_compiled_model(build_small_network().to_bytes(), environment)
        print(str(environment.report()).splitlines()[-1])
"""


def test_unknown_release_that_accepts_the_accelerator_delegates():
    assert " ".join(run_in_subprocess(SCRIPT)) == "3 of 3 nodes delegated"


def test_release_that_rejects_the_accelerator_struct_raises(tmp_path):
    """The installed LiteRT rejects a struct with another major version, as 2.1.6 rejects the real one."""
    [target] = (target for target in PYTHON_BASELINES if target.machine == platform.machine())
    accelerator = build_plugin_library(target)
    major_version = (999).to_bytes(2, "little")
    data = accelerator.data[:2] + major_version + accelerator.data[4:]
    accelerator._replace(data=data).write(tmp_path / "libLiteRtGpuAccelerator.so")
    message = " ".join(run_in_subprocess(SCRIPT, ACCELERATOR_DIRECTORY=str(tmp_path)))
    assert message.startswith("ai-edge-litert 9.9.9 does not load NeonLite's accelerator")
