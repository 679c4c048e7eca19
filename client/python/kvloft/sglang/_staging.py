"""Shared memory that pages pass through between SGLang's host pool and the daemon.

The daemon cannot map that pool. Nor could a load go there directly: SGLang reuses the pages as soon
as a read returns, and a daemon that froze in the middle of a copy would finish it later.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Iterator, Sequence

import kvloft
from kvloft._namespace import MIN_CHUNK_BYTES

_HALF_BYTES = 8 << 20


class Staging:
    """A double buffer: the daemon copies one half while this process copies the other.

    The slots of each part of a page, such as K or V, are adjacent, so neighbouring pages of the
    host pool move in one copy. Few copies matter, because each releases the GIL and must win it
    back from SGLang's scheduler.
    """

    def __init__(self, part_bytes: Sequence[int]) -> None:
        self.lock = threading.Lock()
        """Held for a whole load or store."""
        self.chunk_bytes = max(sum(part_bytes), MIN_CHUNK_BYTES)
        self.half_slots = max(_HALF_BYTES // self.chunk_bytes, 1)
        self._part_bytes = part_bytes
        self._slots = 2 * self.half_slots
        self._shared = kvloft.SharedMemory(self._slots * self.chunk_bytes)

    def register(self, cache: kvloft.Cache) -> kvloft.Memory:
        sizes = [*self._part_bytes, self.chunk_bytes - sum(self._part_bytes)]  # With the padding.
        pieces = [
            kvloft.Piece(
                offset_bytes=offset * self._slots,
                block_stride_bytes=size,
                size_bytes=size,
                part_offset_bytes=offset,
            )
            for size, offset in zip(sizes, itertools.accumulate(sizes, initial=0), strict=False)
            if size
        ]
        return cache.register([self._shared], kvloft.Layout(block_count=self._slots, pieces=pieces))

    def batches(self, pages: int) -> Iterator[tuple[int, range]]:
        """The first page and the slots of each batch, which take the halves in turn."""
        for first in range(0, pages, self.half_slots):
            slot = first % self._slots
            yield first, range(slot, slot + min(self.half_slots, pages - first))

    def copy_in(self, slot: int, pages: Sequence[Sequence[int]]) -> None:
        for staged, address, size_bytes in self._runs(slot, pages):
            ctypes.memmove(staged, address, size_bytes)

    def copy_out(self, slot: int, pages: Sequence[Sequence[int]]) -> None:
        for staged, address, size_bytes in self._runs(slot, pages):
            ctypes.memmove(address, staged, size_bytes)

    def _runs(self, slot: int, pages: Sequence[Sequence[int]]) -> Iterator[tuple[int, int, int]]:
        row = self._shared._address
        for part, size in enumerate(self._part_bytes):
            first = 0
            for end in range(1, len(pages) + 1):
                if end == len(pages) or pages[end][part] != pages[end - 1][part] + size:
                    yield row + (slot + first) * size, pages[first][part], (end - first) * size
                    first = end
            row += self._slots * size
