"""Publishes, in vLLM's KV event stream, which chunks of this engine's prompts the daemon holds.

A background thread watches the daemon and builds the events. The scheduler's thread only appends to
one queue and pops from another.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared

import kvloft
from kvloft.vllm._event_format import EventFormat
from kvloft.vllm._event_ledger import Ledger
from kvloft.vllm._support import logger

_LEDGER_BYTES = 128 << 20
_MAX_WAITING_REQUESTS = 4096
_MAX_WAITING_EVENTS = 1024
_EVENTS_PER_STEP = 256
_CHUNKS_PER_LOCATE = 1024
_CHUNKS_PER_ROUND = 256
_POLL_INTERVAL_S = 0.02
_RETRY_INTERVAL_S = 0.5
# An idle engine keeps stepping for this long, to publish the events of a store and its cascade.
_LINGER_S = 1.0


def events_enabled(vllm_config: Any) -> bool:
    config = vllm_config.kv_events_config
    return config is not None and config.enable_kv_cache_events and config.publisher != "null"


class KvEventPublisher:
    """Any thread may call `watch` and `close`, and only the scheduler's the rest. None blocks."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, block_pool: Any) -> None:
        self._format = EventFormat(vllm_config, kv_cache_config)
        self._requests: deque[tuple[Any, Sequence[bytes]]] = deque(maxlen=_MAX_WAITING_REQUESTS)
        self._finished: deque[Sequence[bytes]] = deque(maxlen=_MAX_WAITING_REQUESTS)
        self._events: deque[Any] = deque()
        self._cache: kvloft.Cache | None = None
        self._linger_until = 0.0
        self._block_pool = block_pool
        self._gpu_events: list[Any] = block_pool.kv_event_queue
        self._routers_were_cleared = False
        self._closed = threading.Event()
        # Only the background thread uses the fields below.
        self._ledger = Ledger(self._format, _LEDGER_BYTES)
        self._watch: kvloft.Watch | None = None
        self._watched: kvloft.Cache | None = None
        self._retry_at = 0.0
        self._last_logged_error = ""  # It is not logged twice in a row.
        threading.Thread(target=self._run, name="kvloft-announce", daemon=True).start()

    def watch(self, cache: kvloft.Cache) -> None:
        """Watches this namespace from now on, and publishes removals for the previous one."""
        self._cache = cache

    def know_gpu(self, is_on_gpu: Callable[[bytes], bool]) -> None:
        """The GPU may have chunks that the daemon lacks. Call it before `watch`."""
        self._ledger.is_on_gpu = is_on_gpu

    def finish(self, keys: Sequence[bytes]) -> None:
        """Takes the chain of a request that has ended, which may lead to chunks in the daemon."""
        self._finished.append(keys)

    def describe(self, request: Any, keys: Sequence[bytes]) -> None:
        """Links a request's chain, which the caller may extend later, to vLLM's hashes."""
        # The thread reads the request later. Only a streaming session rewrites its tokens.
        if keys and not request.resumable:
            self._requests.append((request, keys[:]))
            self.expect_events()

    def expect_events(self) -> None:
        """Keeps `pending` true for a moment. Call it when a store or a load has ended."""
        self._linger_until = time.monotonic() + _LINGER_S

    @property
    def pending(self) -> bool:
        """Whether an idle engine should keep stepping, since vLLM publishes only when it steps."""
        if self._closed.is_set():
            return False
        return bool(self._events) or (
            self._watch is not None and time.monotonic() < self._linger_until
        )

    def take(self) -> list[Any]:
        # The scheduler has just taken this list from the pool, and left it a new one. A reset of
        # the GPU's cache alone makes routers forget every medium.
        if AllBlocksCleared in map(type, self._gpu_events):
            self._routers_were_cleared = True
            self.expect_events()
        self._gpu_events = self._block_pool.kv_event_queue
        return [self._events.popleft() for _ in range(min(len(self._events), _EVENTS_PER_STEP))]

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._run_round()
            except Exception:
                logger.exception("kvloft: some KV events are lost")
                self._closed.wait(_RETRY_INTERVAL_S)
        if self._watch is not None:
            self._watch.close()

    def _run_round(self) -> None:
        if (cache := self._cache) is None:
            self._closed.wait(_POLL_INTERVAL_S)
            return
        if self._requests:
            self._describe(cache, *self._requests.popleft())
        while self._finished:
            self._ledger.check_parents(self._finished.popleft())
        if self._routers_were_cleared:
            self._routers_were_cleared = False
            self._for_every_chunk(self._ledger.republish)
        busy = self._publish() or bool(self._requests)
        try:
            self._follow(cache, 0 if busy else _POLL_INTERVAL_S)
        except kvloft.Error as error:
            self._retry_at = time.monotonic() + _RETRY_INTERVAL_S
            self._log_once(error)
            self._drop_watch()

    def _describe(self, cache: kvloft.Cache, request: Any, keys: Sequence[bytes]) -> None:
        size = cache.chunk_tokens
        for position, key in enumerate(keys):
            if key not in self._ledger:
                description = self._format.describe(request, position * size, (position + 1) * size)
                if description is None:
                    break
                self._ledger.add(key, keys[position - 1] if position else None, description)
                _yield_the_gil()
        self._ledger.touch(keys)

    def _publish(self) -> bool:
        """Turns some of the ledger's changes into events. Returns whether more may be ready."""
        for _ in range(_CHUNKS_PER_ROUND):
            if not self._ledger.has_changes or len(self._events) >= _MAX_WAITING_EVENTS:
                return False
            self.expect_events()
            self._events.extend(self._ledger.take_change())
            _yield_the_gil()
        return True

    def _follow(self, cache: kvloft.Cache, wait_s: float) -> None:
        if self._watched is not None and self._watched._namespace != cache._namespace:
            self._drop_watch()
        if self._watch is None:
            if time.monotonic() < self._retry_at:
                self._closed.wait(wait_s)
                return
            self._watch, self._watched, self._last_logged_error = cache.watch(), cache, ""
            self._ledger.sparse_groups = frozenset(
                index for index, group in enumerate(cache.groups) if group.window_chunks
            )
        # The result of `locate` may be newer than the events that are read after it. A chunk's
        # latest event is still applied last, because one thread applies both.
        if self._ledger.has_unlocated:
            wait_s = 0
            keys = self._ledger.take_unlocated(max(_CHUNKS_PER_LOCATE // len(cache.groups), 1))
            self._apply(cache.locate(keys))
        self._apply(self._watch.read(wait_s))

    def _apply(self, events: list[kvloft.ChunkEvent]) -> None:
        for event in events:
            self._ledger.apply(event)

    def _drop_watch(self) -> None:
        if self._watch is not None:
            self._watch.close()
            self._watch = self._watched = None
            self._for_every_chunk(self._ledger.invalidate)

    def _for_every_chunk(self, action: Callable[[bytes], None]) -> None:
        for count, key in enumerate(self._ledger.keys()):
            action(key)
            if count % 64 == 0:
                _yield_the_gil()

    def _log_once(self, error: kvloft.Error) -> None:
        # The ReconnectingClient already logs that the daemon is down.
        quiet = isinstance(error, kvloft.Unavailable) or self._closed.is_set()
        if not quiet and str(error) != self._last_logged_error:
            self._last_logged_error = str(error)
            logger.warning("kvloft: KV events pause: %s", self._last_logged_error)


def _yield_the_gil() -> None:
    """Lets the scheduler's thread run, which would otherwise wait 5 ms at a time for the GIL."""
    time.sleep(0)
