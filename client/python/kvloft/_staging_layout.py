"""How a rank's blocks lie in the staging buffer: each is one row, with its pieces back to back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kvloft._errors import InvalidArgument
from kvloft._tensors import TensorView
from kvloft.v1 import kvloft_pb2 as pb


@dataclass(frozen=True)
class Rows:
    """The rows of one group. Row r starts `r * row_bytes` into the buffer."""

    layout: pb.Layout
    """The layout of the engine's own tensors."""
    offsets_bytes: tuple[int, ...]
    """The offset of each piece in a row."""
    row_bytes: int

    @property
    def chunk_bytes(self) -> int:
        return self.row_bytes * self.layout.blocks_per_chunk

    def buffer_layout(self, buffer_bytes: int) -> pb.Layout:
        """The layout that the daemon gets. It has the engine's chunks, with rows as the blocks."""
        layout = pb.Layout(
            blocks_per_chunk=self.layout.blocks_per_chunk,
            block_count=buffer_bytes // self.row_bytes if self.row_bytes else 1,
            pieces=self.layout.pieces,
        )
        for piece, offset_bytes in zip(layout.pieces, self.offsets_bytes, strict=True):
            piece.region, piece.offset_bytes = 0, offset_bytes
            piece.block_stride_bytes, piece.repeat_stride_bytes = self.row_bytes, piece.size_bytes
        return layout


def rows_of(layout: pb.Layout, views: Sequence[TensorView], name: str) -> Rows:
    """Also checks the layout against the tensors, which the daemon never sees on this path."""
    if layout.block_count == 0:
        raise InvalidArgument(f"{name}: block_count is 0; it must be at least 1")
    offsets_bytes, row_bytes = [], 0
    for index, piece in enumerate(layout.pieces):
        if problem := _problem_with(piece, layout.block_count, views):
            raise InvalidArgument(f"{name}: piece {index}: {problem}")
        offsets_bytes.append(row_bytes)
        row_bytes += piece.size_bytes * piece.repeat
    return Rows(layout, tuple(offsets_bytes), row_bytes)


def _problem_with(piece: pb.Piece, block_count: int, views: Sequence[TensorView]) -> str:
    if piece.region >= len(views):
        return f"it names tensor {piece.region} of {len(views)}"
    if piece.size_bytes == 0:
        return "its size is 0"
    last_bytes = (block_count - 1) * piece.block_stride_bytes
    last_bytes += (piece.repeat - 1) * piece.repeat_stride_bytes
    span_bytes = views[piece.region].span_bytes
    if piece.offset_bytes + last_bytes + piece.size_bytes > span_bytes:
        return (
            f"in block {block_count - 1} it runs past the end of tensor {piece.region}, "
            f"which has {span_bytes} bytes"
        )
    if block_count > 1 and piece.block_stride_bytes < piece.size_bytes:
        return "its block stride is less than its size, so blocks would overlap"
    return ""
