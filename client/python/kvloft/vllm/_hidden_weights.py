"""Reads the weights that vLLM holds outside the tensors of its modules, so they can be hashed.

The CPU backend hands each linear layer's matrix to oneDNN, which packs it into memory that Python
cannot read, and then frees the matrix. Such a matrix never changes: an update packs a new one. So
`hash_when_packed` hashes it on its way in. One that was packed earlier is read back by multiplying
the identity matrix with it, which gives the same hash at the cost of a long prompt's prefill.

The prefetching offloader makes the parameters of several layers take turns in one GPU buffer, and
has their values in host memory.
"""

from __future__ import annotations

import functools
import importlib
import uuid
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor import offloader
from vllm.platforms import current_platform

from kvloft._tensor_hash import TensorHasher

_HASH = "kvloft_hash"  # An attribute that is added to vLLM's handle of a packed matrix.
_ROWS_READ_AT_ONCE = 512


def hash_when_packed() -> None:
    """Call it before the model loads, if possible. Further calls do nothing."""
    if not current_platform.is_cpu():
        return
    ops = _cpu_ops()
    for name in ("create_onednn_mm", "create_onednn_scaled_mm"):
        if not hasattr(getattr(ops, name), "__wrapped__"):
            setattr(ops, name, _hashing(getattr(ops, name)))


class HiddenWeights:
    """The `read` of a `LiveWeights`. Only the model's thread may call it."""

    has_read_back = False  # In this process.

    def __init__(self, dtype: Any) -> None:
        hash_when_packed()
        self._dtype = dtype
        self._offloaded = {
            id(each._param): each
            for module in getattr(offloader.get_offloader(), "module_offloaders", ())
            for each in module._param_offloaders.values()
        }

    def __call__(self, name: str, value: Any) -> Any:
        if type(value).__name__ == "CPUDNNLGEMMHandler":
            if not hasattr(value, _HASH):
                setattr(value, _HASH, self._read_back(name, value))
            return getattr(value, _HASH)
        offloaded = self._offloaded.get(id(value))
        return offloaded._cpu_storage if offloaded and offloaded._param is value else None

    def _read_back(self, name: str, handler: Any) -> str:
        if name.endswith("dnnl_handler"):  # It holds integers, and their product would be scaled.
            return uuid.uuid4().hex
        HiddenWeights.has_read_back = True
        with torch.inference_mode():
            matrix = torch.empty(handler.n, handler.k, dtype=self._dtype).t()
            for first in range(0, handler.k, _ROWS_READ_AT_ONCE):
                rows = matrix[first : first + _ROWS_READ_AT_ONCE]
                identity = torch.zeros(len(rows), handler.k, dtype=self._dtype)
                identity.diagonal(first).fill_(1)
                rows.copy_(_cpu_ops().onednn_mm(handler, identity, None))
        return _matrix_hash(matrix)


def _hashing(pack: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(pack)
    def pack_and_hash(weight: Any, *args: Any, **kwargs: Any) -> Any:
        handler = pack(weight, *args, **kwargs)
        setattr(handler, _HASH, _matrix_hash(weight))
        return handler

    return pack_and_hash


def _matrix_hash(matrix: Any) -> str:
    weight = matrix.t()  # oneDNN takes it transposed.
    # Reading a matrix back turns -0 into 0. So does adding 0, for a reload of the same matrix.
    return TensorHasher().hash(weight + 0 if HiddenWeights.has_read_back else weight)


@functools.cache
def _cpu_ops() -> Any:
    try:
        return importlib.import_module("vllm._cpu_ops")
    except ModuleNotFoundError:  # An older vLLM has them among the GPU's.
        return importlib.import_module("vllm._custom_ops")
