"""How the ranks of one engine tell each other the digests of their weights.

A rank's KV depends on the weights of the other ranks too. A collective would not do, because
pipeline stages and data-parallel groups handle the same request at different times. But all ranks
handle the same requests in the same order, so they count those that may change weights, and call
the time after the nth of them the nth epoch. Each rank writes its digest for an epoch once, into
the key-value store of `torch.distributed`, and never waits for the others.
"""

from __future__ import annotations

import collections
import contextlib
from typing import Any

import torch.distributed

from kvloft._weights import digest

_EPOCHS_KEPT = 64


class RankDigests:
    """Only the scheduler's thread writes. Any thread may read."""

    def __init__(self, store: Any, rank: int, ranks: int) -> None:
        self._store = torch.distributed.PrefixStore("kvloft/weights", store)
        self._rank = rank
        self.ranks = ranks
        self._published: collections.deque[int] = collections.deque()

    def publish(self, epoch: int, own_digest: str) -> None:
        self._store.set(f"{epoch}/{self._rank}", own_digest)
        if epoch:  # The first epoch stays, to tell when the engine is back at its first weights.
            self._published.append(epoch)
        if len(self._published) > _EPOCHS_KEPT:
            self._store.delete_key(f"{self._published.popleft()}/{self._rank}")

    def void(self, epoch: int) -> None:
        """Tells the other ranks that this one's weights have changed within the epoch."""
        self._store.set(f"{epoch}/void", "")

    def is_void(self, epoch: int) -> bool:
        try:
            return bool(self._store.check([f"{epoch}/void"]))
        # The process that hosts the store has exited, so the engine is ending.
        except RuntimeError:
            return True

    def combined(self, epoch: int) -> str | None:
        """The digest of all ranks' digests, or None while one is missing."""
        keys = [f"{epoch}/{rank}" for rank in range(self.ranks)]
        with contextlib.suppress(RuntimeError):
            if self._store.check(keys):
                return digest([each.decode() for each in self._store.multi_get(keys)])
        return None


def of_this_rank() -> RankDigests:
    distributed = torch.distributed
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        return RankDigests(distributed.HashStore(), 0, 1)
    store = distributed.distributed_c10d._get_default_store()
    return RankDigests(store, distributed.get_rank(), distributed.get_world_size())
