"""Lists the nodes of a model that NeonLite leaves to the host, and fails if there are any.

uv run examples/layer_support.py MODEL.tflite
"""

import sys

import neonlite
from ai_edge_litert.interpreter import Interpreter


def main(model: str) -> int:
    delegate = neonlite.Delegate()
    Interpreter(model, experimental_delegates=[delegate])
    nodes = delegate.report().nodes
    unsupported = [node for node in nodes if not node.delegated]
    for node in unsupported:
        print(f"node {node.index}: {node.reason!r}")
    print(f"{len(nodes) - len(unsupported)} of {len(nodes)} nodes are supported")
    return 1 if unsupported else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
