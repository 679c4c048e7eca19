"""Steers the stand-in driver from Python. It mirrors `Settings` in stand_in/controls.h."""

import ctypes
import mmap
import os
import tempfile

BATCH, STRIDED_BATCH, SINGLE, TWO_D = 3, 4, 2, 7  # Values of `Call`.
COPY_CALLS = (BATCH, STRIDED_BATCH, SINGLE, TWO_D)
_CALLS = 9


class _Failure(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("error", "skip", "times")]


class _Quirks(ctypes.Structure):
    _fields_ = (
        ("extra_row_nanoseconds", ctypes.c_int),
        ("miscopies", ctypes.c_bool),
        ("hangs", ctypes.c_bool),
    )


class Settings(ctypes.Structure):
    _fields_ = (
        ("fault", ctypes.c_int),
        ("failures", _Failure * _CALLS),
        ("quirks", _Quirks * _CALLS),
        ("trials_too", ctypes.c_bool),
        ("paused", ctypes.c_bool),
    )

    def fail(self, call: int, error: int) -> None:
        """Makes every such call fail from now on."""
        self.failures[call].error, self.failures[call].times = error, 2**31 - 1

    def reset(self) -> None:
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))


def share_settings() -> Settings:
    """Call it before the driver is loaded. The settings apply to child processes too."""
    with tempfile.TemporaryFile() as file:
        fd = os.dup(file.fileno())
    os.ftruncate(fd, mmap.PAGESIZE)
    os.environ["CUDA_STAND_IN_CONTROLS"] = f"/proc/{os.getpid()}/fd/{fd}"
    return Settings.from_buffer(mmap.mmap(fd, mmap.PAGESIZE))
