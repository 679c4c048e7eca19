"""The errors that the client raises. A miss and a dropped store are results, not errors."""

from __future__ import annotations

import time
from collections.abc import Callable

POLL_INTERVAL_S = 0.0005


class Error(Exception):
    """The base of every error of this package."""


class Unavailable(Error):
    """The daemon is down, stopping, or did not answer in time. A later call may work."""


class InvalidArgument(Error, ValueError):
    """The call is wrong, and the message says how."""


class PermissionDenied(Error):
    """This client may not make the call, or may not use the socket."""


class ResourceExhausted(Error):
    """A limit was reached, and the message names it."""


class Cancelled(Error):
    """The caller cancelled the call, or closed its client."""


class FellBehind(Error):
    """A watch was read too slowly, and events were lost."""


class LoadClaimed(Error):
    """A load ended while the daemon was copying, and the daemon may still write to its blocks.

    It is not a kind of `Unavailable`, because that error promises that the blocks are free.
    """

    def __init__(self, message: str, is_free: Callable[[], bool] = lambda: False) -> None:
        super().__init__(message)
        self._is_free = is_free

    def blocks_free(self, timeout: float = 0) -> bool:
        """Whether the daemon has finished its copy or died. Waits up to `timeout` s for that."""
        return poll(self._is_free, time.monotonic() + timeout)


class Disconnected(Unavailable):
    """The connection broke. A new one may work at once."""


class StaleHandle(Unavailable):
    """The daemon did nothing, because it does not know the attachment, namespace or memory."""


def poll(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_INTERVAL_S)
    return True
