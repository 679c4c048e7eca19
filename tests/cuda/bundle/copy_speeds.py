"""Stores and loads a prompt in the layout of each popular model, by one way of copying.

Usage: copy_speeds.py WAY, which is "staged" or a value of the daemon's --gpu-copy.

It verifies every byte, times each direction against one contiguous pinned copy of as many bytes,
and times a matrix multiplication beside each. All ranks of a model share the one GPU and its link,
and take different blocks of one tensor.
"""

import collections
import contextlib
import itertools
import os
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import device
import model_layouts
import torch
from daemon import Daemon
from findings import STAND_IN, case, finish, report
from model_layouts import Shape

import kvloft

WAY = sys.argv[1]
# The targets are those of the default, so it gets more of the time.
STORE_BYTES, POOL_BYTES, ROUNDS = (2 << 30, 10 << 30, 5) if WAY == "auto" else (1 << 29, 6 << 30, 1)
if STAND_IN:
    STORE_BYTES, POOL_BYTES, ROUNDS = 1, 512 << 20, 1
WORD_BYTES = 8

Blocks = list[list[list[int]]]
"""Block ids, by rank and group."""


def _held_chunks(shape: Shape, chunks: int) -> list[int]:
    """How many of a prompt's last chunks each group keeps."""
    return [min(group.window_chunks or chunks, chunks) for group in shape.groups]


def _stored_bytes(shape: Shape, chunks: int) -> int:
    held = _held_chunks(shape, chunks)
    return sum(count * group.chunk_bytes for count, group in zip(held, shape.groups, strict=True))


