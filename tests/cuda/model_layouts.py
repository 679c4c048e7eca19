"""The layouts that the vLLM connector registers for popular models, for use without vLLM.

model_layouts.json has them at 1, 2 and 8 ranks, as vLLM 0.36 allocates its default, extensible
KV cache on an H100.
`./dev survey-copies FOLDER --update` writes that file.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import kvloft

_FILE = Path(__file__).with_name("model_layouts.json")


class Pieces(NamedTuple):
    """Evenly spaced pieces, in a form that fits any number of blocks.

    Where layers lie apart, a piece's offset grows with the number of blocks: it is `offset_bytes`
    plus `plane_bytes` for each block of the engine.
    """

    block_stride_bytes: int
    size_bytes: int
    load_only: bool
    first: Sequence[int]
    """The first piece's `plane_bytes`, `offset_bytes` and `part_offset_bytes`."""
    step: Sequence[int]
    """What each next piece adds to those three."""
    repeat: int

    def place(self, index: int) -> list[int]:
        return [first + index * step for first, step in zip(self.first, self.step, strict=True)]


@dataclass(frozen=True)
class Shape:
    """One model on some number of ranks. All groups draw their blocks from the same memory, so a
    block id must be in only one group at a time.
    """

    model: str
    ranks: int
    vllm_layout: str
    chunk_tokens: int
    block_bytes: int
    """A rank has this many bytes for each block."""
    allocations: int
    """How many equal allocations hold those bytes. Each is a tensor of its own."""
    groups: list[kvloft.Group]
    blocks_per_chunk: list[int]
    """By group."""
    pieces: list[list[list[Pieces]]]
    """By rank and group."""

    def layouts(self, rank: int, block_count: int) -> list[kvloft.Layout]:
        """One for each group, as if the allocations were joined into one tensor."""
        return [
            kvloft.Layout(
                block_count=block_count,
                blocks_per_chunk=count,
                pieces=[piece for each in group for piece in _unfolded(each, block_count)],
            )
            for group, count in zip(self.pieces[rank], self.blocks_per_chunk, strict=True)
        ]

    def allocation_bytes(self, block_count: int) -> int:
        return block_count * self.block_bytes // self.allocations

    def split_layouts(self, rank: int, block_count: int) -> list[kvloft.Layout]:
        """One for each group, over a tensor for each allocation, as the connector registers it."""

        def split(piece: kvloft.Piece) -> kvloft.Piece:
            tensor, offset_bytes = divmod(piece.offset_bytes, self.allocation_bytes(block_count))
            return dataclasses.replace(piece, tensor=tensor, offset_bytes=offset_bytes)

        return [
            dataclasses.replace(layout, pieces=list(map(split, layout.pieces)))
            for layout in self.layouts(rank, block_count)
        ]


def read() -> list[Shape]:
    return [_shape(each) for each in json.loads(_FILE.read_text())]


def write(shapes: Sequence[Shape]) -> None:
    """With a line for each rank, so that a change is easy to review."""
    texts = []
    for shape in shapes:
        fields = vars(shape) | {"groups": [list(vars(each).values()) for each in shape.groups]}
        ranks = ",\n  ".join(json.dumps(each, separators=",:") for each in fields.pop("pieces"))
        texts.append(f'{json.dumps(fields)[:-1]}, "pieces": [\n  {ranks}]}}')
    _FILE.write_text("[\n" + ",\n".join(texts) + "\n]\n")


def folded(layout: kvloft.Layout) -> list[Pieces]:
    result: list[Pieces] = []
    for piece in layout.pieces:
        stride = piece.block_stride_bytes
        plane, offset = divmod(piece.offset_bytes, stride * layout.block_count)
        kind = stride, piece.size_bytes, piece.load_only
        place = [(piece.tensor + plane) * stride, offset, piece.part_offset_bytes]
        if result and (last := result[-1])[:3] == kind:
            if last.repeat == 1:
                last = last._replace(step=[b - a for a, b in zip(last.first, place, strict=True)])
            if last.place(last.repeat) == place:
                result[-1] = last._replace(repeat=last.repeat + 1)
                continue
        result.append(Pieces(*kind, place, [0, 0, 0], 1))
    return result


def _unfolded(pieces: Pieces, block_count: int) -> list[kvloft.Piece]:
    return [
        kvloft.Piece(
            offset_bytes=plane_bytes * block_count + offset_bytes,
            block_stride_bytes=pieces.block_stride_bytes,
            size_bytes=pieces.size_bytes,
            part_offset_bytes=part_offset_bytes,
            load_only=pieces.load_only,
        )
        for plane_bytes, offset_bytes, part_offset_bytes in map(pieces.place, range(pieces.repeat))
    ]


def _shape(fields: dict[str, Any]) -> Shape:
    fields["groups"] = [kvloft.Group(*each) for each in fields["groups"]]
    fields["pieces"] = [
        [[Pieces(*each) for each in group] for group in rank] for rank in fields["pieces"]
    ]
    return Shape(**fields)
