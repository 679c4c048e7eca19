"""The few calls into the CUDA driver that a client needs. The driver is loaded at first use."""

from __future__ import annotations

import ctypes
import functools

from kvloft._errors import Error, InvalidArgument
from kvloft.v1 import kvloft_pb2 as pb

_CUDA_ERROR_NOT_READY = 600
_CU_POINTER_ATTRIBUTE_CONTEXT = 1

_NOT_EXPORTABLE = (
    "only memory from cudaMalloc or cuMemAlloc has an IPC handle; "
    "turn off PyTorch's expandable_segments and other virtual-memory allocators"
)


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


def _call(function: str, *arguments: object) -> None:
    if result := getattr(_driver(), function)(*arguments):
        raise InvalidArgument(f"{_failure(function, result)}; {_NOT_EXPORTABLE}")


def ipc_region(address: int, size_bytes: int) -> pb.Region:
    """Names device memory for another process: its whole allocation, and the offset in that."""
    pointer, context = ctypes.c_uint64(address), ctypes.c_void_p()
    _call("cuPointerGetAttribute", ctypes.byref(context), _CU_POINTER_ATTRIBUTE_CONTEXT, pointer)
    if not context:
        raise InvalidArgument(f"no CUDA context owns {address:#x}; {_NOT_EXPORTABLE}")

    base, allocated, device = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_int()
    handle, uuid = ctypes.create_string_buffer(64), ctypes.create_string_buffer(16)
    _call("cuCtxPushCurrent_v2", context)  # This thread may have none, or another GPU's.
    try:
        _call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(allocated), pointer)
        _call("cuIpcGetMemHandle", handle, base)
        _call("cuCtxGetDevice", ctypes.byref(device))
        _call("cuDeviceGetUuid_v2", uuid, device)
    finally:
        _driver().cuCtxPopCurrent_v2(ctypes.byref(context))

    offset_bytes = address - base.value
    if offset_bytes + size_bytes > allocated.value:
        raise InvalidArgument(
            f"{size_bytes} bytes at {address:#x} run past the end of their allocation, "
            f"which has {allocated.value - offset_bytes} from there"
        )
    return pb.Region(
        cuda_ipc=pb.Region.CudaIpc(handle=handle.raw, gpu_uuid=uuid.raw),
        offset_bytes=offset_bytes,
        size_bytes=size_bytes,
    )


def event_has_fired(event: int) -> bool:
    result: int = _driver().cuEventQuery(ctypes.c_void_p(event))
    if result not in (0, _CUDA_ERROR_NOT_READY):
        raise Error(_failure("cuEventQuery", result))
    return result == 0
