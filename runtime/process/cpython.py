"""The parts of CPython's C API that native code calls, including the private names that the plugin library uses.

The plugin library looks each name up at run time. tests/process/test_private_details.py checks that they exist.
"""

import ctypes

IS_MAIN_THREAD_FUNCTION = "_PyOS_IsMainThread"
"""No public function tells whether the calling thread is the one that runs signal handlers."""
TRUE_SYMBOL = "_Py_TrueStruct"
"""The object behind the macro `Py_True`, which has no symbol of its own."""
IMPORT_LOCK_MODULE = "_imp"
"""Its `lock_held` is the only way to query the import lock since Python 3.12 removed `imp`."""
SIGNAL_MODULE = "_signal"
"""Its first import installs Python's SIGINT handler. It is built in, so no module of the program can shadow it."""


def get_python_function_address(name: str) -> int:
    """Return the address of the C API function `name` in this process."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
