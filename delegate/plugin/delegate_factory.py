"""The Python half of the plugin library's `tflite_plugin_create_delegate`."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Protocol
from weakref import WeakValueDictionary

from ...runtime.process.python_threads import restore_main_thread, unregister_foreign_thread
from ..callbacks import PrepareHandler, runtime_table
from ..delegate import Delegate
from ..host.abi import ffi
from .constants import ENVIRONMENT_ADDRESS_KEY, RUNTIME_DIRECTORY_KEY

# These types are parsed during the import, which a fork waits for.
_DELEGATE_POINTER = ffi.typeof("Delegate *")
_STRING_ARRAY = ffi.typeof("char **")
_ERROR_CALLBACK = ffi.typeof("void (*)(char *)")


class DelegateSource(Protocol):
    """The owner of an environment that needs a new delegate for each model."""

    def add_delegate(self) -> PrepareHandler: ...


class PluginDelegates:
    """The delegates that the plugin library can hand out, or has handed out."""

    def __init__(self) -> None:
        self.by_runtime_directory: WeakValueDictionary[str, PrepareHandler] = WeakValueDictionary()
        """The delegates of the LiteRT environments that Python has created. Each spells the directory differently."""
        self.by_address: dict[int, PrepareHandler] = {}
        """The delegates that a loader owns, by the address of their struct."""
        self.loading_engine: DelegateSource | None = None
        """The LiteRT-LM engine that is being created. Its environment has no runtime directory to identify it."""
        self._engines: WeakValueDictionary[str, DelegateSource] = WeakValueDictionary()
        """By the address of their environment."""

    def release_destroyed(self) -> None:
        """Drop the delegates that the library has marked as destroyed. It cannot call Python, which may have ended."""
        for address in list(self.by_address):
            if ffi.cast(_DELEGATE_POINTER, address).is_destroyed:
                self.by_address.pop(address, None)

    def get_accelerator_delegate(self, runtime_directory: str, environment_address: str) -> PrepareHandler:
        """Return the delegate for a model of the environment at `environment_address`, with `runtime_directory`.

        LiteRT cannot pass options to an accelerator, so a C program's delegate takes them from `NEONLITE_OPTIONS`.
        """
        if delegate := self.by_runtime_directory.get(runtime_directory):
            return delegate
        if engine := self.loading_engine or self._engines.get(environment_address):
            self._engines[environment_address] = engine
            return engine.add_delegate()
        options = {}
        for pair in os.environ.get("NEONLITE_OPTIONS", "").split(";"):
            if pair.strip():
                key, _, value = pair.partition(":")
                options[key.strip()] = value.strip()
        accelerator = Delegate(options)
        accelerator._configure_as_accelerator()
        return accelerator


PLUGIN_DELEGATES = PluginDelegates()


def create_delegate(keys: int, values: int, option_count: int, report_error: int, main_thread: int) -> int:
    """Return the address of a delegate's struct, or 0 after reporting an error.

    `keys` and `values` are the addresses of C string arrays, and `report_error` is 0 or the address of a callback.
    `main_thread` is the `pthread_t` of Python's main thread if the loader runs on that, and otherwise 0.
    """
    if main_thread:
        runtime_table.main_thread = main_thread
        restore_main_thread(main_thread)
    PLUGIN_DELEGATES.release_destroyed()
    try:
        options = dict(zip(_read_strings(keys, option_count), _read_strings(values, option_count)))
        delegate: PrepareHandler
        if ENVIRONMENT_ADDRESS_KEY in options:
            directory, environment_address = options[RUNTIME_DIRECTORY_KEY], options[ENVIRONMENT_ADDRESS_KEY]
            delegate = PLUGIN_DELEGATES.get_accelerator_delegate(directory, environment_address)
        else:
            delegate = Delegate(options)
        address = delegate._get_native_delegate_pointer()
    except Exception as error:
        message = f"NeonLite: {error}".encode(errors="replace")
        if report_error:
            ffi.cast(_ERROR_CALLBACK, report_error)(message)
        else:  # TensorFlow Lite's own loader passes no callback.
            with suppress(OSError):
                os.write(2, message + b"\n")
        return 0
    finally:
        unregister_foreign_thread()
    ffi.cast(_DELEGATE_POINTER, address).is_destroyed = 0
    PLUGIN_DELEGATES.by_address[address] = delegate
    return address


def _read_strings(array_address: int, count: int) -> list[str]:
    """Decode the `count` C strings at `array_address`, which may be null if there are none. Null decodes as ""."""
    if not count:
        return []
    strings = ffi.cast(_STRING_ARRAY, array_address)[0:count]
    return [os.fsdecode(ffi.string(string)) if string else "" for string in strings]
