"""The package declares its dependencies, its imports have no cycles, and tests share code only through support/.

Imports under TYPE_CHECKING and inside functions count like any others.
"""

import ast
import functools
import graphlib
import importlib.util
import re
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE_ORDER = (
    "graph",
    "kernels",
    "runtime",
    "compiler",
    "converter",
    "network",
    "delegate",
    "media",
    "export",
    "cli",
)
"""Each package may import only those before it. api/, which is the package `neonlite` itself, may import any."""


@functools.cache
def find_modules():
    """Return the path of each module of the package, by its name."""
    paths = {}
    for directory in (*PACKAGE_ORDER, "api"):
        for path in (ROOT / directory).rglob("*.py"):
            parts = path.relative_to(ROOT / "api" if directory == "api" else ROOT).with_suffix("").parts
            paths[".".join(("neonlite", *parts)).removesuffix(".__init__")] = path
    return paths


@functools.cache
def list_imports(module):
    """Return the absolute names of the modules that `module` imports."""
    path = find_modules()[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    imports = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{parent}.{alias.name}"
                imports.add(submodule if submodule in find_modules() else parent)
    return imports


def get_package_rank(module):
    """Return the index in `PACKAGE_ORDER` of the package that contains `module`. api/ ranks last."""
    package = module.removeprefix("neonlite.").partition(".")[0]
    return PACKAGE_ORDER.index(package) if package in PACKAGE_ORDER else len(PACKAGE_ORDER)


def normalize_distribution_name(name):
    return re.sub(r"[-_.]", "-", name).lower()


def test_every_import_is_a_declared_dependency():
    imported = {name.partition(".")[0] for module in find_modules() for name in list_imports(module)}
    third_party = {name for name in imported - sys.stdlib_module_names if "neonlite" not in name}
    distributions = metadata.packages_distributions()
    required = {normalize_distribution_name(distributions.get(name, [name])[0]) for name in third_party}
    requirements = [requirement for requirement in metadata.requires("neonlite") if "extra ==" not in requirement]
    assert required == {normalize_distribution_name(re.match(r"[\w.-]+", text)[0]) for text in requirements}


def test_a_package_imports_only_earlier_packages():
    violations = [
        f"{module} imports {imported}"
        for module in find_modules()
        for imported in list_imports(module) & find_modules().keys()
        if get_package_rank(imported) > get_package_rank(module)
    ]
    assert not violations, "\n".join(violations)


def test_modules_have_no_import_cycle():
    graph = {module: list_imports(module) & find_modules().keys() for module in find_modules()}
    graphlib.TopologicalSorter(graph).prepare()  # It raises a CycleError that lists the modules.


def test_nothing_imports_a_test_module():
    """A test module may import itself in the source of a subprocess, so this searches the text."""
    pattern = re.compile(r"\b(?:from|import) (?:[\w.]+(?:\.| import ))?(test_\w+)")
    violations = [
        f"{path.relative_to(ROOT)} imports {name}"
        for directory in ("tests", "benchmarks")
        for path in (ROOT / directory).rglob("*.py")
        for name in pattern.findall(path.read_text("utf-8"))
        if name != path.stem
    ]
    assert not violations, "\n".join(violations)
