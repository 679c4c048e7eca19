"""Times one system's work, and checks that it was done."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from suite.processes import Failure, scratch_folder
from suite.system import DISK_PROMPTS, Prompt, Setup, System, pieces
from suite.work import LOOKUP_KEYS, Geometry, Places

_CALLS_PER_TIMING = 20
_LOOKUP_GEOMETRY = Geometry(layers=1, block_bytes=4096, blocks_per_chunk=1, chunks=LOOKUP_KEYS)
_PATTERN_STARTS = 1 << 20


class Rig:
    """A system, the prompts that it holds, and scattered blocks to store from and to load into."""

    def __init__(self, kind: type[System], setup: Setup) -> None:
        self.system = kind(setup)
        self._held: collections.deque[Prompt] = collections.deque()
        self._geometry, self._disk = setup.geometry, setup.disk
        self._numbers, self._disk_loads = itertools.count(), itertools.count()
        generator = random.Random(1)
        self._pattern = generator.randbytes(_PATTERN_STARTS + setup.geometry.block_bytes)
        blocks = generator.sample(range(2 * setup.geometry.blocks), 2 * setup.geometry.blocks)
        self._sources, self._targets = blocks[::2], blocks[1::2]
        # From here on, every page is faulted in and a pool that evicts by itself is full.
        for _ in range(DISK_PROMPTS if setup.disk else 2):
            self.time_store()

    def _pieces(self, prompt: Prompt, blocks: list[int]) -> list[tuple[int, memoryview]]:
        """Each piece, with the place in the pattern at which its bytes start."""
        views = pieces(self.system.layers, self._geometry.block_bytes, blocks)
        first = prompt.number * len(views)
        return [((first + i) % _PATTERN_STARTS, view) for i, view in enumerate(views)]

    def time_store(self) -> float:
        if len(self._held) == (DISK_PROMPTS if self._disk else 1):
            self.system.forget(self._held.popleft())
        prompt = Prompt.make(next(self._numbers), self._geometry)
        for start, view in self._pieces(prompt, self._sources):
            view[:] = memoryview(self._pattern)[start : start + len(view)]
        began = time.perf_counter()
        self.system.store(prompt, self._sources)
        if self._disk:
            self.system.wait_for_drive(prompt)
        seconds = time.perf_counter() - began
        self._held.append(prompt)
        return seconds

    def time_pool_load(self) -> float:
        return self._time_load(self._held[0])

    def _time_load(self, prompt: Prompt) -> float:
        targets = self._pieces(prompt, self._targets)
        zeros = bytes(self._geometry.block_bytes)
        for _, view in targets:
            view[:] = zeros
        began = time.perf_counter()
        self._look_up(prompt)
        self.system.load(prompt, self._targets)
        seconds = time.perf_counter() - began
        self.system.release(prompt, loaded=True)
        if wrong := sum(not self._pattern.startswith(view, start) for start, view in targets):
            raise Failure(f"{wrong} of {len(targets)} loaded pieces were wrong")
        return seconds

    def time_disk_load(self) -> float:
        assert self._disk
        # The newest prompt may stay in a pool for good. The others take turns.
        prompt = self._held[next(self._disk_loads) % (DISK_PROMPTS - 1)]
        self.system.leave_on_disk(prompt)
        _drop_from_page_cache(self._disk)
        with self._reaching_a_drive("read_bytes"):
            return self._time_load(prompt)

    def time_disk_store(self) -> float:
        with self._reaching_a_drive("write_bytes"):
            return self.time_store()

    def time_lookup(self) -> float:
        seconds = 0.0
        for _ in range(_CALLS_PER_TIMING):
            began = time.perf_counter()
            self._look_up(self._held[0])
            seconds += time.perf_counter() - began
            self.system.release(self._held[0], loaded=False)
        return seconds / _CALLS_PER_TIMING

    def time_calls(self, call: Callable[[Prompt], None]) -> float:
        began = time.perf_counter()
        for _ in range(_CALLS_PER_TIMING):
            call(self._held[0])
        return (time.perf_counter() - began) / _CALLS_PER_TIMING

    def _look_up(self, prompt: Prompt) -> None:
        if (count := self.system.lookup(prompt)) != self._geometry.chunks:
            raise Failure(f"a lookup found {count} of {self._geometry.chunks} stored chunks")

    @contextlib.contextmanager
    def _reaching_a_drive(self, counter: str) -> Iterator[None]:
        """Fails unless the kernel's count for this process and the server grows by a prompt."""
        pids = {os.getpid(), self.system.server_pid or os.getpid()}
        before = _io_count(pids, counter)
        yield
        moved, size_bytes = _io_count(pids, counter) - before, self._geometry.size_bytes
        if moved < size_bytes:
            raise Failure(f"only {moved} of {size_bytes} bytes came from a drive or went to one")


def _io_count(pids: set[int], counter: str) -> int:
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/io").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith(counter))


def _drop_from_page_cache(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError), Path(parent, name).open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Trials:
    """Starts the system afresh for the pool, the disk and lookups, and for each geometry."""

    def __init__(self, kind: type[System], places: Places) -> None:
        self._kind, self._places = kind, places
        self._stack = contextlib.ExitStack()
        self._rig_for = functools.lru_cache(maxsize=1)(self._start)

    def _start(self, purpose: str, geometry: Geometry) -> Rig:
        self.close()
        disk = None
        if purpose == "disk":
            disk = self._stack.enter_context(scratch_folder(self._places.disk_path))
        return Rig(self._kind, Setup(geometry, self._places.memory_path, disk, self._stack))

    def run(self, work: str, geometry: Geometry) -> float:
        """Does it once, and returns the seconds."""
        trials: dict[str, tuple[str, Callable[[Rig], float]]] = {
            "pool store": ("pool", Rig.time_store),
            "pool load": ("pool", Rig.time_pool_load),
            "disk store": ("disk", Rig.time_disk_store),
            "disk load": ("disk", Rig.time_disk_load),
            "lookup": ("lookup", Rig.time_lookup),
            "empty call": ("lookup", lambda rig: rig.time_calls(rig.system.call_for_nothing)),
            "keys": ("lookup", lambda rig: rig.time_calls(rig.system.make_keys)),
        }
        purpose, trial = trials[work]
        return trial(self._rig_for(purpose, _LOOKUP_GEOMETRY if purpose == "lookup" else geometry))

    def close(self) -> None:
        self._stack.close()
