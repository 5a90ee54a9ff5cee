"""Exports models as shared libraries, and loads those libraries as delegates."""

from pathlib import Path

from neonlite.delegate.options import parse_options
from neonlite.export.interface import render_header
from neonlite.export.library import ExportRequest, write_library

from support.harness import create_delegated_interpreter, host
from support.net import serialize_model

ROOT = Path(__file__).parents[2]


STRICT = {"disable-tflite-runtime-fallback": "true"}


def load_with_library(library, net, options=STRICT, **settings):
    """Return an interpreter for `net` with the exported `library` as its delegate. `settings` go to the interpreter."""
    return create_delegated_interpreter(serialize_model(net), host.load_delegate(str(library), options), **settings)


def list_delegate_nodes(interpreter):
    """Return the details of the interpreter's DELEGATE nodes, which may include XNNPACK's."""
    return [details for details in interpreter._get_ops_details() if details["op_name"] == "DELEGATE"]


GNU_PREFIXES = {"x86_64": "x86_64-linux-gnu-", "aarch64": "aarch64-linux-gnu-", "armv7l": "arm-linux-gnueabihf-"}


def export_library(net, path, prefix="neonlite_model", target=None):
    model_path = path.with_suffix(".tflite")
    model_path.write_bytes(net.to_bytes())
    write_library(
        ExportRequest(model_path, path, prefix, [parse_options({"target": target}, allow_cross_compile=True)], {})
    )
    path.with_suffix(".h").write_text(render_header(prefix))
    return path
