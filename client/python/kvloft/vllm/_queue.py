"""Prefetches the hits of the requests in vLLM's queue, on the scheduler's thread.

vLLM asks a connector about a request only when its turn has come, which is late to begin reading
from disk.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any

_PREFETCHES_PER_STEP = 8


class Queue:
    def __init__(self, ahead_tokens: int) -> None:
        """Prefetching pauses while the waiting requests have `ahead_tokens` prefetched in all.

        More would only evict one another from the pool.
        """
        self._budget_tokens = ahead_tokens
        self._waiting: dict[str, int] = {}  # How many tokens were prefetched for each request.
        self._unasked: dict[str, None] = {}  # Oldest first.

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def others(self, request_id: str) -> int:
        return len(self._waiting) - (request_id in self._waiting)

    def add(self, request_id: str) -> None:
        self._waiting.setdefault(request_id, 0)
        self._unasked[request_id] = None

    def asked(self, request_id: str) -> None:
        self._unasked.pop(request_id, None)

    def leave(self, request_id: str) -> None:
        self._unasked.pop(request_id, None)
        self._budget_tokens += self._waiting.pop(request_id, 0)

    def prefetch_some(self, prefetch: Callable[[str], int | None]) -> None:
        """`prefetch` returns how many tokens it has prefetched, or None to be tried again later."""
        for _ in range(_PREFETCHES_PER_STEP):
            if not self._unasked or self._budget_tokens <= 0:
                return
            request_id = next(iter(self._unasked))
            del self._unasked[request_id]
            if (tokens := prefetch(request_id)) is None:
                self._unasked[request_id] = None
            elif tokens:
                self._waiting[request_id] += tokens
                self._budget_tokens -= tokens


def locally_held_chunks(pool: Any, request: Any, chunk_tokens: int, chunks: int) -> int:
    """How many leading chunks vLLM's own cache holds now. The model must have one group."""

    def is_absent(chunk: int) -> bool:
        block = (chunk + 1) * chunk_tokens // pool.hash_block_size - 1
        hashes = request.block_hashes
        return block >= len(hashes) or pool.get_cached_block(hashes[block], [0]) is None

    return bisect.bisect_left(range(chunks), True, key=is_absent)
