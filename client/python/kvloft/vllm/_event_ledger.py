"""What the daemon holds of the chunks that this engine has met, and what routers have been told.

Routers count references, so every store that is told gets exactly one removal. They drop a store
whose parent they do not know, so a chunk is told only after its parent. One thread may call it.
"""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvloft import ChunkEvent
from kvloft.vllm._event_format import Description, EventFormat

_Copy = tuple[int, str, str]  # A group, a medium and a tier.
_Place = tuple[int, str]  # A group and a medium.


@functools.lru_cache(maxsize=1024)
def _shared(value: frozenset[Any]) -> frozenset[Any]:
    """One object for equal sets: chunks are many, and their states are few."""
    return value


@dataclass(eq=False, slots=True)
class _Chunk:
    key: bytes
    parent: bytes | None
    description: Description
    held: frozenset[_Copy] = frozenset()
    told: frozenset[_Place] = frozenset()
    wiped: bool = False
    """Routers may have lost what was told."""


class Ledger:
    def __init__(self, event_format: EventFormat, limit_bytes: int) -> None:
        self._format = event_format
        self._room_bytes = limit_bytes
        self._chunks: OrderedDict[bytes, _Chunk] = OrderedDict()  # The least recently met first.
        self._changed: OrderedDict[_Chunk, None] = OrderedDict()
        self._waiting_for: dict[bytes, set[_Chunk]] = {}  # By the parent's key.
        self._unlocated: OrderedDict[bytes, None] = OrderedDict()
        self.sparse_groups: frozenset[int] = frozenset()
        """Those in which a chunk is of use without its parent."""

    def __contains__(self, key: bytes) -> bool:
        return key in self._chunks

    @property
    def has_news(self) -> bool:
        return bool(self._changed)

    @property
    def has_questions(self) -> bool:
        return bool(self._unlocated)

    def add(self, key: bytes, parent: bytes | None, description: Description) -> None:
        self._chunks[key] = _Chunk(key, parent, description)
        self._unlocated[key] = None
        self._room_bytes -= description.size_bytes

    def touch(self, chain: Sequence[bytes]) -> None:
        """Marks a chain as just met, and takes back the oldest chunks beyond the limit."""
        for key in reversed(chain):  # So that tails go before heads.
            if key in self._chunks:
                self._chunks.move_to_end(key)
        while self._room_bytes < 0:
            key, chunk = self._chunks.popitem(last=False)
            self._room_bytes += chunk.description.size_bytes
            self._unlocated.pop(key, None)
            self._stop_waiting(chunk)
            self._hold(chunk, frozenset())
            if not chunk.told:
                self._changed.pop(chunk, None)

    def apply(self, event: ChunkEvent) -> None:
        copy = {(event.group, event.medium, event.tier)}
        for key in event.keys:
            if chunk := self._chunks.get(key):
                self._hold(
                    chunk, chunk.held | copy if event.kind == "stored" else chunk.held - copy
                )

    def take_questions(self, limit: int) -> list[bytes]:
        """Keys that may have been stored before their events were followed."""
        keys = list(itertools.islice(self._unlocated, limit))
        for key in keys:
            del self._unlocated[key]
        return keys

    def keys(self) -> Iterable[bytes]:
        """Heads first, mostly."""
        return list(reversed(self._chunks))

    def doubt(self, key: bytes) -> None:
        """Takes the chunk back until the daemon has been asked about it."""
        self._hold(self._chunks[key], frozenset())
        self._unlocated[key] = None

    def repeat(self, key: bytes) -> None:
        if (chunk := self._chunks[key]).told:
            chunk.wiped = True
            self._changed[chunk] = None

    def take_news(self) -> list[Any]:
        """The events, if any, of the chunk that changed first."""
        chunk, _ = self._changed.popitem(last=False)
        self._stop_waiting(chunk)
        events = []
        if chunk.wiped:
            events += self._removals(chunk, chunk.told)
            chunk.told, chunk.wiped = frozenset(), False
        held = frozenset((group, medium) for group, medium, _ in chunk.held)
        new = {place for place in held - chunk.told if self._can_tell(chunk, place[0])}
        # Stores first: a router forgets a hash once it has no place.
        events += (self._format.stored(chunk.description, *place) for place in sorted(new))
        events += self._removals(chunk, chunk.told - held)
        chunk.told = _shared(chunk.told & held | new)
        if chunk.told != held and chunk.parent is not None:
            self._waiting_for.setdefault(chunk.parent, set()).add(chunk)
        if new:
            self._changed.update(dict.fromkeys(self._waiting_for.pop(chunk.key, ())))
        return events

    def _removals(self, chunk: _Chunk, places: frozenset[_Place]) -> list[Any]:
        return [self._format.removed(chunk.description, *place) for place in sorted(places)]

    def _can_tell(self, chunk: _Chunk, group: int) -> bool:
        if chunk.parent is None or group in self.sparse_groups:
            return True
        parent = self._chunks.get(chunk.parent)
        return parent is not None and not parent.wiped and any(g == group for g, _ in parent.told)

    def _hold(self, chunk: _Chunk, held: frozenset[_Copy]) -> None:
        if held != chunk.held:
            chunk.held = _shared(held)
            self._changed[chunk] = None

    def _stop_waiting(self, chunk: _Chunk) -> None:
        if chunk.parent is not None and (siblings := self._waiting_for.get(chunk.parent)):
            siblings.discard(chunk)
            if not siblings:
                del self._waiting_for[chunk.parent]
