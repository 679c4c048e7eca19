"""Times staged copies for a rank's layouts, on tensors of its own and never on the engine's.

Importing this imports torch.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from kvloft._staging_layout import Rows
from kvloft._tensors import SharedMemory, view_of
from kvloft._torch_copier import EngineTensors, TorchCopier
from kvloft.v1 import kvloft_pb2 as pb

# This is half of a real part, so the trial errs on the side of the direct path.
_TRIAL_BYTES = 16 << 20
# The quickest round counts, because the first loads kernels and any may wait behind the engine's.
_ROUNDS = 4


def staged_bytes_per_second(device: Any, groups: Sequence[Rows]) -> float:
    """Returns the speed over a load and a store of as many blocks of each group."""
    groups = [rows for rows in groups if rows.row_bytes]
    row_bytes = sum(rows.row_bytes for rows in groups)
    count = max(min(_TRIAL_BYTES // row_bytes, *(rows.layout.block_count for rows in groups)), 1)
    part_bytes = count * max(rows.row_bytes for rows in groups)
    scratch = torch.empty(part_bytes, dtype=torch.uint8, device=device)
    tensors = EngineTensors(
        [scratch], [view_of(scratch)], [_in_scratch(rows, count) for rows in groups]
    )
    buffer = SharedMemory(2 * part_bytes)
    copier = TorchCopier(tensors, buffer, range(part_bytes), part_bytes)
    blocks = list(reversed(range(count)))

    seconds = 0.0
    for (group, rows), move in itertools.product(
        enumerate(groups), (copier.gather, copier.scatter)
    ):
        # The daemon copies one part on the host while torch moves the next, so the slower of the
        # two sets the pace. A copy within the buffer stands for the daemon's.
        on_device = functools.partial(move, group, blocks, 0)
        on_host = functools.partial(
            ctypes.memmove, buffer._address + part_bytes, buffer._address, count * rows.row_bytes
        )
        seconds += max(_quickest_s(on_device), _quickest_s(on_host))
    return 2 * count * row_bytes / seconds


def _in_scratch(rows: Rows, block_count: int) -> Rows:
    """Returns the same pieces in one tensor, in which each repeat has its blocks back to back."""
    layout = pb.Layout(block_count=block_count, pieces=rows.layout.pieces)
    for piece, offset_bytes in zip(layout.pieces, rows.offsets_bytes, strict=True):
        piece.region, piece.offset_bytes = 0, block_count * offset_bytes
        piece.block_stride_bytes = piece.size_bytes
        piece.repeat_stride_bytes = block_count * piece.size_bytes
    return replace(rows, layout=layout)


def _quickest_s(copy: Callable[[], object]) -> float:
    times_s = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        copy()
        times_s.append(time.perf_counter() - began)
    return min(times_s)
