"""The few calls into the CUDA driver that a client needs. The driver is loaded at first use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvloft._errors import Error, InvalidArgument
from kvloft.v1 import kvloft_pb2 as pb

_CUDA_ERROR_NOT_READY = 600
_CU_POINTER_ATTRIBUTE_CONTEXT = 1
_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10
_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1

_NOT_SHAREABLE = (
    "the daemon can map only an NVIDIA GPU's memory, from cudaMalloc, cuMemAlloc or cuMemCreate"
)
_NOT_MAPPED = "all of a tensor must be mapped"
_NOT_EXPORTABLE = (
    "memory from cuMemCreate must have been created with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "
    "and the open file limit must allow a descriptor for each allocation"
)


@dataclass(frozen=True, order=True)
class Allocation:
    """Where some memory from `cuMemCreate` is mapped."""

    address: int
    size_bytes: int


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"GPU memory needs the NVIDIA driver: {error}") from None


def _failure(function: str, result: int) -> str:
    name = ctypes.c_char_p()
    _driver().cuGetErrorName(result, ctypes.byref(name))
    return f"{function} failed with {(name.value or b'error').decode()} ({result})"


def _call(function: str, *arguments: object, advice: str = _NOT_SHAREABLE) -> None:
    if result := getattr(_driver(), function)(*arguments):
        raise InvalidArgument(f"{_failure(function, result)}; {advice}")


def _attribute(address: int, attribute: int) -> int:
    value = ctypes.c_uint64()  # Every attribute fits into this, on a little-endian machine.
    _call("cuPointerGetAttribute", ctypes.byref(value), attribute, ctypes.c_uint64(address))
    return value.value


@contextlib.contextmanager
def _context_of(address: int) -> Iterator[bytes]:
    """Enters a CUDA context of the address's GPU, and yields that GPU's UUID.

    The calling thread may have no context, or that of another GPU.
    """
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    ordinal = _attribute(address, _CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    _call("cuDeviceGetUuid_v2", uuid, device)
    with contextlib.ExitStack() as stack:
        context = ctypes.c_void_p(_attribute(address, _CU_POINTER_ATTRIBUTE_CONTEXT))
        if not context:  # No context owns memory from cuMemCreate.
            _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            stack.callback(_driver().cuDevicePrimaryCtxRelease_v2, device)
        _call("cuCtxPushCurrent_v2", context)
        stack.callback(_driver().cuCtxPopCurrent_v2, ctypes.byref(context))
        yield uuid.raw


def _allocation_at(address: int) -> Allocation:
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    arguments = ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)
    _call("cuMemGetAddressRange_v2", *arguments, advice=_NOT_MAPPED)
    return Allocation(base.value, size.value)


def describe(spans: Sequence[tuple[int, int]]) -> tuple[list[pb.Region], list[Allocation]]:
    """Describes ranges of device memory (address, size), so that another process can map them.

    It returns the regions and, for memory from `cuMemCreate`, the allocations to export for them.
    """
    kinds = {_attribute(at, _CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) for at, _ in spans}
    if len(kinds) > 1:
        raise InvalidArgument(
            "some tensors are from cudaMalloc and others not; register them apart"
        )
    if all(kinds):
        return [_ipc_region(*span) for span in spans], []
    return _vmm_regions(spans)


def _ipc_region(address: int, size_bytes: int) -> pb.Region:
    """A handle names a whole allocation, so the region has its offset in that."""
    handle = ctypes.create_string_buffer(64)
    with _context_of(address) as uuid:
        allocation = _allocation_at(address)
        _call("cuIpcGetMemHandle", handle, ctypes.c_uint64(allocation.address))
    offset_bytes = address - allocation.address
    if offset_bytes + size_bytes > allocation.size_bytes:
        raise InvalidArgument(
            f"{size_bytes} bytes at {address:#x} run past the end of their allocation, "
            f"which has {allocation.size_bytes - offset_bytes} from there"
        )
    return pb.Region(
        cuda_ipc=pb.Region.CudaIpc(handle=handle.raw, gpu_uuid=uuid),
        offset_bytes=offset_bytes,
        size_bytes=size_bytes,
    )


def _vmm_regions(spans: Sequence[tuple[int, int]]) -> tuple[list[pb.Region], list[Allocation]]:
    """The daemon maps the allocations in the order of their addresses, without the gaps."""
    found: set[Allocation] = set()
    starts = []
    for address, size_bytes in spans:
        with _context_of(address) as uuid:
            found.add(last := _allocation_at(address))
            starts.append((last, uuid))
            while (end := last.address + last.size_bytes) < address + size_bytes:
                found.add(last := _allocation_at(end))
    allocations = sorted(found)
    sizes = (each.size_bytes for each in allocations)
    offsets_bytes = dict(zip(allocations, itertools.accumulate(sizes, initial=0), strict=False))
    regions = [
        pb.Region(
            cuda_vmm=pb.Region.CudaVmm(gpu_uuid=uuid),
            offset_bytes=offsets_bytes[first] + address - first.address,
            size_bytes=size_bytes,
        )
        for (address, size_bytes), (first, uuid) in zip(spans, starts, strict=True)
    ]
    return regions, allocations


@contextlib.contextmanager
def exported(allocations: Sequence[Allocation]) -> Iterator[list[int]]:
    """Yields a descriptor for each allocation, and then closes them, since they pin the memory."""
    fds: list[int] = []
    try:
        if allocations:
            with _context_of(allocations[0].address):
                for allocation in allocations:
                    fds.append(_export(allocation))
        yield fds
    finally:
        for fd in fds:
            os.close(fd)


def _export(allocation: Allocation) -> int:
    handle, fd = ctypes.c_uint64(), ctypes.c_int()
    _call("cuMemRetainAllocationHandle", ctypes.byref(handle), ctypes.c_void_p(allocation.address))
    try:
        kind, flags = _CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, ctypes.c_uint64(0)
        arguments = ctypes.byref(fd), handle, kind, flags
        _call("cuMemExportToShareableHandle", *arguments, advice=_NOT_EXPORTABLE)
    finally:
        _driver().cuMemRelease(handle)
    os.set_inheritable(fd.value, False)
    return fd.value


def event_has_fired(event: int) -> bool:
    result: int = _driver().cuEventQuery(ctypes.c_void_p(event))
    if result not in (0, _CUDA_ERROR_NOT_READY):
        raise Error(_failure("cuEventQuery", result))
    return result == 0
