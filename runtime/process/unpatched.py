"""Socket and process functions that gevent does not replace.

gevent patches `socket` and `os` with versions that switch greenlets, which would crash inside a call from the host. It
leaves the C modules behind them alone. Importing this module checks that they still have these names.
"""

from _socket import MSG_NOSIGNAL, socket, socketpair
from posix import posix_spawn, waitpid

__all__ = ["MSG_NOSIGNAL", "posix_spawn", "socket", "socketpair", "waitpid"]
