"""Skip conditions that several test modules use."""

from importlib.metadata import version

import pytest

from support.harness import HOST

requires_litert = pytest.mark.skipif(HOST != "ai_edge_litert", reason="older hosts do not load these versions")
requires_litert_2_5 = pytest.mark.skipif(
    HOST != "ai_edge_litert" or [int(part) for part in version("ai-edge-litert").split(".")[:2]] < [2, 5],
    reason="this needs LiteRT 2.5",
)
