"""Memory that the daemon copies into and out of."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from kvloft import _arguments, _cuda
from kvloft._attachment import Registration
from kvloft._connection import Connection
from kvloft._errors import InvalidArgument
from kvloft._layout import Layout, Piece, concatenated_layout, layout_message
from kvloft._namespace import Namespace
from kvloft._tensors import SharedMemory, TensorView, view_of
from kvloft.v1 import kvloft_pb2 as pb

Blocks = Iterable[int | None] | Iterable[Iterable[int | None]]
"""Slots or block ids: one list for every group, or a list for each. None leaves a chunk out."""

_MemoryT = TypeVar("_MemoryT", bound="Memory")


class _NoSuchSlot(InvalidArgument, IndexError):
    pass


class Memory:
    """A rank's registered tensors. `close`, a `with` block or garbage collection unregisters."""

    _unit = "block id"

    def __init__(
        self,
        connection: Connection,
        namespace: Namespace,
        tensors: Sequence[object],
        layouts: Sequence[Layout] | None,
    ) -> None:
        registration = _describe(namespace, tensors, layouts)
        connection.call(lambda attachment, deadline: attachment.register(registration, deadline))
        self._connection = connection
        self._registration = registration
        unregister = functools.partial(_unregister, connection, registration, 0)
        self._finalizer = weakref.finalize(self, connection.background.put, unregister)
        self._finalizer.atexit = False

    def close(self) -> None:
        """Call it once the transfers have ended. Never raises."""
        if self._finalizer.detach():
            _unregister(self._connection, self._registration, self._connection.cleanup_wait_s)

    def __enter__(self: _MemoryT) -> _MemoryT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _block_ids(self, blocks: Blocks, distinct: bool) -> tuple[list[pb.Blocks], int]:
        """The ids of each group, and how many chunks they name."""
        layouts = self._registration.layouts
        lists = _arguments.items(f"the {self._unit}s", blocks)
        if not lists or not isinstance(lists[0], Iterable) or getattr(lists[0], "ndim", 1) == 0:
            lists = [lists] * len(layouts)
        if len(lists) != len(layouts):
            raise InvalidArgument(f"got {len(lists)} lists of ids for {len(layouts)} groups")
        groups, chunk_counts = [], []
        for ids, layout in zip(lists, layouts, strict=True):
            groups.append(pb.Blocks(ids=self._checked_ids(ids, layout.block_count, distinct)))
            chunks, rest = divmod(len(groups[-1].ids), layout.blocks_per_chunk)
            if rest:
                raise InvalidArgument(
                    f"{len(groups[-1].ids)} block ids are no whole number of chunks of "
                    f"{layout.blocks_per_chunk} blocks"
                )
            chunk_counts.append(chunks)
        if len(set(chunk_counts)) > 1:
            raise InvalidArgument(f"each group must name as many chunks, not {chunk_counts}")
        return groups, chunk_counts[0]

    def _checked_ids(self, values: object, block_count: int, distinct: bool) -> list[int]:
        ids = [
            -1 if value is None else _arguments.integer(self._unit, value, high=block_count - 1)
            for value in _arguments.items(f"the {self._unit}s", values)
        ]
        if distinct and len(set(ids)) != len(ids):
            for block, uses in collections.Counter(ids).items():
                if block >= 0 and uses > 1:
                    raise InvalidArgument(f"a load names {self._unit} {block} more than once")
        return ids


class HostBuffer(Memory):
    """Shared memory in slots of one chunk, or of one chunk of each group in turn."""

    _unit = "slot"

    def __init__(self, connection: Connection, namespace: Namespace, slots: int) -> None:
        self._slots = _arguments.integer("the number of slots", slots, low=1, high=2**31 - 1)
        self._slot_bytes = sum(group.chunk_bytes for group in namespace.groups)
        layouts, offset_bytes = [], 0
        for group in namespace.groups:
            piece = Piece(
                offset_bytes=offset_bytes,
                block_stride_bytes=self._slot_bytes,
                size_bytes=group.chunk_bytes,
            )
            layouts.append(Layout(block_count=self._slots, pieces=[piece]))
            offset_bytes += group.chunk_bytes
        self._shared: SharedMemory | None = SharedMemory(self._slots * self._slot_bytes)
        super().__init__(connection, namespace, [self._shared], layouts)

    def __len__(self) -> int:
        return self._slots

    def __getitem__(self, slot: int) -> memoryview:
        if self._shared is None:
            raise InvalidArgument("the buffer is closed")
        try:
            index = _arguments.integer("slot", slot, -self._slots, self._slots - 1) % self._slots
        except InvalidArgument as error:
            raise _NoSuchSlot(*error.args) from None
        return memoryview(self._shared)[index * self._slot_bytes : (index + 1) * self._slot_bytes]

    def __setitem__(self, slot: int, chunk: Any) -> None:
        data = _arguments.byte_view("the chunk", chunk)
        if len(data) != self._slot_bytes:
            raise InvalidArgument(f"the chunk has {len(data)} bytes; a slot has {self._slot_bytes}")
        self[slot][:] = data

    def close(self) -> None:
        """The memory itself goes with the last view of it."""
        super().close()
        self._shared = None


def check_memory(memory: Memory, connection: Connection, namespace: Namespace) -> None:
    if not isinstance(memory, Memory):
        raise InvalidArgument(
            f"the buffer must come from host_buffer or register, not be a {type(memory).__name__}"
        )
    memory._connection.check_usable()
    if memory._registration.closed:
        raise InvalidArgument("the buffer is closed")
    if (memory._registration.namespace, memory._connection.address) != (
        namespace,
        connection.address,
    ):
        raise InvalidArgument("the buffer belongs to another cache; get one from this cache")


def _unregister(connection: Connection, registration: Registration, wait_s: float) -> None:
    registration.closed = True
    if attachment := connection.current():
        attachment.unregister(registration, wait_s)
    registration.owners = []


def _describe(
    namespace: Namespace, tensors: Sequence[object], layouts: Sequence[Layout] | None
) -> Registration:
    views = [view_of(tensor, f"tensor {index}") for index, tensor in enumerate(tensors)]
    if len({view.on_gpu for view in views}) != 1:
        raise InvalidArgument("register takes one or more tensors, all on a GPU or all on the host")
    if layouts is None and len(namespace.groups) == 1:
        layouts = [concatenated_layout(views, namespace.groups[0].chunk_bytes)]
    if layouts is None or len(layouts) != len(namespace.groups):
        raise InvalidArgument(f"pass one layout for each of the {len(namespace.groups)} groups")
    messages = [layout_message(layout) for layout in layouts]
    registration = Registration(namespace, [], messages, fds=[], owners=list(tensors))
    for index, view in enumerate(views):
        registration.regions.append(_region(view, index, registration))
    return registration


def _region(view: TensorView, index: int, registration: Registration) -> pb.Region:
    if view.on_gpu:
        return _cuda.ipc_region(view.address, view.span_bytes)
    shared = view.shared_memory()
    if shared is None:
        raise InvalidArgument(
            f"tensor {index} is in private host memory, which the daemon cannot map; "
            "build it on a kvloft.SharedMemory"
        )
    if shared.fd not in registration.fds:
        registration.fds.append(shared.fd)
        registration.owners.append(shared)
    return pb.Region(
        host=pb.Region.Host(descriptor_index=registration.fds.index(shared.fd)),
        offset_bytes=view.address - shared.address,
        size_bytes=view.span_bytes,
    )
