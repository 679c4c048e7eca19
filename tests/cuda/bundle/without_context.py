"""Runs another check, with each registration on a new thread that has no CUDA context, as in vLLM.

Usage: without_context.py MODULE
"""

import ctypes
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import kvloft

CUDA_ERROR_INVALID_CONTEXT = 201

_register = kvloft.Cache.register


def _register_without_context(*arguments: Any, **options: Any) -> kvloft.Memory:
    result = ctypes.CDLL("libcuda.so.1").cuCtxGetDevice(ctypes.byref(ctypes.c_int()))
    assert result == CUDA_ERROR_INVALID_CONTEXT, f"cuCtxGetDevice returned {result}"
    return _register(*arguments, **options)


def _register_on_new_thread(*arguments: Any, **options: Any) -> kvloft.Memory:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_register_without_context, *arguments, **options).result()


if __name__ == "__main__":
    kvloft.Cache.register = _register_on_new_thread
    runpy.run_module(sys.argv[1], run_name="__main__")
