"""Asks the driver itself what its documentation leaves open, with no daemon in between.

Usage: driver_questions.py widths | pinning | overlap | batches
"""

import contextlib
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np
from cuda_driver import BATCH_ENTRIES, ROWS, WAYS, Copier, Driver, shared_bytes
from findings import STAND_IN, case, finish, report

MIB = 1 << 20
COPY_BYTES = (16 if STAND_IN else 128) * MIB
MOST_BLOCKS = 4 if STAND_IN else 512
# The odd ones are rows of DeepSeek V3.2 and V4.
WIDTHS_BYTES = (512, 1168, 4096, 8448, 16384, 32768, 41984, 65536, 262144)
DIRECTIONS = {"load": True, "store": False}


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _gbps(size_bytes: int, copy: Callable[[], None]) -> float:
    return size_bytes / statistics.median(_seconds(copy) for _ in range(3)) / 1e9


def _blocks(width_bytes: int) -> int:
    return min(COPY_BYTES // (ROWS * width_bytes), MOST_BLOCKS)


def _verify(
    copier: Copier, load: Callable[[], None], store: Callable[[], None], shape: tuple[int, int]
) -> None:
    """Compares what the two functions move with contiguous copies. `shape` is blocks and width."""
    blocks, width_bytes = shape
    host = copier.host[: blocks * ROWS * width_bytes].view(np.uint64)
    sent = np.random.default_rng().bit_generator.random_raw(len(host))
    host[:] = sent
    load()
    host[:] = 0
    copier.whole(host.nbytes, load=False)()
    on_gpu = sent.reshape(blocks, ROWS, -1).swapaxes(0, 1)
    assert np.array_equal(host.reshape(on_gpu.shape), on_gpu), "the GPU got other bytes"
    host[:] = 0
    store()
    assert np.array_equal(host, sent), "the host got other bytes"


def widths() -> None:
    """How quick is each way to copy, by the width of a row? Calls include Python's overhead."""
    copier = Copier(Driver(), COPY_BYTES)
    for width_bytes in WIDTHS_BYTES:
        blocks = _blocks(width_bytes)
        size_bytes = blocks * ROWS * width_bytes
        rates = {
            name: {"contiguous": _gbps(size_bytes, copier.whole(size_bytes, load))}
            for name, load in DIRECTIONS.items()
        }
        for way in WAYS:
            with case(f"{way} of {width_bytes} B"):
                load, store = (copier.pieces(way, width_bytes, blocks, it) for it in (True, False))
                _verify(copier, load, store, (blocks, width_bytes))
                rates["load"][way] = _gbps(size_bytes, load)
                rates["store"][way] = _gbps(size_bytes, store)
        for name, by_way in rates.items():
            report(f"{name}s in GB/s, by the width of a row", width_bytes=width_bytes, **by_way)


def pinning() -> None:
    """Does a thread that pins slabs, as the daemon's does, hold up copies on another?"""
    driver, size_bytes = Driver(), 16 * MIB
    copy = Copier(driver, size_bytes).whole(size_bytes, load=True)
    slabs = [shared_bytes(64 * MIB) for _ in range(2 if STAND_IN else 64)]

    def pin() -> None:
        driver.enter()
        for slab in slabs:
            driver.pin(slab)

    copy()
    quiet = [_seconds(copy) for _ in range(5 if STAND_IN else 500)]
    with ThreadPoolExecutor(1) as thread:
        pinned = thread.submit(_seconds, pin)
        busy = [_seconds(copy)]
        while not pinned.done():
            busy.append(_seconds(copy))
    pinning_gbps = sum(slab.nbytes for slab in slabs) / pinned.result() / 1e9
    for times, rate in (quiet, 0), (busy, pinning_gbps):
        report(
            "loads of 16 MiB beside pinning",
            pinning_GBps=rate,
            copying_GBps=size_bytes / statistics.mean(times) / 1e9,
            slowest_ms=1e3 * max(times),
        )


def _copy_on_request(parent: Connection) -> None:
    """Repeats the copy that the parent names until it says to stop, and answers with the rate."""
    copier = Copier(Driver(), COPY_BYTES)
    while True:
        way, width_bytes, load, flag = parent.recv()
        blocks = _blocks(width_bytes)
        copy = copier.pieces(way, width_bytes, blocks, load, flag)
        copy()
        parent.send("copying")
        times = [_seconds(copy)]
        while not parent.poll():
            times.append(_seconds(copy))
        parent.recv()
        parent.send(blocks * ROWS * width_bytes / statistics.mean(times) / 1e9)


def overlap() -> None:
    """Does a batch use the copy engines, with the flag that asks for them and without?

    The copies run in another process, as the daemon's do. If the driver made them with a kernel,
    the GPU would alternate between the two processes, and the products would slow down.
    """
    child, childs_end = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=_copy_on_request, args=(childs_end,), daemon=True).start()
    childs_end.close()
    import device  # The other questions do without torch.

    matmul, rates = device.Matmul(), []

    @contextlib.contextmanager
    def copying() -> Iterator[None]:
        child.send((way, width_bytes, DIRECTIONS[direction], flag))
        child.recv()
        yield
        child.send("stop")
        rates.append(child.recv())

    for way, width_bytes, direction, flag in itertools.product(
        ("plain batch", "strided batch"), (4096, 65536), DIRECTIONS, (True, False)
    ):
        slowdown = matmul.slowdown(copying, rounds=2)
        shape = {"way": way, "width_bytes": width_bytes, "direction": direction}
        report("the overlap flag", **shape, flag=flag, copying_GBps=rates[-1], **slowdown)


def batches() -> None:
    """Do full batches, repeated on two streams at once, crash, hang or move wrong bytes?"""
    driver, width_bytes, repeats = Driver(), 512, 2 if STAND_IN else 50
    end = time.monotonic() + (0 if STAND_IN else 8)

    def repeat(way: str, blocks: int) -> int:
        driver.enter()
        copier, calls = Copier(driver, blocks * ROWS * width_bytes), 0
        load, store = (copier.pieces(way, width_bytes, blocks, it) for it in (True, False))

        def load_after_many() -> None:
            for copy in (load, store) * repeats:
                copy()
            load()

        while not calls or time.monotonic() < end:
            _verify(copier, load_after_many, store, (blocks, width_bytes))
            calls += 2 * repeats + 2
        return calls

    blocks = {"plain batch": BATCH_ENTRIES // ROWS, "strided batch": BATCH_ENTRIES}
    with ThreadPoolExecutor(len(blocks)) as threads:
        for way, calls in {way: threads.submit(repeat, way, blocks[way]) for way in blocks}.items():
            with case(way):
                report("repeated batches", way=way, entries=BATCH_ENTRIES, calls=calls.result())


if __name__ == "__main__":
    {each.__name__: each for each in (widths, pinning, overlap, batches)}[sys.argv[1]]()
    finish()
