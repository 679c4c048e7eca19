"""Copies between an engine's blocks and rows of the staging buffer, with torch.

Importing this imports torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvloft._errors import InvalidArgument
from kvloft._staging_layout import Rows
from kvloft._tensors import SharedMemory, TensorView
from kvloft.v1 import kvloft_pb2 as pb

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


@dataclass(frozen=True)
class _Piece:
    blocks: Any
    """The engine's bytes, by block id, repeat and word."""
    in_row: slice
    load_only: bool

    def within(self, rows: Any) -> Any:
        """Its bytes in a matrix of rows, shaped like `blocks`."""
        words = rows.view(self.blocks.dtype)[:, self.in_row]
        return words.unflatten(1, self.blocks.shape[1:])


class EngineTensors:
    """Views of a rank's tensors, one for each piece of each group. Creating it uses no device."""

    def __init__(
        self, tensors: Sequence[object], views: Sequence[TensorView], groups: Sequence[Rows]
    ) -> None:
        self._owners = list(tensors)
        spans = [_span_of(*each) for each in zip(tensors, views, strict=True)]
        if len({span.device for span in spans}) > 1:
            raise InvalidArgument("the tensors are on several devices; register each one's apart")
        self.device = spans[0].device
        self.groups = groups
        self.pieces = [
            [
                _piece(spans[piece.region], piece, offset_bytes, rows)
                for piece, offset_bytes in zip(rows.layout.pieces, rows.offsets_bytes, strict=True)
            ]
            for rows in groups
        ]


def _span_of(tensor: Any, view: TensorView) -> Any:
    """The bytes from the tensor's first to its last."""
    if isinstance(tensor, torch.Tensor):
        start = tensor.storage_offset() * view.item_bytes
        span = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return span.set_(tensor.untyped_storage())[start : start + view.span_bytes]
    if view.on_gpu:
        raise InvalidArgument("only torch tensors can be staged from a GPU")
    array = (ctypes.c_char * view.span_bytes).from_address(view.address)
    return torch.frombuffer(array, dtype=torch.uint8)


def _piece(span: Any, piece: pb.Piece, row_offset_bytes: int, rows: Rows) -> _Piece:
    """Takes the widest word that every offset allows, since kernels copy word by word."""
    shape = (rows.layout.block_count, piece.repeat)
    strides_bytes = (piece.block_stride_bytes, piece.repeat_stride_bytes)
    tail = span[piece.offset_bytes :]
    word_bytes = math.gcd(
        *(8, tail.data_ptr(), tail.storage_offset(), piece.size_bytes, *strides_bytes),
        *(row_offset_bytes, rows.row_bytes),
    )
    words = tail[: len(tail) - len(tail) % word_bytes].view(_WORDS[word_bytes])
    size, first = piece.size_bytes // word_bytes, row_offset_bytes // word_bytes
    strides = (*(stride // word_bytes for stride in strides_bytes), 1)
    return _Piece(
        words.as_strided((*shape, size), strides),
        slice(first, first + piece.repeat * size),
        piece.load_only,
    )


class SideStream:
    """A stream of kvloft's own, which is not ordered with the engine's.

    Allocate under it whatever it will touch. Torch reuses a freed block at once for the stream that
    it was allocated on, so a block from the engine's may still be in use by queued kernels.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream: Any = self._backend.Stream(device) if self._backend else None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Runs the block's work on this stream, and then waits for it."""
        with contextlib.ExitStack() as stack:
            # An engine's tensors may be writable only in inference mode.
            stack.enter_context(torch.inference_mode())
            if self._backend is not None:
                stack.enter_context(self._backend.device(self._device))
                stack.enter_context(self._backend.stream(self._stream))
                stack.callback(self._stream.synchronize)
            yield


class TorchCopier:
    """Only one thread may use it. Each call waits until its work on the device has ended.

    Blocks are packed into rows on the device, so that one copy crosses the bus for each group.
    """

    def __init__(
        self,
        tensors: EngineTensors,
        buffer: SharedMemory,
        own: range,
        part_bytes: int,
        stream: SideStream | None = None,
    ) -> None:
        """Touches only the bytes `own` of the buffer, and at most `part_bytes` in a call."""
        self._tensors = tensors
        self._buffer = torch.frombuffer(buffer, dtype=torch.uint8)
        device = tensors.device
        self._stream = stream or SideStream(device)
        with self._stream.current():
            self._scratch = torch.empty(part_bytes, dtype=torch.uint8, device=device)
            if device.type == "cuda":  # Torch calls AMD's GPUs "cuda" too.
                self._pin(buffer, own)

    def gather(self, group: int, blocks: Sequence[int], first_row: int) -> None:
        pieces = [piece for piece in self._tensors.pieces[group] if not piece.load_only]
        if not pieces or not blocks:
            return
        with self._stream.current():
            ids, packed, staged = self._operands(group, blocks, first_row)
            for piece in pieces:
                torch.index_select(piece.blocks, 0, ids, out=piece.within(packed))
            staged.copy_(packed, non_blocking=True)

    def scatter(self, group: int, blocks: Sequence[int], first_row: int) -> None:
        pieces = self._tensors.pieces[group]
        if not pieces or not blocks:
            return
        with self._stream.current():
            ids, packed, staged = self._operands(group, blocks, first_row)
            packed.copy_(staged, non_blocking=True)
            for piece in pieces:
                piece.blocks.index_copy_(0, ids, piece.within(packed))

    def _operands(self, group: int, blocks: Sequence[int], first_row: int) -> tuple[Any, Any, Any]:
        row_bytes = self._tensors.groups[group].row_bytes
        size_bytes, shape = len(blocks) * row_bytes, (len(blocks), row_bytes)
        return (
            torch.tensor(blocks, dtype=torch.int64, device=self._tensors.device),
            self._scratch[:size_bytes].view(shape),
            self._buffer[first_row * row_bytes :][:size_bytes].view(shape),
        )

    def _pin(self, buffer: SharedMemory, own: range) -> None:
        address = buffer._address + own.start
        if error := int(torch.cuda.cudart().cudaHostRegister(address, len(own), 0)):
            logging.getLogger("kvloft").warning(
                "cannot pin the staging buffer (CUDA error %d), so copies will be slower", error
            )
            # CUDA keeps the error for this thread until torch checks a kernel's launch.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._tensors.device)
        else:
            weakref.finalize(self, _unpin, self._tensors.device, address, buffer).atexit = False


def _unpin(device: Any, address: int, _mapped_until_now: SharedMemory) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
