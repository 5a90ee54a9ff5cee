"""Generates the plugin library and the native routines as the package is built. The rest is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent.absolute()
SUBPACKAGES = ("graph", "kernels", "runtime", "compiler", "converter", "delegate", "network", "media", "export", "cli")
PACKAGE_ROOTS = {"neonlite": "api", "_neonlite_launcher": "cli/launcher"} | {
    f"neonlite.{name}": name for name in SUBPACKAGES
}
PACKAGES = {"neonlite", "_neonlite_launcher"} | {
    ".".join(("neonlite", *path.parent.relative_to(ROOT).parts))
    for name in SUBPACKAGES
    for path in (ROOT / name).rglob("*.py")
    if path.parent.name != "launcher"
}
# numpy 2.4 is the last with wheels for Python 3.11. To install for such a Pi, uv would compile a later one.
GENERATOR_NEEDS = [f"numpy>=1.24{',<2.5' * (sys.version_info < (3, 15))}", "cffi>=1.15", "llvmlite>=0.45"]
NATIVE_PARTS = "import numpy, _cffi_backend, llvmlite.binding"
IMPORTABLE = f"""
import sys, types
sys.modules["neonlite"] = types.ModuleType("neonlite")
sys.modules["neonlite"].__path__ = [{str(ROOT)!r}]
"""
GENERATE = "import neonlite.delegate.prebuild as p, pathlib; p.prebuild(pathlib.Path(sys.argv[1]))"


class BuildWithLibrary(build_py):
    def run(self):
        super().run()
        python = [sys.executable]
        # Under `uv pip install --python-platform`, even this build gets the other machine's wheels.
        if "UV" in os.environ and subprocess.run([*python, "-c", NATIVE_PARTS], capture_output=True).returncode:
            needs = [f"--with={need}" for need in GENERATOR_NEEDS]
            python = [os.environ["UV"], "run", "--no-project", "--isolated", *needs, "python"]
        package = ROOT if self.editable_mode else Path(self.build_lib, "neonlite")
        subprocess.run([*python, "-c", IMPORTABLE + GENERATE, package], check=True)


# Before anything is asked for: llvmlite has no 32-bit wheel, and its failure to build would explain nothing.
if sys.maxsize < 2**32:
    exec(IMPORTABLE)
    from neonlite.kernels.targets import describe_unsupported_platform

    sys.exit(describe_unsupported_platform())

setup(
    packages=sorted(PACKAGES),
    package_dir=PACKAGE_ROOTS,
    cmdclass={"build_py": BuildWithLibrary},
    setup_requires=GENERATOR_NEEDS,
)
