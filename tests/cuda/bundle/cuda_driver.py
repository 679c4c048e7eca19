"""The CUDA 13 driver's copy calls, without kvloft or torch in between.

A thread other than the one that made the `Driver` must call `enter` first.
"""

import ctypes
import mmap
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any

import numpy as np

WAYS = ("strided batch", "strided calls", "plain batch", "plain calls")
ROWS = 64  # Of a strided entry, as if a model had this many layers.
BATCH_ENTRIES = 1024  # The most that the daemon passes in one call.

_STREAM_NON_BLOCKING = _REGISTER_PORTABLE = _ORDER_STREAM = _OPERAND_POINTER = 1
_MEMORY_HOST, _MEMORY_DEVICE = 1, 2


class _Attributes(ctypes.Structure):  # CUmemcpyAttributes
    _fields_ = (("order", c_int), ("hints", c_int * 4), ("flags", c_uint))


class _Operand(ctypes.Structure):  # CUmemcpy3DOperand
    _fields_ = (
        ("type", c_int),
        ("address", c_uint64),
        ("pitch", c_size_t),
        ("layer_height", c_size_t),
        ("hint", c_int * 2),
    )


class _StridedEntry(ctypes.Structure):  # CUDA_MEMCPY3D_BATCH_OP
    _fields_ = (
        ("source", _Operand),
        ("target", _Operand),
        ("extent", c_size_t * 3),
        ("order", c_int),
        ("flags", c_uint),
    )


class _Side(ctypes.Structure):  # The source's or the target's half of a CUDA_MEMCPY2D.
    _fields_ = (
        ("origin", c_size_t * 2),
        ("type", c_int),
        ("host", c_uint64),
        ("device", c_uint64),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class _StridedCopy(ctypes.Structure):  # CUDA_MEMCPY2D
    _fields_ = (("source", _Side), ("target", _Side), ("width", c_size_t), ("height", c_size_t))


class Driver:
    """The primary context of the first GPU."""

    def __init__(self) -> None:
        self._library, self._context, device = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_int()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(device), 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.enter()

    def call(self, function: str, *arguments: object) -> None:
        if result := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {result}")

    def enter(self) -> None:
        self.call("cuCtxSetCurrent", self._context)

    def allocate(self, size_bytes: int) -> int:
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size_bytes))
        return address.value

    def pin(self, host: Any) -> None:
        address, size = c_void_p(host.ctypes.data), c_size_t(host.nbytes)
        self.call("cuMemHostRegister_v2", address, size, _REGISTER_PORTABLE)


def shared_bytes(size_bytes: int) -> Any:
    """An array in pages of the same kind as the pool's, all faulted in."""
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    return np.frombuffer(mmap.mmap(-1, size_bytes, flags=flags), np.uint8)


class Copier:
    """A stream between some pinned host memory and as much on the GPU. Neither is ever freed."""

    def __init__(self, driver: Driver, size_bytes: int) -> None:
        self._driver, self._stream = driver, c_void_p()
        self.host, self._device = shared_bytes(size_bytes), driver.allocate(size_bytes)
        driver.pin(self.host)
        driver.call("cuStreamCreate", byref(self._stream), _STREAM_NON_BLOCKING)

    def whole(self, size_bytes: int, load: bool) -> Callable[[], None]:
        """Returns a function that makes one contiguous copy, and waits for it."""
        return self._runner([self._plain(self._device, self.host.ctypes.data, size_bytes, load)])

    def pieces(
        self, way: str, width_bytes: int, blocks: int, load: bool, overlap: bool = True
    ) -> Callable[[], None]:
        """Likewise, between [block, row, byte] on the host and [row, block, byte] on the GPU.

        `overlap` is the flag CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE, which only batches take.
        """
        pitch_bytes, host = blocks * width_bytes, self.host.ctypes.data
        starts = [
            (self._device + block * width_bytes, host + block * ROWS * width_bytes)
            for block in range(blocks)
        ]
        if way.startswith("plain"):
            starts = [
                (device + row * pitch_bytes, host + row * width_bytes)
                for device, host in starts
                for row in range(ROWS)
            ]
        batches = [starts[at : at + BATCH_ENTRIES] for at in range(0, len(starts), BATCH_ENTRIES)]
        if way == "plain calls":
            calls = [self._plain(*each, width_bytes, load) for each in starts]
        elif way == "strided calls":
            calls = [self._strided(*each, width_bytes, pitch_bytes, load) for each in starts]
        elif way == "plain batch":
            calls = [self._plain_batch(each, width_bytes, load, overlap) for each in batches]
        else:
            shape = width_bytes, pitch_bytes
            calls = [self._strided_batch(each, *shape, load, overlap) for each in batches]
        return self._runner(calls)

    def _runner(self, calls: list[tuple[Any, ...]]) -> Callable[[], None]:
        bound = [partial(self._driver.call, *each, self._stream) for each in calls]

        def run() -> None:
            for call in bound:
                call()
            self._driver.call("cuStreamSynchronize", self._stream)

        return run

    # Each of these returns a function's name, and its arguments up to the stream.

    @staticmethod
    def _plain(device: int, host: int, size_bytes: int, load: bool) -> tuple[Any, ...]:
        if load:
            return "cuMemcpyHtoDAsync_v2", c_uint64(device), c_void_p(host), c_size_t(size_bytes)
        return "cuMemcpyDtoHAsync_v2", c_void_p(host), c_uint64(device), c_size_t(size_bytes)

    @staticmethod
    def _strided(
        device: int, host: int, width_bytes: int, pitch_bytes: int, load: bool
    ) -> tuple[Any, ...]:
        on_host = _Side(type=_MEMORY_HOST, host=host, pitch=width_bytes)
        on_gpu = _Side(type=_MEMORY_DEVICE, device=device, pitch=pitch_bytes)
        source, target = (on_host, on_gpu) if load else (on_gpu, on_host)
        return "cuMemcpy2DAsync_v2", byref(_StridedCopy(source, target, width_bytes, ROWS))

    @staticmethod
    def _plain_batch(
        starts: list[tuple[int, int]], size_bytes: int, load: bool, overlap: bool
    ) -> tuple[Any, ...]:
        count = len(starts)
        devices, hosts = ((c_uint64 * count)(*each) for each in zip(*starts, strict=True))
        return (
            "cuMemcpyBatchAsync_v2",
            *((devices, hosts) if load else (hosts, devices)),
            (c_size_t * count)(*[size_bytes] * count),
            c_size_t(count),
            byref(_Attributes(order=_ORDER_STREAM, flags=overlap)),
            byref(c_size_t(0)),  # The one set of attributes applies from the first entry on.
            c_size_t(1),
        )

    @staticmethod
    def _strided_batch(
        starts: list[tuple[int, int]], width_bytes: int, pitch_bytes: int, load: bool, overlap: bool
    ) -> tuple[Any, ...]:
        entries = (_StridedEntry * len(starts))()
        for index, (device, host) in enumerate(starts):
            on_host = _Operand(_OPERAND_POINTER, host, width_bytes)
            on_gpu = _Operand(_OPERAND_POINTER, device, pitch_bytes)
            source, target = (on_host, on_gpu) if load else (on_gpu, on_host)
            extent = (width_bytes, ROWS, 1)
            entries[index] = _StridedEntry(source, target, extent, _ORDER_STREAM, overlap)
        return "cuMemcpy3DBatchAsync_v2", c_size_t(len(starts)), entries, c_uint64(0)
