"""A hash of a tensor's elements, computed on the device where the tensor lies.

The bytes are read as 32-bit words in rows of 64 KiB. Each row is reduced to its dot product with
fixed 64-bit keys, modulo 2^64 (multilinear hashing), and the host takes the SHA-256 of those sums.
The keys are odd, so a change to one word always shows. A change to several words of a row goes
unseen with a probability of at most 2^-32. The keys are public: this detects updates, not forgery.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy
import torch

_ROW_WORDS = 16 << 10
# A tensor is cut into pieces of this size, so that one that is not contiguous is copied in parts.
_PIECE_BYTES = 16 << 20
# A GPU holds the products of a whole piece, which take 8 bytes a word.
_SCRATCH_ROWS = _PIECE_BYTES // 4 // _ROW_WORDS
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorHasher:
    """Holds up to 48 MiB on each GPU that it has hashed on, so drop it after use."""

    def __init__(self) -> None:
        self._memory: dict[Any, tuple[Any, Any]] = {}

    def hash(self, tensor: Any) -> str:
        """Depends on the dtype, the shape and the elements, and not on the strides or device."""
        hashed = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        with torch.inference_mode():
            if tensor.layout != torch.strided:
                tensor = tensor.to_dense()
            # An engine in the middle of an update may have taken a tensor's memory away.
            if tensor.numel() and not tensor.is_meta and tensor.untyped_storage().nbytes():
                sums: list[Any] = []
                for piece in _pieces(_as_plain(tensor)):
                    sums += self._row_sums(_as_words(piece))
                hashed.update(torch.cat(sums).cpu().numpy().tobytes())
        return hashed.hexdigest()

    def _row_sums(self, words: Any) -> list[Any]:
        multiply = self._multiply_on_host if words.is_cpu else self._multiply_on_device
        whole = len(words) - len(words) % _ROW_WORDS
        parts = words[:whole].view(-1, _ROW_WORDS), words[None, whole:]
        return [multiply(rows) for rows in parts if rows.numel()]

    def _multiply_on_host(self, rows: Any) -> Any:
        """NumPy does in one pass what takes torch three."""
        keys = _keys()[: rows.shape[1]]
        return torch.from_numpy(numpy.einsum("ij,j->i", rows.numpy(), keys.numpy()))

    def _multiply_on_device(self, rows: Any) -> Any:
        if rows.device not in self._memory:
            scratch = torch.empty(_SCRATCH_ROWS, _ROW_WORDS, dtype=torch.int64, device=rows.device)
            self._memory[rows.device] = _keys().to(rows.device), scratch
        keys, scratch = self._memory[rows.device]
        count, words = rows.shape
        return scratch[:count, :words].copy_(rows).mul_(keys[:words]).sum(1)


@functools.cache
def _keys() -> Any:
    """They are the same in every process, whatever its seed and its version of torch."""
    random = hashlib.shake_128(b"kvloft.weights.v1").digest(8 * _ROW_WORDS)
    return torch.from_numpy(numpy.frombuffer(random, dtype="<i8") | 1)


def _as_plain(tensor: Any) -> Any:
    tensor = tensor.detach().as_subclass(torch.Tensor)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _pieces(tensor: Any) -> Iterator[Any]:
    size = tensor.numel() * tensor.element_size()
    if size <= _PIECE_BYTES:
        yield tensor
    elif slices := _PIECE_BYTES // (size // len(tensor)):
        yield from tensor.split(slices)
    else:
        for each in tensor:
            yield from _pieces(each)


def _as_words(piece: Any) -> Any:
    piece = piece.view(_INTEGERS[piece.element_size()])  # Not every dtype has a copy kernel.
    size = piece.numel() * piece.element_size()
    start = piece.storage_offset() * piece.element_size()
    if piece.is_contiguous() and size % 4 == 0 and start % 4 == 0:
        return piece.as_strided((piece.numel(),), (1,)).view(torch.int32)
    padded = torch.zeros(size + -size % 4, dtype=torch.uint8, device=piece.device)
    padded[:size].view(piece.dtype).view(piece.shape).copy_(piece)
    return padded.view(torch.int32)
