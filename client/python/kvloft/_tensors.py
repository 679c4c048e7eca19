"""Where a tensor's bytes lie, found without importing the library that made it."""

from __future__ import annotations

import ctypes
import fcntl
import math
import mmap
import os
import threading
import weakref
from dataclasses import dataclass, replace
from typing import Any

from kvloft import _arguments
from kvloft._errors import InvalidArgument, ResourceExhausted

# These are given as numbers, and memfd_create is called through libc, because some builds of Python
# lack them.
_MFD_CLOEXEC_ALLOW_SEALING = 0x1 | 0x2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK_GROW = 0x2 | 0x4

_libc = ctypes.CDLL(None, use_errno=True)
_shared: weakref.WeakSet[SharedMemory] = weakref.WeakSet()
_shared_lock = threading.Lock()


class SharedMemory(mmap.mmap):
    """Zeroed host memory that the daemon can map.

    Build host tensors on it with `torch.frombuffer` or `numpy.frombuffer`, and register those.
    """

    fd: int
    """Its sealed memfd, which closes when the object goes."""
    _address: int

    def __new__(cls, size_bytes: int) -> SharedMemory:
        size_bytes = _arguments.integer("size_bytes", size_bytes, low=1, high=2**62)
        fd = _libc.memfd_create(b"kvloft", _MFD_CLOEXEC_ALLOW_SEALING)
        if fd < 0:
            raise ResourceExhausted(f"cannot create a memfd: {os.strerror(ctypes.get_errno())}")
        try:
            os.ftruncate(fd, size_bytes)
            fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK_GROW)
            self = super().__new__(cls, fd, size_bytes)
        except OSError as error:
            os.close(fd)
            raise ResourceExhausted(f"cannot map {size_bytes} shared bytes: {error}") from None
        weakref.finalize(self, os.close, fd).atexit = False
        self.fd, self._address = fd, _address_of(memoryview(self))
        with _shared_lock:
            _shared.add(self)
        return self


@dataclass(frozen=True)
class DevicePointer:
    """A range of GPU memory from `cudaMalloc` or `cuMemCreate`, which the caller keeps mapped."""

    address: int
    size_bytes: int


@dataclass(frozen=True)
class TensorView:
    address: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    item_bytes: int
    on_gpu: bool

    @property
    def span_bytes(self) -> int:
        """The distance from the tensor's first byte to the end of its last."""
        dimensions = zip(self.shape, self.strides_bytes, strict=True)
        return self.item_bytes + sum((size - 1) * stride for size, stride in dimensions)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill the span, in any order."""
        filled_bytes = self.item_bytes
        for stride, size in sorted(zip(self.strides_bytes, self.shape, strict=True)):
            if size > 1 and stride != filled_bytes:
                return False
            filled_bytes *= size
        return True

    def block(self) -> TensorView:
        """The first entry of the first dimension."""
        return replace(self, shape=self.shape[1:], strides_bytes=self.strides_bytes[1:])

    def shared_memory(self) -> SharedMemory | None:
        with _shared_lock:
            candidates = [memory for memory in _shared if not memory.closed]
        for memory in candidates:
            if 0 <= self.address - memory._address <= len(memory) - self.span_bytes:
                return memory
        return None


def view_of(tensor: Any, name: str = "the tensor") -> TensorView:
    view = _describe(tensor, name)
    if 0 in view.shape or any(stride < 0 for stride in view.strides_bytes):
        raise InvalidArgument(f"{name} is empty or has a negative stride")
    return view


def _describe(tensor: Any, name: str) -> TensorView:
    if isinstance(tensor, DevicePointer):
        address = _arguments.integer(f"the address of {name}", tensor.address, 1, 2**64 - 1)
        size_bytes = _arguments.integer(f"the size of {name}", tensor.size_bytes, 1, 2**62)
        return TensorView(address, (size_bytes,), (1,), 1, on_gpu=True)
    if hasattr(tensor, "data_ptr"):  # torch
        item_bytes = tensor.element_size()
        strides = tuple(stride * item_bytes for stride in tensor.stride())
        return TensorView(
            tensor.data_ptr(), tuple(tensor.shape), strides, item_bytes, not tensor.is_cpu
        )
    if hasattr(tensor, "__cuda_array_interface__"):
        return _array_view(tensor.__cuda_array_interface__, on_gpu=True)
    if hasattr(tensor, "__array_interface__"):
        return _array_view(tensor.__array_interface__, on_gpu=False)
    try:
        view = memoryview(tensor)
        return TensorView(
            _address_of(view), view.shape or (), view.strides or (), view.itemsize, on_gpu=False
        )
    except (TypeError, ValueError) as error:
        raise InvalidArgument(
            f"{name} must be a tensor, an array, a kvloft.SharedMemory or a kvloft.DevicePointer "
            f"({error})"
        ) from None


def _array_view(interface: dict[str, Any], on_gpu: bool) -> TensorView:
    shape, item_bytes = tuple(interface["shape"]), int(interface["typestr"][2:])
    row_major = [item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = tuple(interface.get("strides") or row_major)
    return TensorView(interface["data"][0], shape, strides, item_bytes, on_gpu)


def _address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
