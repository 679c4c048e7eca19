"""Maps one of SGLang's host pools to a kvloft namespace, in which each page is one chunk."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import kvloft
from kvloft._errors import poll
from kvloft.sglang._pages import Pages
from kvloft.sglang._staging import Staging


@dataclass(frozen=True)
class Chain:
    """A prompt's keys. A call is about those from `start` on, and counts its pages from there."""

    keys: Sequence[bytes]
    start: int

    @property
    def pages(self) -> int:
        return len(self.keys) - self.start


class Pool:
    """The state of a pool that survives a restart of the daemon and a change of namespace."""

    def __init__(
        self, pages: Pages, page_tokens: int, is_state: bool, fingerprint: Mapping[str, object]
    ) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self.is_state = is_state
        """Whether it holds recurrent states. Few boundaries have one, and a hit needs only the
        last.
        """
        self.fingerprint = {**fingerprint, **pages.fingerprint()}
        self.inbound = Staging(pages.part_bytes)
        self.outbound = Staging(pages.part_bytes)
        self.claimed_loads: list[kvloft.Transfer] = []
        """Loads that failed while the daemon was copying, and may still write to `inbound`."""


class OpenPool:
    """A pool's namespace in the daemon. Any thread may call it, and may get a `kvloft.Error`."""

    def __init__(
        self, pool: Pool, client: kvloft.Client, name: str, changes: Mapping[str, str]
    ) -> None:
        """`changes` are the fields of the fingerprint that differ from the engine's start."""
        self._pool = pool
        self._cache = client.open(
            name,
            chunk_tokens=pool.page_tokens,
            groups=[kvloft.Group(pool.inbound.chunk_bytes, window_chunks=int(pool.is_state))],
            fingerprint={**pool.fingerprint, **changes},
        )
        self._inbound = pool.inbound.register(self._cache)
        self._outbound = pool.outbound.register(self._cache)

    def leading(self, chain: Chain, limit: int, deadline: float) -> int:
        """How many pages are held without a gap, up to `limit`."""
        return self._find(chain, 0, limit, deadline)

    def resumes_at(self, chain: Chain, end: int, window: int, deadline: float) -> int:
        """`end` if the `window` pages before it are held, or else the next boundary worth a try."""
        return self._find(chain, 0 if self._pool.is_state else max(end - window, 0), end, deadline)

    def count_miss(self, chain: Chain, held: int, request_id: str) -> None:
        """Has the daemon count a miss. It counts only lookups that may lease, so this makes one."""
        self._cache.lookup_async(chain.keys, chain.start + held, request_id=request_id)

    def load(self, chain: Chain, host_indices: Any, deadline: float) -> int:
        """Returns how many leading pages arrived. `deadline` is the lookup's."""
        pool = self._pool
        addresses = pool.pages.addresses(host_indices, chain.pages)
        limit = chain.start + 1 if pool.is_state else None
        with pool.inbound.lock:
            pool.claimed_loads = [load for load in pool.claimed_loads if not load.cancel()]
            if pool.claimed_loads:
                return 0
            hit = _answer(self._cache.lookup_async(chain.keys, chain.start, limit=limit), deadline)
            try:
                return self._load(hit, chain.start, addresses[: hit.count - chain.start])
            finally:
                hit.release(wait=False)

    def store(self, chain: Chain, host_indices: Any) -> int:
        """Returns how many leading pages are now held."""
        staging = self._pool.outbound
        addresses = self._pool.pages.addresses(host_indices, chain.pages)
        batches = collections.deque(staging.batches(chain.pages))
        stores: collections.deque[tuple[kvloft.Transfer, int]] = collections.deque()
        held = 0
        with staging.lock:
            try:
                while batches or stores:
                    while batches and len(stores) < 2:
                        first, slots = batches.popleft()
                        end = first + len(slots)
                        staging.copy_in(slots[0], addresses[first:end])
                        keys = chain.keys[: chain.start + end]
                        store = self._cache.store(keys, self._outbound, slots, chain.start + first)
                        stores.append((store, end))
                    store, end = stores.popleft()
                    held += store.wait()
                    if held < end:
                        break
            finally:
                for store, _ in stores:
                    store.cancel()
        return held

    def _load(self, hit: kvloft.Hit, start: int, addresses: Sequence[Sequence[int]]) -> int:
        staging = self._pool.inbound
        batches = collections.deque(staging.batches(len(addresses)))
        loads: collections.deque[tuple[kvloft.Transfer, range]] = collections.deque()
        arrived = 0
        try:
            while batches or loads:
                while batches and len(loads) < 2:
                    first, slots = batches.popleft()
                    loads.append((hit.load(self._inbound, slots, start + first), slots))
                load, slots = loads[0]
                count = load.wait()
                loads.popleft()
                staging.copy_out(slots[0], addresses[arrived : arrived + count])
                arrived += count
                if count < len(slots):
                    break
        finally:
            self._pool.claimed_loads = [load for load, _ in loads if not load.cancel()]
        return arrived

    def _find(self, chain: Chain, first: int, limit: int, deadline: float) -> int:
        """Returns where the hit ends, and prefetches it. SGLang may never read it, so it has no
        lease.
        """
        lookup = self._cache.prefetch(chain.keys, chain.start + first, limit=chain.start + limit)
        return _answer(lookup, deadline).count - chain.start


def _answer(lookup: kvloft.Lookup, deadline: float) -> kvloft.Hit:
    if not poll(lookup.done, deadline):
        lookup.cancel()
        raise kvloft.Unavailable("the daemon did not answer within lookup_timeout_seconds")
    return lookup.wait()
