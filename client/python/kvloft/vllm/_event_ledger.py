"""Tracks which of this engine's chunks the daemon holds, and which have been published to routers.

Routers count references, so each published store is followed by exactly one removal. They drop a
store whose parent they do not know, so a chunk is published only after its parent, unless vLLM
has published that on the GPU. Only one thread may call it.
"""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvloft import ChunkEvent
from kvloft.vllm._event_format import Description, EventFormat

_Copy = tuple[int, str, str]  # A group, a medium and a tier.
_Place = tuple[int, str]  # A group and a medium.


@functools.lru_cache(maxsize=1024)
def _shared(value: frozenset[Any]) -> frozenset[Any]:
    """Interns equal sets to save memory, since many chunks share a few states."""
    return value


@dataclass(eq=False, slots=True)
class _Chunk:
    key: bytes
    parent: bytes | None
    description: Description
    held: frozenset[_Copy] = frozenset()
    published: frozenset[_Place] = frozenset()
    needs_republishing: bool = False
    """Routers have cleared their index since the chunk was published."""


class Ledger:
    def __init__(self, event_format: EventFormat, limit_bytes: int) -> None:
        self._format = event_format
        self._free_bytes = limit_bytes
        self._chunks: OrderedDict[bytes, _Chunk] = OrderedDict()  # Least recently used first.
        self._changed: OrderedDict[_Chunk, None] = OrderedDict()
        self._waiting_for: dict[bytes, set[_Chunk]] = {}  # By the parent's key.
        self._unlocated: OrderedDict[bytes, None] = OrderedDict()
        self.sparse_groups: frozenset[int] = frozenset()
        """The groups with a window, in which a chunk is useful without its parent."""
        self.is_on_gpu: Callable[[bytes], bool] = lambda key: False

    def __contains__(self, key: bytes) -> bool:
        return key in self._chunks

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    @property
    def has_unlocated(self) -> bool:
        return bool(self._unlocated)

    def add(self, key: bytes, parent: bytes | None, description: Description) -> None:
        self._chunks[key] = _Chunk(key, parent, description)
        self._unlocated[key] = None
        self._free_bytes -= description.size_bytes

    def touch(self, chain: Sequence[bytes]) -> None:
        """Marks a chain as just used, and evicts the oldest chunks beyond the size limit."""
        for key in reversed(chain):  # In this order, tails are evicted before heads.
            if key in self._chunks:
                self._chunks.move_to_end(key)
        while self._free_bytes < 0:
            key, chunk = self._chunks.popitem(last=False)
            self._free_bytes += chunk.description.size_bytes
            self._unlocated.pop(key, None)
            self._stop_waiting(chunk)
            self._set_held(chunk, frozenset())
            if not chunk.published:
                self._changed.pop(chunk, None)

    def apply(self, event: ChunkEvent) -> None:
        copy = {(event.group, event.medium, event.tier)}
        for key in event.keys:
            if chunk := self._chunks.get(key):
                self._set_held(
                    chunk, chunk.held | copy if event.kind == "stored" else chunk.held - copy
                )

    def check_parents(self, keys: Iterable[bytes]) -> None:
        """Call it when these chunks may have come onto the GPU."""
        for key in keys if self._waiting_for else ():
            if key in self._waiting_for and self.is_on_gpu(key):
                self._changed.update(dict.fromkeys(self._waiting_for.pop(key)))

    def take_unlocated(self, limit: int) -> list[bytes]:
        """Returns keys to locate, since the daemon may have stored them before it was watched."""
        keys = list(itertools.islice(self._unlocated, limit))
        for key in keys:
            del self._unlocated[key]
        return keys

    def keys(self) -> Iterable[bytes]:
        """Returns the most recently used first, which mostly puts heads before tails."""
        return list(reversed(self._chunks))

    def invalidate(self, key: bytes) -> None:
        """Treats the chunk as absent until it has been located again."""
        self._set_held(self._chunks[key], frozenset())
        self._unlocated[key] = None

    def republish(self, key: bytes) -> None:
        if (chunk := self._chunks[key]).published:
            chunk.needs_republishing = True
            self._changed[chunk] = None

    def take_change(self) -> list[Any]:
        """Returns the events, if any, for the oldest change."""
        chunk, _ = self._changed.popitem(last=False)
        self._stop_waiting(chunk)
        events = []
        if chunk.needs_republishing:
            events += self._removals(chunk, chunk.published)
            chunk.published, chunk.needs_republishing = frozenset(), False
        held = frozenset((group, medium) for group, medium, _ in chunk.held)
        new = {place for place in held - chunk.published if self._can_publish(chunk, place[0])}
        # Stores first: a router forgets a hash once it has no place.
        events += (self._format.stored(chunk.description, *place) for place in sorted(new))
        events += self._removals(chunk, chunk.published - held)
        chunk.published = _shared(chunk.published & held | new)
        if chunk.published != held and chunk.parent is not None:
            self._waiting_for.setdefault(chunk.parent, set()).add(chunk)
        if new:
            self._changed.update(dict.fromkeys(self._waiting_for.pop(chunk.key, ())))
        return events

    def _removals(self, chunk: _Chunk, places: frozenset[_Place]) -> list[Any]:
        return [self._format.removed(chunk.description, *place) for place in sorted(places)]

    def _can_publish(self, chunk: _Chunk, group: int) -> bool:
        if chunk.parent is None or group in self.sparse_groups or self.is_on_gpu(chunk.parent):
            return True
        parent = self._chunks.get(chunk.parent)
        return (
            parent is not None
            and not parent.needs_republishing
            and any(g == group for g, _ in parent.published)
        )

    def _set_held(self, chunk: _Chunk, held: frozenset[_Copy]) -> None:
        if held != chunk.held:
            chunk.held = _shared(held)
            self._changed[chunk] = None

    def _stop_waiting(self, chunk: _Chunk) -> None:
        if chunk.parent is not None and (siblings := self._waiting_for.get(chunk.parent)):
            siblings.discard(chunk)
            if not siblings:
                del self._waiting_for[chunk.parent]
