"""A way to the daemon that may be down. A thread of its own brings it up."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping

import sglang

import kvloft
from kvloft.sglang._pool import OpenPool, Pool
from kvloft.sglang._settings import Settings

logger = logging.getLogger("sglang.kvloft")  # SGLang configures the loggers under its name.

_RETRY_INTERVAL_S = 0.5
_REFUSED_RETRY_INTERVAL_S = 10.0


class Link:
    """Any thread may call it."""

    def __init__(self, settings: Settings, name: str, rank: int, ranks: int) -> None:
        self._settings = settings
        self._name = name
        self._rank, self._ranks = rank, ranks
        self._client: kvloft.Client | None = None
        self._changed = threading.Condition()  # Guards all below.
        self._wanted: tuple[Mapping[str, Pool], Mapping[str, str]] | None = None
        self._opened: dict[str, OpenPool] | None = None
        self._down = False
        self._closed = False
        self._trouble = ""  # The last one logged.
        threading.Thread(target=self._run, name="kvloft-link", daemon=True).start()

    def get(
        self, pools: Mapping[str, Pool], changes: Mapping[str, str], wait_s: float
    ) -> dict[str, OpenPool] | None:
        """None while the daemon is away. It waits only if these pools are yet to be opened."""
        wanted = pools, changes
        with self._changed:
            if wanted != self._wanted:
                self._wanted, self._opened = wanted, None
                self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._opened is not None or self._down or self._closed, wait_s
            )
            if self._opened is None:
                self._down = True  # So that the next call does not wait as well.
            return self._opened if wanted == self._wanted else None

    def mark_down(self, reason: object) -> None:
        """`get` gives nothing until the daemon answers again."""
        with self._changed:
            self._note(reason)
            if self._opened is not None:
                self._opened, self._down = None, True
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed, self._opened = True, None
            self._changed.notify_all()
        if self._client is not None:
            self._client.close()

    def _run(self) -> None:
        while self._wait_for(lambda: self._wanted is not None and self._opened is None):
            if retry_s := self._try_to_open():
                self._wait_for(lambda: False, retry_s)
        self.close()  # A client that was still connecting.

    def _wait_for(self, condition: Callable[[], bool], timeout_s: float | None = None) -> bool:
        """False once the link is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or condition(), timeout_s)
            return not self._closed

    def _try_to_open(self) -> float:
        """Returns how long to wait before the next try."""
        wanted = self._wanted
        assert wanted is not None
        try:
            opened = self._open(*wanted)
        except Exception as error:  # Also torch's or the system's: no other thread tries again.
            with self._changed:
                self._note(error)
                self._down = True
                self._changed.notify_all()
            away = isinstance(error, kvloft.Unavailable)
            return _RETRY_INTERVAL_S if away else _REFUSED_RETRY_INTERVAL_S
        with self._changed:
            if wanted == self._wanted and not self._closed:
                logger.info("kvloft: attached to %s", self._settings.address)
                self._opened, self._down, self._trouble = opened, False, ""
                self._changed.notify_all()
        return 0

    def _open(self, pools: Mapping[str, Pool], changes: Mapping[str, str]) -> dict[str, OpenPool]:
        client = self._client = self._client or kvloft.connect(
            self._settings.address,
            self._settings.timeout_seconds,
            token_file=self._settings.token_file,
            engine="sglang",
            version=sglang.__version__,
            rank=self._rank,
            ranks=self._ranks,
        )
        return {name: OpenPool(pool, client, self._name, changes) for name, pool in pools.items()}

    def _note(self, trouble: object) -> None:
        if str(trouble) != self._trouble and not self._closed:
            self._trouble = str(trouble)
            logger.warning("kvloft: serving without the cache: %s", self._trouble)
