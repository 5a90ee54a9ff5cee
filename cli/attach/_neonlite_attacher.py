"""Imports NeonLite when a program loads its first model, and reports the outcome for each model."""

from __future__ import annotations

import _thread
import os
import site
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from ._neonlite_exit_monitor import NO_MODEL_MESSAGE, remove_marker
    from ._neonlite_imports import ImportRedirector, find_package, find_spec
else:
    from _neonlite_exit_monitor import NO_MODEL_MESSAGE, remove_marker
    from _neonlite_imports import ImportRedirector, find_package, find_spec

_REQUEST_JSON = os.environ.get("NEONLITE_EXEC", "")
_PROGRAM_PID, _, _MARKER_PATH = os.environ.get("NEONLITE_EXEC_MARKER", "").partition(" ")
_IS_QUIET = bool(os.environ.get("NEONLITE_EXEC_QUIET"))


class Attacher:
    """Creates a delegate for each model that one process loads."""

    def __init__(self) -> None:
        self._import_lock = _thread.RLock()
        self._delegate_class: Any = None
        self._json: Any = None
        self._request: dict[str, Any] = {}
        self._import_error = ""
        self._printed_messages: set[str] = set()

    def load_model(
        self,
        name: str,
        skip_conditions: Mapping[str, object],
        load_with_delegate: Callable[[Any], Any],
        load_unmodified: Callable[[], Any],
        recovers_intermediates: bool = False,
        create_delegate: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Load the model `name` by calling `load_with_delegate`, or else `load_unmodified`, and return the result.

        `skip_conditions` maps each reason not to attach to whether it applies. With `recovers_intermediates`, the
        program can read tensors that are inside a partition. `create_delegate` takes the options, and returns a
        substitute for the `InjectedDelegate`.
        """
        remove_marker(_MARKER_PATH)
        for reason, applies in skip_conditions.items():
            if applies:
                model = load_unmodified()
                self.print_once(f"left {name} alone, since {reason}")
                return model
        failure = self._import_once()
        if not failure:
            options = self._request["options"]
            try:
                if create_delegate:
                    delegate = create_delegate(options)
                else:
                    delegate = self._delegate_class(options, recovers_intermediates)
                if _IS_QUIET:
                    model = load_with_delegate(delegate)
                else:
                    with self._enable_progress():
                        model = load_with_delegate(delegate)
                delegate.finish_load()
            except Exception as error:
                is_strict = str(options.get("disable-tflite-runtime-fallback")).strip().lower() in ("true", "1")
                if is_strict or _is_from_signal_handler(error):
                    raise
                failure = str(error) or repr(error)
        if failure:
            model = load_unmodified()  # If this raises too, NeonLite was not the cause, and reports nothing.
            self.print_once(f"not attached to {name}, since {failure}", is_failure=True)
        else:
            self._report_outcome(name, delegate)
        return model

    def attach_to_engines(self, module: Any) -> None:
        """Make the classes of `module`, which is `litert_lm`, load their bundles through this attacher."""
        failure = self._import_once()
        if failure:
            remove_marker(_MARKER_PATH)
            self.print_once(f"not attached to LiteRT-LM, since {failure}", is_failure=True)
            return
        from neonlite.delegate.litert_lm.attachment import ENGINE_ROUTER
        from neonlite.delegate.litert_lm.injected_engine import InjectedEngine

        def load_engine(request: Any) -> Any:
            return self.load_model(
                request.model_name,
                request.skip_conditions,
                lambda engine: engine.create_engine(request),
                request.create_unmodified,
                create_delegate=lambda options: InjectedEngine(options, request.thread_count),
            )

        ENGINE_ROUTER.patch_once(module)
        ENGINE_ROUTER.injected_loader = load_engine

    def print_once(self, message: str, is_failure: bool = False) -> None:
        """Print `message` unless it was printed before, since a program may load its model for every frame."""
        if message not in self._printed_messages and (is_failure or not _IS_QUIET):
            self._printed_messages.add(message)
            line = " ".join(message.split())
            _print_line("neonlite: " + "".join(character if character.isprintable() else "?" for character in line))

    def on_exit(self) -> None:
        """Report it if this is the program's own process, and neither it nor a child has loaded a model."""
        if str(os.getpid()) == _PROGRAM_PID and remove_marker(_MARKER_PATH):
            self.print_once(NO_MODEL_MESSAGE)

    def _report_outcome(self, name: str, delegate: Any) -> None:
        if self._request["reports"]:
            _print_line(self._json.dumps({"nodes": [vars(node) for node in delegate.report().nodes], "model": name}))
        elif delegate.get_rejection_reason():
            self.print_once(f"not attached to {name}, since {delegate.get_rejection_reason()}", is_failure=True)
        else:
            self.print_once(f"attached to {name}: {delegate.format_summary()}")
        if delegate.load_failure:
            self.print_once(f"a part of {name} stays with the host, since {delegate.load_failure}", is_failure=True)

    def _import_once(self) -> str:
        """Import NeonLite unless that was tried before. Return the error message, which is empty on success."""
        if self._delegate_class:
            return ""
        try:  # Not `with`: Python 3.14 can run a signal handler between `__enter__` and the block, and leak the lock.
            self._import_lock.acquire()
            if not self._delegate_class and not self._import_error:
                self._import_package()
        except Exception as error:
            if _is_from_signal_handler(error):
                raise
            self._import_error = f"{sys.executable} cannot import it: {error}"
        finally:
            try:  # noqa: SIM105
                self._import_lock.release()
            except RuntimeError:  # `acquire` was interrupted.
                pass
        return self._import_error

    def _import_package(self) -> None:
        """Import NeonLite. An environment without it gets the command's site directories, if the Pythons match."""
        redirector = ImportRedirector()
        redirector.find_shadowed_libraries()
        import json

        self._json = json
        self._request = json.loads(_REQUEST_JSON)
        if not find_package("neonlite") and list(sys.version_info[:2]) == self._request["python"]:
            for directory in self._request["sites"]:
                site.addsitedir(directory)
            redirector.find_shadowed_libraries()
        spec = find_spec("neonlite")
        # A plain module of that name may be the program itself, which importing would run a second time.
        if spec and spec.has_location and not spec.submodule_search_locations:
            raise ImportError(f"{spec.origin} has its name")
        from neonlite.delegate.injected_delegate import InjectedDelegate
        from neonlite.runtime.progress import enable_progress

        self._enable_progress = enable_progress
        self._delegate_class = InjectedDelegate  # This comes last, since other threads test it without the lock.


def _print_line(line: str) -> None:
    try:
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):  # The program has no standard error, or has closed it.
        pass


def _is_from_signal_handler(error: Exception) -> bool:
    """Return whether a signal handler of the program raised `error`.

    A handler is recognized by its argument, which is the interrupted frame: the one before it in the traceback.
    """
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        caller_frame = traceback.tb_frame
        traceback = traceback.tb_next
        for value in traceback.tb_frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if any(argument is caller_frame for argument in arguments):
                return True
    return False
