"""A way to the daemon that may be down. A thread of its own brings it up, so no caller waits."""

from __future__ import annotations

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


@dataclass(frozen=True)
class Opened:
    reset_id: str
    cache: kvloft.Cache
    memory: kvloft.Memory | None


class Link:
    def __init__(
        self,
        side: str,
        settings: Settings,
        spec: NamespaceSpec,
        reset_id: str,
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
        self._reset_id = reset_id
        self._opening = threading.Lock()
        self._suspended = False  # Under `_opening`.
        self._up = False
        self._closed = False
        self._trouble = ""  # The last one logged.
        self.refused = False
        """The daemon is there and said no, so waiting for the link is pointless."""
        self._wake = threading.Event()
        self._tried = threading.Event()
        threading.Thread(target=self._run, name=f"kvloft-{side}", daemon=True).start()

    def wait_for_first_try(self) -> None:
        self._tried.wait(_START_UP_WAIT_S)

    def get(self) -> Opened | None:
        opened = self._opened
        return opened if self._up and opened and opened.reset_id == self._reset_id else None

    def move_to(self, reset_id: str) -> None:
        """Leaves the namespace for the one that this reset of the cache has."""
        if reset_id != self._reset_id:
            self._reset_id = reset_id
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
            self._wake.wait(None if self.get() else interval_s)
            self._wake.clear()
        self.close()  # A client that was still connecting.

    def _let_go(self) -> None:
        """Under `_opening`, so that `suspend` never returns while the memory is still mapped."""
        opened, self._opened = self._opened, None
        if opened is not None and opened.memory is not None:
            opened.memory.close()

    def _try_to_open(self) -> None:
        self._let_go()
        try:
            self._opened = self._open(self._reset_id)
        except Exception as error:  # Also torch's or the system's: no other thread tries again.
            self.refused = not isinstance(error, kvloft.Unavailable)
            self._note(error)
            return
        logger.info("kvloft %s: attached to %s", self._side, self._settings.address)
        self._trouble, self.refused, self._up = "", False, True

    def _open(self, reset_id: str) -> Opened:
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
            fingerprint=spec.fingerprint | ({"reset": reset_id} if reset_id else {}),
        )
        if self._on_open is not None:
            self._on_open(cache)
        return Opened(reset_id, cache, self._register(cache) if self._register else None)

    def _note(self, trouble: object) -> None:
        if str(trouble) != self._trouble and not self._closed:
            self._trouble = str(trouble)
            logger.warning("kvloft %s: serving without the cache: %s", self._side, self._trouble)