class Prompt:
    """The sizes of the shortest prompt of several chunks that stores `STORE_BYTES`."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.chunks = next(n for n in itertools.count(2) if _stored_bytes(shape, n) >= STORE_BYTES)
        held = zip(_held_chunks(shape, self.chunks), shape.blocks_per_chunk, strict=True)
        self.group_blocks = [chunks * blocks for chunks, blocks in held]
        self.block_count = shape.ranks * sum(self.group_blocks) * 5 // 4 + 1
        self.tensor_bytes = self.block_count * shape.block_bytes
        self.layouts = [shape.layouts(rank, self.block_count) for rank in range(shape.ranks)]
        self.stored_bytes = _stored_bytes(shape, self.chunks)
        # This is more than was stored if several ranks need the same bytes.
        self.loaded_bytes = sum(
            blocks * piece.repeat * piece.size_bytes
            for layouts in self.layouts
            for blocks, layout in zip(self.group_blocks, layouts, strict=True)
            for piece in layout.pieces
        )

    def shuffled_blocks(self) -> Blocks:
        ids = iter(random.sample(range(self.block_count), self.block_count))
        return [[[next(ids) for _ in range(n)] for n in self.group_blocks] for _ in self.layouts]

    def slots(self, blocks: Blocks) -> list[list[list[int | None]]]:
        """As the client takes them, with None for the chunks that lie before a window."""
        lengths = [self.chunks * count for count in self.shape.blocks_per_chunk]
        return [
            [[None] * (length - len(ids)) + ids for length, ids in zip(lengths, rank, strict=True)]
            for rank in blocks
        ]


def _words(tensor: Any, shape: tuple[int, ...], strides_bytes: tuple[int, ...], offset: int) -> Any:
    """A view of a tensor of bytes. The last entry of `shape` counts bytes, as `offset` does."""
    assert all(each % WORD_BYTES == 0 for each in (shape[-1], *strides_bytes, offset))
    words = tensor.flatten()[offset:].view(torch.int64)
    strides = (*(each // WORD_BYTES for each in strides_bytes), 1)
    return words.as_strided((*shape[:-1], shape[-1] // WORD_BYTES), strides)


class Engine:
    def __init__(
        self, prompt: Prompt, kv: Any, client: kvloft.Client, stack: contextlib.ExitStack
    ) -> None:
        shape = prompt.shape
        self._prompt, self._kv = prompt, kv[: prompt.tensor_bytes]
        self._cache = client.open(shape.model, None, shape.chunk_tokens, groups=shape.groups)
        copy_path = WAY if WAY in ("auto", "staged") else "direct"
        self.memories = [
            stack.enter_context(self._cache.register([self._kv], layouts, copy_path=copy_path))
            for layouts in prompt.layouts
        ]
        self._sources, self._targets = prompt.shuffled_blocks(), prompt.shuffled_blocks()
        self._source_slots, self._target_slots = map(prompt.slots, (self._sources, self._targets))
        self._keys: list[bytes] = []

    def _finish(self, transfers: list[kvloft.Transfer]) -> None:
        for transfer in transfers:
            assert transfer.wait() == self._prompt.chunks, f"it fell short: {transfer.reason}"

    def store(self) -> float:
        """Stores new chunks, and returns how many seconds that took."""
        self._keys = [os.urandom(16) for _ in range(self._prompt.chunks)]
        options = {"store_id": os.urandom(16), "slices": len(self.memories)}
        ranks = zip(self.memories, self._source_slots, strict=True)
        start = time.perf_counter()
        self._finish([self._cache.store(self._keys, *rank, **options) for rank in ranks])
        return time.perf_counter() - start

    def load(self) -> float:
        """Looks up and loads what was stored last, and returns how many seconds that took."""
        ranks = zip(self.memories, self._target_slots, strict=True)
        start = time.perf_counter()
        with self._cache.lookup(self._keys, readers=len(self.memories)) as hit:
            self._finish([hit.load(*rank) for rank in ranks])
            return time.perf_counter() - start

    def _pieces(self, blocks: Blocks, parts: list[Any]) -> Iterator[tuple[Any, ...]]:
        """Yields each piece, its view by block id, the ids, and its view in its group's `parts`."""
        for layouts, rank_blocks in zip(self._prompt.layouts, blocks, strict=True):
            for layout, ids, part in zip(layouts, rank_blocks, parts, strict=True):
                index = torch.tensor(ids, device=device.DEVICE)
                for piece in layout.pieces:
                    size = piece.repeat, piece.size_bytes
                    strides = piece.block_stride_bytes, piece.repeat_stride_bytes
                    paged = _words(
                        self._kv, (layout.block_count, *size), strides, piece.offset_bytes
                    )
                    strides = part.shape[1], piece.part_stride_bytes
                    packed = _words(part, (len(ids), *size), strides, piece.part_offset_bytes)
                    yield piece, paged, index, packed

    def verify(self) -> None:
        """Each rank must get the bytes that their owner stored, and nothing else may change."""
        shape, words = self._prompt.shape, self._kv.view(torch.int64)
        parts = [
            self._kv.new_zeros(blocks, group.chunk_bytes // per_chunk)
            for blocks, group, per_chunk in zip(
                self._prompt.group_blocks, shape.groups, shape.blocks_per_chunk, strict=True
            )
        ]
        words.random_()
        for piece, paged, ids, packed in self._pieces(self._sources, parts):
            if not piece.load_only:
                packed.copy_(paged[ids])
        device.wait()
        self.store()
        words.zero_()
        device.wait()
        self.load()
        for piece, paged, ids, packed in self._pieces(self._targets, parts):
            assert paged[ids].equal(packed), f"other bytes came back in {piece}"
            paged[ids] = 0
        assert not words.any(), "the load wrote outside its pieces"


@contextlib.contextmanager
def _repeating(
    client: kvloft.Client, transfer: Callable[[], float], seconds: list[float]
) -> Iterator[None]:
    """Repeats the transfer on another thread meanwhile, and appends its times to `seconds`."""
    began, ended = threading.Event(), threading.Event()

    def repeat() -> None:
        began.set()
        seconds.append(transfer())
        while not ended.is_set():
            seconds.append(transfer())

    with ThreadPoolExecutor(1) as thread:
        repeats = thread.submit(repeat)
        began.wait()
        try:
            yield
        finally:
            ended.set()
            repeats.result()
    client.drain()  # Checksums lag behind unbroken stores, and their chunks would fill the pool.


class Bench:
    def __init__(self, client: kvloft.Client, prompts: list[Prompt]) -> None:
        self._client, self._matmul = client, device.Matmul()
        self._kv = device.zeros(max(prompt.tensor_bytes for prompt in prompts))
        self._host = device.pinned(max(prompt.stored_bytes for prompt in prompts))

    def fill_pool(self, prompt: Prompt) -> None:
        """Afterwards all of it is pinned, and each store must evict, as in a daemon at work."""
        with contextlib.ExitStack() as stack:
            engine = Engine(prompt, self._kv, self._client, stack)
            for _ in range(POOL_BYTES // prompt.stored_bytes + 1):
                engine.store()
                self._client.drain()

    def measure(self, prompt: Prompt) -> None:
        with contextlib.ExitStack() as stack:
            engine = Engine(prompt, self._kv, self._client, stack)
            engine.verify()
            host = self._host[: prompt.stored_bytes]
            on_gpu = self._kv[: len(host)]
            for direction, transfer, size_bytes, copy in (
                ("load", engine.load, prompt.loaded_bytes, lambda: on_gpu.copy_(host, True)),
                ("store", engine.store, prompt.stored_bytes, lambda: host.copy_(on_gpu, True)),
            ):
                before = self._copied_bytes()
                figures = self._compare(transfer, size_bytes, copy, len(host))
                calls = "+".join(self._copied_bytes() - before)
                names = {"way": WAY, "model": prompt.shape.model, "ranks": prompt.shape.ranks}
                path = engine.memories[0].copy_path
                report("copies", **names, direction=direction, path=path, calls=calls, **figures)

    def _copied_bytes(self) -> collections.Counter[str]:
        """By the way that the daemon took, since not every piece can go the forced way."""
        copies = (each for gpu in self._client.status()["gpus"] for each in gpu["copies"])
        counts = (collections.Counter(each["copied_bytes"]) for each in copies)
        return sum(counts, collections.Counter())

    def _compare(
        self,
        transfer: Callable[[], float],
        size_bytes: int,
        copy: Callable[[], object],
        copy_bytes: int,
    ) -> dict[str, float]:
        ours, pinned, beside = [], [], []
        for _ in range(max(ROUNDS, 1 if STAND_IN else 3)):
            self._client.drain()
            pinned.append(device.seconds(copy))
            ours.append(transfer())
        self._client.drain()
        slowdown = self._matmul.slowdown(lambda: _repeating(self._client, transfer, beside), ROUNDS)
        rate, pinned_rate = size_bytes / statistics.median(ours), copy_bytes / min(pinned)
        return {
            "GBps": rate / 1e9,
            "of_pinned_copy": rate / pinned_rate,
            "beside_matmul": size_bytes / statistics.mean(beside) / pinned_rate,
        } | slowdown


def main() -> None:
    prompts = [Prompt(shape) for shape in model_layouts.read()]
    forced = () if WAY in ("auto", "staged") else ("--gpu-copy", WAY)
    with (
        Daemon("--policy", "lru", *forced, memory=str(POOL_BYTES)) as daemon,
        kvloft.connect(daemon.address, timeout=60) as client,
    ):
        try:
            bench = Bench(client, prompts)
            with case("filling the pool"):
                bench.fill_pool(prompts[0])
            for prompt in prompts:
                with case(f"{prompt.shape.model} at {prompt.shape.ranks} ranks"):
                    bench.measure(prompt)
            print(daemon.run("status").stdout)
        finally:
            print(daemon.log())
    finish()


if __name__ == "__main__":
    main()
