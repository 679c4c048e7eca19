"""The GPU as torch sees it, or a rehearsal's substitute. Any thread may call it.

All that the checks do differently on a GPU, apart from their sizes, is in this file. In a
rehearsal, torch computes on the CPU, in the very pages of the stand-in driver's allocations. The
client is told their device addresses, so the daemon takes its CUDA path there too.
"""

import ctypes
import dataclasses
import functools
import mmap
import os
import statistics
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from cuda_driver import Driver
from findings import STAND_IN

from kvloft import _route
from kvloft._tensors import TensorView, view_of

DEVICE = torch.device("cpu" if STAND_IN else "cuda:0")


class _StandInMemory:
    def __init__(self) -> None:
        self._driver = Driver()
        self._addresses: dict[int, int] = {}  # From a storage's address to the driver's.
        _route.view_of = self._view_of

    def zeros(self, size_bytes: int) -> Any:
        self._driver.enter()
        address, handle = self._driver.allocate(size_bytes), (ctypes.c_int * 16)()
        self._driver.call("cuIpcGetMemHandle", handle, ctypes.c_uint64(address))
        pages = mmap.mmap(handle[7], size_bytes)  # That is Handle::fd in stand_in/memory.cc.
        tensor = torch.frombuffer(pages, dtype=torch.uint8)
        self._addresses[tensor.data_ptr()] = address
        weakref.finalize(pages, self._free, tensor.data_ptr()).atexit = False
        return tensor.zero_()

    def _free(self, storage_address: int) -> None:
        self._driver.enter()
        self._driver.call("cuMemFree_v2", ctypes.c_uint64(self._addresses.pop(storage_address)))

    def _view_of(self, tensor: Any, name: str = "the tensor") -> TensorView:
        view = view_of(tensor, name)
        start = tensor.untyped_storage().data_ptr() if torch.is_tensor(tensor) else 0
        if start not in self._addresses:
            return view
        address = self._addresses[start] + view.address - start
        return dataclasses.replace(view, address=address, on_gpu=True)


_stand_in_memory = functools.cache(_StandInMemory)


def zeros(size_bytes: int) -> Any:
    """Bytes that the daemon can map."""
    if STAND_IN:
        return _stand_in_memory().zeros(size_bytes)
    return torch.zeros(size_bytes, dtype=torch.uint8, device=DEVICE)


def pinned(size_bytes: int) -> Any:
    return torch.zeros(size_bytes, dtype=torch.uint8, pin_memory=not STAND_IN)


def event() -> Any:
    """Fires when the work queued so far has ended."""
    return None if STAND_IN else torch.cuda.current_stream(DEVICE).record_event()


def wait() -> None:
    torch.get_device_module(DEVICE).synchronize(DEVICE)


def seconds(work: Callable[[], object]) -> float:
    """How long it takes from an idle GPU to an idle GPU."""
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


class Matmul:
    """Products of 8,192 x 8,192 matrices in bf16, which keep every multiprocessor busy."""

    def __init__(self) -> None:
        side, dtype = (128, torch.float32) if STAND_IN else (8192, torch.bfloat16)
        self._matrix = torch.randn(side, side, dtype=dtype, device=DEVICE)
        self._product = torch.empty_like(self._matrix)
        # Another thread could otherwise hold the interpreter for longer than a product takes.
        sys.setswitchinterval(1e-4)

    def _queue(self, count: int) -> None:
        for _ in range(count):
            torch.mm(self._matrix, self._matrix, out=self._product)

    def seconds(self) -> float:
        """Times 40 products on the GPU's own clock, behind 10 that fill its queue."""
        if STAND_IN:
            return seconds(lambda: self._queue(40))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._queue(10)
        start.record()
        self._queue(40)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def _busy_during(self, work: Callable[[], object]) -> None:
        """A GPU that has idled runs at higher clocks for a while, which would skew the times."""
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(work)
            while not done.done():
                self._queue(2)
                wait()
        done.result()

    def slowdown(
        self, beside: Callable[[], AbstractContextManager[object]], rounds: int
    ) -> dict[str, float]:
        """The median over rounds of the time within `beside`, against the times before and after.

        The noise is how far those two differ, so a slowdown below it is not resolved.
        """
        self.seconds()  # The GPU's clocks settle under load.
        alone, slowdowns, noises = self.seconds(), [], []
        for _ in range(rounds):
            with ExitStack() as stack:
                self._busy_during(lambda: stack.enter_context(beside()))
                together = self.seconds()
                self._busy_during(stack.close)
            before, alone = alone, self.seconds()
            slowdowns.append(2 * together / (before + alone) - 1)
            noises.append(abs(alone / before - 1))
        return {
            "matmul_slower_percent": 100 * statistics.median(slowdowns),
            "noise_percent": 100 * statistics.median(noises),
        }


def _describe() -> None:
    """Prints the versions. As a part's first step, this also brings torch into the page cache."""
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, {os.cpu_count()} cores")
    print(f"40 products took {Matmul().seconds():.4f} s on {DEVICE}")


if __name__ == "__main__":
    _describe()
