"""A shared host buffer through which the client copies memory that the daemon cannot map.

Loads and stores each have a thread and two areas of the buffer, so the daemon copies one part of a
transfer while the client copies another. Any thread may call it.
"""

from __future__ import annotations

import functools
import mmap
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kvloft._attachment import Attachment, Registration
from kvloft._connection import Connection, SerialExecutor
from kvloft._errors import Cancelled, InvalidArgument, ResourceExhausted, poll
from kvloft._fence import SLOTS
from kvloft._namespace import Namespace
from kvloft._staged_transfer import Direction, StagedLoad, StagedStore, StagedTransfer
from kvloft._staging_layout import rows_of
from kvloft._tensors import SharedMemory, TensorView
from kvloft.v1 import kvloft_pb2 as pb

if TYPE_CHECKING:
    from kvloft._torch_copier import EngineTensors, TorchCopier

# A part is large enough to amortise a call to the daemon, and small enough for the memory that an
# engine leaves free on its GPU.
PART_BYTES = 32 << 20


class Staging:
    def __init__(
        self,
        namespace: Namespace,
        tensors: Sequence[object],
        views: Sequence[TensorView],
        layouts: Sequence[pb.Layout],
    ) -> None:
        groups = [rows_of(layout, views, f"layout {index}") for index, layout in enumerate(layouts)]
        for index, (rows, group) in enumerate(zip(groups, namespace.groups, strict=True)):
            if rows.chunk_bytes > group.chunk_bytes:
                raise InvalidArgument(
                    f"layout {index}: its pieces take {rows.chunk_bytes} bytes of a chunk that has "
                    f"{group.chunk_bytes}"
                )
        try:
            from kvloft import _torch_copier
        except ImportError as error:
            raise InvalidArgument(f"staged copies need torch ({error})") from None
        engine: EngineTensors = _torch_copier.EngineTensors(tensors, views, groups)

        all_bytes = sum(rows.row_bytes * rows.layout.block_count for rows in groups)
        part_bytes = max(min(PART_BYTES, all_bytes), sum(rows.chunk_bytes for rows in groups), 1)
        # Each group's rows start at a multiple of their size, which may waste up to one.
        area_bytes = part_bytes + sum(rows.row_bytes for rows in groups)
        area_bytes += -area_bytes % mmap.PAGESIZE
        buffer = SharedMemory(4 * area_bytes)
        self.registration = Registration(
            namespace,
            [pb.Region(host=pb.Region.Host(), size_bytes=len(buffer))],
            [rows.buffer_layout(len(buffer)) for rows in groups],
            fds=[buffer.fd],
            owners=[buffer],
        )

        def direction(own: range) -> Direction:
            # The copier is created at first use, because allocating on a GPU while the engine
            # starts would break a graph capture.
            copier: Callable[[], TorchCopier] = functools.cache(
                functools.partial(_torch_copier.TorchCopier, engine, buffer, own, part_bytes)
            )
            return Direction(
                namespace, groups, part_bytes, (own.start, own.start + area_bytes), copier
            )

        self._loads = direction(range(2 * area_bytes)), SerialExecutor("kvloft-staged-loads")
        self._stores = (
            direction(range(2 * area_bytes, 4 * area_bytes)),
            SerialExecutor("kvloft-staged-stores"),
        )
        for _, executor in (self._loads, self._stores):
            weakref.finalize(self, executor.stop).atexit = False
        self._lock = threading.Lock()
        self._transfers: set[StagedTransfer] = set()
        self._closed = False

    def allocate(self) -> None:
        """Takes the device memory now, which otherwise the first transfer each way does."""
        for direction, _ in (self._loads, self._stores):
            direction.copier()

    def start(
        self,
        connection: Connection,
        attachment: Attachment,
        request: pb.LoadRequest | pb.StoreRequest,
        deadline: float,
        on_end: Callable[[Any], None],
    ) -> StagedTransfer:
        """`on_end` gets the response of the whole transfer, or an error, on another thread."""
        is_load = isinstance(request, pb.LoadRequest)
        direction, executor = self._loads if is_load else self._stores
        memory_id = attachment.memories.get(self.registration, 0)
        kind = StagedLoad if is_load else StagedStore
        transfer = kind(connection, attachment, memory_id, direction, request, deadline)
        with self._lock:
            if self._closed:
                raise Cancelled("the buffer was closed")
            if len(self._transfers) == SLOTS:
                raise ResourceExhausted(f"{SLOTS} staged transfers are under way; wait for some")
            self._transfers.add(transfer)
        executor.submit(functools.partial(self._run, transfer, on_end))
        return transfer

    def _run(self, transfer: StagedTransfer, on_end: Callable[[Any], None]) -> None:
        outcome = transfer.run()
        with self._lock:
            self._transfers.remove(transfer)
        on_end(outcome)

    def close(self, wait_s: float) -> None:
        """Stops the transfers, and waits until none touches the tensors."""
        with self._lock:
            self._closed = True
            transfers = list(self._transfers)
        for transfer in transfers:
            transfer.abandon()
        poll(lambda: all(each.is_quiescent() for each in transfers), time.monotonic() + wait_s)
