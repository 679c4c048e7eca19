"""Counts the copies that a real daemon asks of the stand-in driver for each recorded model layout.

Every rank stores its share of a short prompt from scattered blocks, and loads it back.
"""

from __future__ import annotations

import ctypes
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import model_layouts
from daemon import BIN_DIR, Daemon, wait_until

import kvloft

SMALL_BYTES = 64 << 10  # An H100 moves smaller plain entries at a fraction of its speed.
_TIMEOUT_S = 120


class Entries(NamedTuple):
    """The entries of one transfer, over all ranks, as pairs of a width in bytes and rows."""

    pairs: list[tuple[int, int]]

    @property
    def size_bytes(self) -> int:
        return sum(width * rows for width, rows in self.pairs)

    @property
    def small_share(self) -> float:
        """The share of the bytes that are in small plain entries."""
        small = (width for width, rows in self.pairs if rows == 1 and width < SMALL_BYTES)
        return sum(small) / self.size_bytes

    @property
    def median_width_bytes(self) -> int:
        """Half of the bytes are in plain entries or rows that are at least this wide."""
        left_bytes = self.size_bytes / 2
        for width, rows in sorted(self.pairs):
            left_bytes -= width * rows
            if left_bytes < 0:
                break
        return width

    @property
    def row_widths_bytes(self) -> set[int]:
        return {width for width, rows in self.pairs if rows > 1}


class Counted(NamedTuple):
    shape: model_layouts.Shape
    store: Entries
    load: Entries


def count(chunks: int) -> list[Counted]:
    """Runs this file in a process of its own, which is what loads the driver."""
    paths = Path(__file__).parents[1], Path(kvloft.__file__).parents[1]
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(BIN_DIR / "cuda-stand-in"),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    output = subprocess.check_output([sys.executable, __file__, str(chunks)], env=environment)
    return [
        Counted(shape, *map(Entries, transfers))
        for shape, transfers in zip(model_layouts.read(), json.loads(output), strict=True)
    ]


def table(counts: Sequence[Counted]) -> str:
    lines = [
        "| Model | Ranks | Layout | Allocations | Small, store | Small, load | Median, store "
        "| Median, load | Strided rows |",
        "|---|--:|---|--:|--:|--:|--:|--:|---|",
    ]
    for shape, store, load in counts:
        widths = sorted(store.row_widths_bytes | load.row_widths_bytes)
        cells = [shape.model, str(shape.ranks), f"`{shape.vllm_layout}`", str(shape.allocations)]
        cells += [f"{each.small_share:.2%}" for each in (store, load)]
        cells += [_kib(each.median_width_bytes) for each in (store, load)]
        lines.append(f"| {' | '.join(cells)} | {', '.join(map(_kib, widths)) or 'None'} |")
    return "\n".join(lines) + "\n"


def _kib(size_bytes: int) -> str:
    return f"{size_bytes / 1024:,.0f} KiB"


class _Gpu:
    def __init__(self) -> None:
        self._driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def allocate(self, size_bytes: int, stack: ExitStack) -> kvloft.DevicePointer:
        address = ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size_bytes))
        stack.callback(self._call, "cuMemFree_v2", address)
        return kvloft.DevicePointer(address.value, size_bytes)

    def _call(self, function: str, *arguments: object) -> None:
        if result := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {result}")


def _take_entries(log: Path, allocation_bytes: int) -> Entries:
    """Empties the stand-in's log, and returns the copies of the engine's memory that it had."""
    lines = [map(int, line.split()) for line in log.read_text().splitlines()]
    log.write_text("")
    return Entries([(width, rows) for size, width, rows in lines if size == allocation_bytes])


def _scattered_blocks(shape: model_layouts.Shape, chunks: int) -> list[list[int | None]]:
    """Each group's blocks for a hit. All ids are even, so no two blocks' copies can merge."""
    ids = list(range(0, 2 * chunks * sum(shape.blocks_per_chunk), 2))
    random.Random(0).shuffle(ids)
    return [
        [
            ids.pop() if chunk >= chunks - (group.window_chunks or chunks) else None
            for chunk in range(chunks)
            for _ in range(per_chunk)
        ]
        for group, per_chunk in zip(shape.groups, shape.blocks_per_chunk, strict=True)
    ]


def _round_trip(
    client: kvloft.Client, gpu: _Gpu, log: Path, shape: model_layouts.Shape, chunks: int
) -> tuple[Entries, Entries]:
    name = f"{shape.model} at {shape.ranks}"
    cache = client.open(name, groups=shape.groups, chunk_tokens=1)
    keys, blocks = cache.keys(range(chunks)), _scattered_blocks(shape, chunks)
    block_count = 2 * chunks * sum(shape.blocks_per_chunk)
    with ExitStack() as stack:
        size_bytes = shape.allocation_bytes(block_count)  # All ranks share these tensors.
        tensors = [gpu.allocate(size_bytes, stack) for _ in range(shape.allocations)]
        ranks = [
            stack.enter_context(cache.register(tensors, shape.split_layouts(rank, block_count)))
            for rank in range(shape.ranks)
        ]
        _take_entries(log, size_bytes)
        for each in [cache.store(keys, r, blocks, slices=len(ranks), store_id=name) for r in ranks]:
            each.wait()
        store = _take_entries(log, size_bytes)
        with cache.lookup(keys, readers=len(ranks)) as hit:
            assert hit.count == chunks, f"{name} was not stored"
            for memory in ranks:
                assert hit.load(memory, blocks).wait() == chunks, f"{name} was not loaded"
        load = _take_entries(log, size_bytes)
    hit_bytes = sum(g.chunk_bytes * min(g.window_chunks or chunks, chunks) for g in shape.groups)
    assert store.size_bytes == hit_bytes <= load.size_bytes, f"the log lacks copies of {name}"
    # The next store may have to evict these chunks.
    wait_until(lambda: not client.status()["tiers"][0]["pinned_bytes"], "no pins", _TIMEOUT_S)
    return store, load


def main() -> None:
    chunks, gpu = int(sys.argv[1]), _Gpu()
    with tempfile.NamedTemporaryFile() as log:
        variables = {"CUDA_STAND_IN_COPY_LOG": log.name}
        with (
            Daemon(memory=f"{128 + 32 * chunks}MiB", env=variables) as daemon,
            kvloft.connect(daemon.address, timeout=_TIMEOUT_S) as client,
        ):
            shapes = model_layouts.read()
            trips = [_round_trip(client, gpu, Path(log.name), each, chunks) for each in shapes]
    print(json.dumps([[entries.pairs for entries in trip] for trip in trips]))


if __name__ == "__main__":
    main()
