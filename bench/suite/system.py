"""What a cache must do to be measured."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import hashlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from suite.work import Geometry

# How many prompts a disk tier must hold. A pool is given room for fewer.
DISK_PROMPTS = 3


@dataclass(frozen=True)
class Prompt:
    """What an engine has at hand before it calls a cache."""

    number: int
    keys: list[bytes]
    names: list[str]
    tokens: tuple[int, ...]

    @staticmethod
    def make(number: int, geometry: Geometry) -> Prompt:
        keys = [
            hashlib.sha256(b"%d/%d" % (number, i)).digest()[:16] for i in range(geometry.chunks)
        ]
        tokens = tuple(range(number, number + geometry.chunks * geometry.chunk_tokens))
        return Prompt(number, keys, [key.hex() for key in keys], tokens)


@dataclass(frozen=True)
class Setup:
    geometry: Geometry
    memory_path: Path
    disk: Path | None  # An empty folder for the disk tier, if there is to be one.
    stack: contextlib.ExitStack  # Unwound when the measurements have ended.


class System(abc.ABC):
    """A running cache and an engine's memory. `blocks` has an id for each block of the prompt."""

    layers: Sequence[memoryview]
    server_pid: int | None = None

    @abc.abstractmethod
    def __init__(self, setup: Setup) -> None: ...

    @abc.abstractmethod
    def store(self, prompt: Prompt, blocks: list[int]) -> None:
        """Timed. Returns once the blocks are free and a lookup would hit."""

    @abc.abstractmethod
    def lookup(self, prompt: Prompt) -> int:
        """Timed. How many leading chunks are held."""

    @abc.abstractmethod
    def load(self, prompt: Prompt, blocks: list[int]) -> None:
        """Timed. Follows a lookup that hit in full."""

    def wait_for_drive(self, prompt: Prompt) -> None:
        """Timed. Follows a store, which for some has waited already."""
        return

    def release(self, prompt: Prompt, loaded: bool) -> None:
        """Ends what a lookup began."""
        return

    def leave_on_disk(self, prompt: Prompt) -> None:
        """Takes it out of memory, unless the other prompts push it out."""
        return

    def forget(self, prompt: Prompt) -> None:
        """Makes room, so that no peer's time includes eviction."""
        return

    def call_for_nothing(self, prompt: Prompt) -> None:
        """Timed, as the limit of a lookup. Only kvloft is asked."""
        raise NotImplementedError

    def make_keys(self, prompt: Prompt) -> None:
        """Timed, for the comparison with a lookup that takes tokens. Only kvloft is asked."""
        raise NotImplementedError


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def split(memory: memoryview, size_bytes: int) -> list[memoryview]:
    return [memory[start : start + size_bytes] for start in range(0, len(memory), size_bytes)]


def private_layers(geometry: Geometry) -> list[memoryview]:
    """In one mapping, on huge pages where the kernel gives them."""
    memory = mmap.mmap(-1, geometry.layers * geometry.layer_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return split(memoryview(memory), geometry.layer_bytes)


def pieces(layers: Sequence[memoryview], block_bytes: int, blocks: list[int]) -> list[memoryview]:
    """The bytes of those blocks, in the order that they have in chunks."""
    starts = [block * block_bytes for block in blocks]
    return [layer[start : start + block_bytes] for start in starts for layer in layers]


class Addresses:
    """The addresses of each chunk's pieces. They are kept, so working them out is not timed."""

    def __init__(self, layers: Sequence[memoryview], geometry: Geometry) -> None:
        self._layers, self._geometry = layers, geometry
        self._known: dict[tuple[int, ...], list[list[int]]] = {}

    def of(self, blocks: list[int]) -> list[list[int]]:
        if (key := tuple(blocks)) not in self._known:
            flat = list(map(address_of, pieces(self._layers, self._geometry.block_bytes, blocks)))
            step = len(flat) // self._geometry.chunks
            self._known[key] = [flat[start : start + step] for start in range(0, len(flat), step)]
        return self._known[key]
