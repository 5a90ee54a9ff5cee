"""Tests that the generated tables in the docs are current, and that the code examples run."""

import re
import runpy
from pathlib import Path

import neonlite
from neonlite.compiler.backend_registry import REGISTRY

DOCS = Path(__file__).parents[2] / "docs"


def test_generated_tables_are_current():
    pages = dict(runpy.run_path(str(DOCS / "tables.py"))["generate_pages"]())
    assert len(pages) == 2
    for path, expected_text in pages.items():
        assert path.read_text("utf-8") == expected_text, "run `uv run docs/tables.py`"


def test_the_graph_api_examples_run(monkeypatch):
    monkeypatch.setattr(REGISTRY, "backends", neonlite.backends())
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", (DOCS / "graph-api.md").read_text("utf-8"), re.DOTALL):
        exec(example, namespace)
    assert namespace["means"].min() > 1
    assert "NumpySquares" in neonlite.backends()
