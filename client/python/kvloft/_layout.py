"""Which bytes of a rank's tensors are which bytes of a chunk."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from kvloft import _arguments
from kvloft._errors import InvalidArgument
from kvloft._tensors import TensorView
from kvloft.v1 import kvloft_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Piece:
    """Some of a block's bytes. A chunk has one equal part for each of its blocks.

    For block id b and each i below `repeat`, the `size_bytes` at
    `offset_bytes + b * block_stride_bytes + i * repeat_stride_bytes` in the tensor are those at
    `part_offset_bytes + i * part_stride_bytes` in the block's part.
    """

    tensor: int = 0
    """An index into the registered tensors. Offsets count from that tensor's first element."""
    offset_bytes: int = 0
    block_stride_bytes: int
    size_bytes: int
    part_offset_bytes: int = 0
    repeat: int = 1
    repeat_stride_bytes: int = 0
    part_stride_bytes: int = 0
    load_only: bool = False
    """The bytes are replicated, and another rank stores them."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where one rank keeps its share of one group. A rank with no share has no pieces."""

    block_count: int
    pieces: Sequence[Piece]
    blocks_per_chunk: int = 1


def layout_message(layout: Layout) -> pb.Layout:
    if not isinstance(layout, Layout):
        raise InvalidArgument(f"a layout must be a kvloft.Layout, not {type(layout).__name__}")
    return pb.Layout(
        blocks_per_chunk=_arguments.integer("blocks_per_chunk", layout.blocks_per_chunk, low=1),
        block_count=_arguments.integer("block_count", layout.block_count, high=2**31 - 1),
        pieces=[_piece_message(piece) for piece in _arguments.items("pieces", layout.pieces)],
    )


def _piece_message(piece: Piece) -> pb.Piece:
    if not isinstance(piece, Piece):
        raise InvalidArgument(f"a piece must be a kvloft.Piece, not {type(piece).__name__}")
    message = pb.Piece(
        region=_arguments.integer("a piece's tensor", piece.tensor),
        repeat=_arguments.integer("repeat", piece.repeat, low=1),
        load_only=bool(piece.load_only),
    )
    for name, value in dataclasses.asdict(piece).items():
        if name.endswith("_bytes"):
            setattr(message, name, _arguments.integer(name, value, high=2**63))
    return message


def concatenated_layout(views: Sequence[TensorView], chunk_bytes: int) -> Layout:
    """For tensors indexed by block id: a block's part is its bytes in each tensor, in turn."""
    pieces, part_bytes = [], 0
    for index, view in enumerate(views):
        if len(view.shape) < 2 or not view.block().is_dense:
            raise InvalidArgument(
                f"tensor {index} needs a layout: its first dimension must be the block id, and "
                "each block one run of bytes"
            )
        size_bytes = view.block().span_bytes
        pieces.append(
            Piece(
                tensor=index,
                block_stride_bytes=view.strides_bytes[0],
                size_bytes=size_bytes,
                part_offset_bytes=part_bytes,
            )
        )
        part_bytes += size_bytes
    if chunk_bytes % part_bytes:
        raise InvalidArgument(
            f"a block has {part_bytes} bytes in these tensors, which does not divide the "
            f"{chunk_bytes} of a chunk; change chunk_bytes, or pass a layout"
        )
    return Layout(
        block_count=min(view.shape[0] for view in views),
        pieces=pieces,
        blocks_per_chunk=chunk_bytes // part_bytes,
    )
