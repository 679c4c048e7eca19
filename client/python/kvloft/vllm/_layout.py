"""Where a block's bytes lie in vLLM's KV tensors, read from their strides.

A chunk takes them in the order of their addresses, so that it is as few copies as can be.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import kvloft
from kvloft._tensors import TensorView, view_of


@dataclass(frozen=True)
class KvMemory:
    tensors: list[Any]  # Each storage, whole, as bytes.
    layout: kvloft.Layout
    block_bytes: int
    description: str
    """Differs whenever the order of a chunk's bytes does, but not with the number of blocks."""


@dataclass(frozen=True, order=True)
class _Run:
    """Adjacent bytes of block 0 of one layer."""

    storage: int
    offset_bytes: int
    size_bytes: int
    block_stride_bytes: int
    layer: str = dataclasses.field(compare=False)


def share_host_memory(layers: Mapping[str, Any]) -> None:
    """Moves the CPU backend's KV cache, still all zeros, into memory that the daemon can map."""
    for storage in _storages(layers).values():
        shared = torch.frombuffer(kvloft.SharedMemory(storage.nbytes()), dtype=torch.uint8)
        # In place, since the attention layers hold views of this storage already.
        storage._swap_data_ptr_(shared.untyped_storage())


def describe(layers: Mapping[str, Any], block_count: int) -> KvMemory:
    storages = _storages(layers)
    runs: dict[_Run, None] = {}  # Layers that share their KV give the same runs.
    shapes = set()
    for name, tensor in layers.items():
        view, base = view_of(tensor, name), tensor.untyped_storage().data_ptr()
        runs.update(dict.fromkeys(_runs(name, view, block_count, list(storages).index(base), base)))
        order = sorted(range(1, len(view.shape)), key=lambda axis: -view.strides_bytes[axis])
        shapes.add(f"{view.shape[0] // block_count} x {list(view.shape[1:])} in order {order}")
    ordered = sorted(runs)
    digest = hashlib.sha256(repr([(run.layer, run.size_bytes) for run in ordered]).encode())
    return KvMemory(
        tensors=[
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for storage in storages.values()
        ],
        layout=kvloft.Layout(block_count=block_count, pieces=_merged(ordered)),
        block_bytes=sum(run.size_bytes for run in ordered),
        description=f"{'; '.join(sorted(shapes))}; runs {digest.hexdigest()[:32]}",
    )


def _storages(layers: Mapping[str, Any]) -> dict[int, Any]:
    storages = (tensor.untyped_storage() for tensor in layers.values())
    return {storage.data_ptr(): storage for storage in storages}


def _runs(
    layer: str, view: TensorView, block_count: int, storage: int, base: int
) -> Iterator[_Run]:
    kernel_blocks, rest = divmod(view.shape[0], block_count)  # Kernels may split a block.
    if rest:
        raise kvloft.InvalidArgument(
            f"kvloft does not support the layout of {layer}: the first dimension of "
            f"{list(view.shape)} is no multiple of the {block_count} blocks"
        )
    size_bytes, outer = view.item_bytes, []
    sizes = (kernel_blocks, *view.shape[1:])
    for stride, size in sorted(zip(view.strides_bytes, sizes, strict=True)):
        if stride == size_bytes:
            size_bytes *= size
        elif size > 1:
            outer.append(range(0, size * stride, stride))
    for offsets in itertools.product(*outer):
        offset_bytes = view.address - base + sum(offsets)
        yield _Run(storage, offset_bytes, size_bytes, kernel_blocks * view.strides_bytes[0], layer)


def _merged(runs: list[_Run]) -> list[kvloft.Piece]:
    pieces: list[kvloft.Piece] = []
    part_bytes, end = 0, None
    for run in runs:
        if end == (run.storage, run.block_stride_bytes, run.offset_bytes):
            size_bytes = pieces[-1].size_bytes + run.size_bytes
            pieces[-1] = dataclasses.replace(pieces[-1], size_bytes=size_bytes)
        else:
            pieces.append(
                kvloft.Piece(
                    tensor=run.storage,
                    offset_bytes=run.offset_bytes,
                    block_stride_bytes=run.block_stride_bytes,
                    size_bytes=run.size_bytes,
                    part_offset_bytes=part_bytes,
                )
            )
        part_bytes += run.size_bytes
        end = (run.storage, run.block_stride_bytes, run.offset_bytes + run.size_bytes)
    return pieces
