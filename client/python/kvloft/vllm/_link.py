"""A way to the daemon that may be down. A thread of its own brings it up, so no caller waits."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass

import vllm

import kvloft
from kvloft.vllm._messages import NamespaceSpec
from kvloft.vllm._settings import Settings
from kvloft.vllm._support import logger

_RETRY_INTERVAL_S = 0.5
_REFUSED_RETRY_INTERVAL_S = 10.0
_START_UP_WAIT_S = 2.0
_STOP_REMINDER_INTERVAL_S = 5.0  # A daemon that restarts forgets that an audit stopped the engine.


@dataclass(frozen=True)
class Opened:
    weights_name: str
    cache: kvloft.Cache
    memory: kvloft.Memory | None


class Link:
    def __init__(
        self,
        side: str,
        settings: Settings,
        spec: NamespaceSpec,
        weights_name: str,
        rank: tuple[int, int] = (0, 1),
        register: Callable[[kvloft.Cache], kvloft.Memory] | None = None,
        on_open: Callable[[kvloft.Cache], None] | None = None,
    ) -> None:
        """`rank` is which one this is, and of how many. The link's thread calls the last two."""
        self._side = side
        self._rank = rank
        self._settings = settings
        self._spec = spec
        self._register = register
        self._on_open = on_open
        self._client: kvloft.Client | None = None
        self._opened: Opened | None = None
        self._weights_name = weights_name
        self._opening = threading.Lock()
        self._suspended = False  # Under `_opening`.
        self._up = False
        self._closed = False
        self._trouble = ""  # The last one logged.
        self.refused = False
        """The daemon is there and said no, so waiting for the link is pointless."""
        self._audits: collections.deque[bool] = collections.deque()  # Whether each has passed.
        self._stop_reason = ""
        self._wake = threading.Event()
        self._tried = threading.Event()
        threading.Thread(target=self._run, name=f"kvloft-{side}", daemon=True).start()

    def wait_for_first_try(self) -> None:
        self._tried.wait(_START_UP_WAIT_S)

    def get(self) -> Opened | None:
        opened = self._opened
        return opened if self._up and opened and opened.weights_name == self._weights_name else None

    @property
    def is_moving(self) -> bool:
        """Whether `get` gives nothing only because another namespace is being opened."""
        return self._up and self.get() is None

    def report_audit(self, passed: bool, stop_reason: str) -> None:
        self._stop_reason = stop_reason
        self._audits.append(passed)
        self._wake.set()

    def move_to(self, weights_name: str) -> None:
        """Leaves the namespace for that of other weights."""
        if weights_name != self._weights_name:
            self._weights_name = weights_name
            self._wake.set()

    def mark_down(self, reason: object) -> None:
        """`get` gives nothing until the daemon answers again."""
        if self._up:
            self._note(reason)
            self._up = False
            self._wake.set()

    def suspend(self) -> None:
        """Unregisters the memory until `resume`. Waits for the daemon, within the timeout."""
        with self._opening:
            self._suspended = True
            self._let_go()

    def resume(self) -> None:
        with self._opening:
            self._suspended = False
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._client is not None:
            self._client.close()

    def _run(self) -> None:
        while not self._closed:
            with self._opening:
                if self.get() is None and not self._suspended:
                    self._try_to_open()
            self._tried.set()
            interval_s = _REFUSED_RETRY_INTERVAL_S if self.refused else _RETRY_INTERVAL_S
            if opened := self.get():
                self._send_audits(opened.cache)
                self._wake.wait(_STOP_REMINDER_INTERVAL_S if self._stop_reason else None)
            else:
                self._wake.wait(interval_s)
            self._wake.clear()
        self.close()  # A client that was still connecting.

    def _send_audits(self, cache: kvloft.Cache) -> None:
        results = [self._audits.popleft() for _ in range(len(self._audits))]
        if results or self._stop_reason:
            with contextlib.suppress(kvloft.Error):  # Lookups and jobs tell of a daemon's absence.
                cache.report_audits(results.count(True), results.count(False), self._stop_reason)

    def _let_go(self) -> None:
        """Under `_opening`, so that `suspend` never returns while the memory is still mapped."""
        opened, self._opened = self._opened, None
        if opened is not None and opened.memory is not None:
            opened.memory.close()

    def _try_to_open(self) -> None:
        self._let_go()
        try:
            self._opened = self._open(self._weights_name)
        except Exception as error:  # Also torch's or the system's: no other thread tries again.
            self.refused, self._up = not isinstance(error, kvloft.Unavailable), False
            self._note(error)
            return
        logger.info("kvloft %s: attached to %s", self._side, self._settings.address)
        self._trouble, self.refused, self._up = "", False, True

    def _open(self, weights_name: str) -> Opened:
        self._client = self._client or kvloft.connect(
            self._settings.address,
            self._settings.timeout_seconds,
            token_file=self._settings.token_file,
            engine=f"vllm {self._side}",
            version=vllm.__version__,
            rank=self._rank[0],
            ranks=self._rank[1],
        )
        spec = self._spec
        cache = self._client.open(
            spec.name,
            chunk_tokens=spec.chunk_tokens,
            groups=spec.groups,
            fingerprint=spec.fingerprint | ({"weights": weights_name} if weights_name else {}),
        )
        if self._on_open is not None:
            self._on_open(cache)
        return Opened(weights_name, cache, self._register(cache) if self._register else None)

    def _note(self, trouble: object) -> None:
        if str(trouble) != self._trouble and not self._closed:
            self._trouble = str(trouble)
            logger.warning("kvloft %s: serving without the cache: %s", self._side, self._trouble)
