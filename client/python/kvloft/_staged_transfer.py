"""Runs a load or a store through the staging buffer, in parts that each fit one of its areas.

The fence guards only the buffer. The engine's blocks are touched by the thread that runs the
transfer and by nothing else, so a frozen daemon can never hold them.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import grpc

from kvloft._attachment import Attachment
from kvloft._connection import Connection
from kvloft._errors import Cancelled, Error, Unavailable, poll
from kvloft._fence import PROGRESS_POLL_S, FencePage
from kvloft._namespace import Namespace
from kvloft._staging_layout import Rows
from kvloft._wire import timed_out
from kvloft.v1 import kvloft_pb2 as pb

if TYPE_CHECKING:
    from kvloft._torch_copier import TorchCopier


@dataclass
class Direction:
    """The state that all loads, or all stores, of one staging buffer share."""

    namespace: Namespace
    groups: Sequence[Rows]
    part_bytes: int
    areas: tuple[int, int]
    """The offsets of the two areas in the buffer."""
    copier: Callable[[], TorchCopier]
    is_quiescent: Callable[[], bool] | None = None
    """Whether the daemon has stopped writing to the areas, after a load that it left unanswered."""
    progress_time: float = -math.inf
    """When a load last made progress. Those that wait behind it do not time out while it does."""


@dataclass(frozen=True)
class _Part:
    positions: range
    rows: list[pb.Blocks]
    """For each group, the rows of the buffer, which the daemon gets in place of block ids."""
    blocks: list[list[int]]
    """For each group, the engine's blocks that lie in consecutive rows."""
    first_rows: list[int]

    def only(self, positions: range) -> _Part:
        """Returns this part narrowed to some of its positions."""
        if positions == self.positions:
            return self
        share = _Part(positions, [], [], [])
        for rows, blocks, first_row in zip(self.rows, self.blocks, self.first_rows, strict=True):
            per_chunk = len(rows.ids) // len(self.positions)
            begin = (positions.start - self.positions.start) * per_chunk
            ids = rows.ids[begin : begin + len(positions) * per_chunk]
            before = sum(row >= 0 for row in rows.ids[:begin])
            share.rows.append(pb.Blocks(ids=ids))
            share.blocks.append(blocks[before : before + sum(row >= 0 for row in ids)])
            share.first_rows.append(first_row + before)
        return share


class StagedTransfer(abc.ABC):
    """One thread runs it. Any other may abandon it."""

    def __init__(
        self,
        connection: Connection,
        attachment: Attachment,
        memory_id: int,
        direction: Direction,
        request: Any,
        deadline: float,
    ) -> None:
        self._connection = connection
        self._attachment = attachment
        self._memory_id = memory_id
        self._direction = direction
        self._request = request
        self._deadline = deadline
        chunks = len(request.groups[0].ids) // direction.groups[0].layout.blocks_per_chunk
        self._positions = range(request.start, request.start + chunks)
        self._fence = pb.Fence()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._abandoned = False
        self._copying = False

    @property
    def deadline(self) -> float:
        return self._deadline

    def run(self) -> Any:
        """Returns what the daemon would answer to the whole request, or an error."""
        page = self._attachment.fence
        assert page is not None
        try:
            self._check()
            self._fence.slot, self._fence.generation = page.begin()
            try:
                return self._copy()
            finally:
                page.end(self._fence.slot)
                self._clean_up(page)
        except Error as error:
            # A copy drops the traceback, which would keep the tensors alive.
            return type(error)(*error.args)
        except Exception as error:
            return Error(f"torch could not copy between the tensors and the host: {error}")

    def abandon(self) -> None:
        """Cancels the transfer. No copy starts afterwards, and one under way stores nothing."""
        with self._lock:
            self._abandoned = True
        self._wake.set()

    def is_quiescent(self) -> bool:
        """Whether every copy of the engine's blocks has ended. Call it after `abandon`."""
        return not self._copying

    @abc.abstractmethod
    def _copy(self) -> Any: ...

    @abc.abstractmethod
    def _clean_up(self, page: FencePage) -> None:
        """Runs after the transfer's fence slot has been revoked."""

    def _check(self) -> None:
        if self._abandoned:
            # A caller sees this error only if the buffer was closed. Otherwise its transfer has
            # ended already.
            raise Cancelled("the buffer was closed")
        if time.monotonic() >= self.deadline:
            raise timed_out(self._connection.address)

    def _move(self, copy: Callable[[int, Sequence[int], int], None], part: _Part) -> None:
        for group, (blocks, row) in enumerate(zip(part.blocks, part.first_rows, strict=True)):
            with self._lock:
                self._check()
                self._copying = True
            try:
                copy(group, blocks, row)
            finally:
                self._copying = False

    def _parts(self, positions: range, is_needed: Callable[[int, int], bool]) -> Iterator[_Part]:
        """Cuts `positions` into parts that take the two areas in turn."""
        groups, areas = self._direction.groups, itertools.cycle(self._direction.areas)
        first, part_bytes = positions.start, 0
        for position in positions:
            size_bytes = sum(
                rows.chunk_bytes for group, rows in enumerate(groups) if is_needed(position, group)
            )
            if part_bytes + size_bytes > self._direction.part_bytes:
                yield self._part(range(first, position), is_needed, next(areas))
                first, part_bytes = position, 0
            part_bytes += size_bytes
        yield self._part(range(first, positions.stop), is_needed, next(areas))

    def _part(
        self, positions: range, is_needed: Callable[[int, int], bool], at_bytes: int
    ) -> _Part:
        part = _Part(positions, [], [], [])
        for group, rows in enumerate(self._direction.groups):
            per_chunk, ids = rows.layout.blocks_per_chunk, self._request.groups[group].ids
            first_row = -(-at_bytes // rows.row_bytes) if rows.row_bytes else 0
            next_row = itertools.count(first_row, 1 if rows.row_bytes else 0)
            skipped = [-1] * per_chunk
            row_ids: list[int] = []
            blocks: list[int] = []
            for position in positions:
                index = (position - self._positions.start) * per_chunk
                chunk = ids[index : index + per_chunk] if is_needed(position, group) else skipped
                row_ids += [next(next_row) if block >= 0 else -1 for block in chunk]
                blocks += [block for block in chunk if block >= 0]
            part.rows.append(pb.Blocks(ids=row_ids))
            part.blocks.append(blocks)
            part.first_rows.append(first_row)
            at_bytes = max(at_bytes, (first_row + len(blocks)) * rows.row_bytes)
        return part

    def _addressed(self, request: Any) -> Any:
        request.attachment, request.memory = self._attachment.id, self._memory_id
        request.fence.CopyFrom(self._fence)
        return request

    def _send(self, method: str, request: Any, deadline: float) -> Any:
        self._check()
        permits, wake = self._connection.call_permits, self._wake
        if not permits.acquire(blocking=False):
            address = self._connection.address.text
            raise Unavailable(f"the daemon at {address} has left too many calls unanswered")
        try:
            call = self._attachment.channel.start(method, self._addressed(request), deadline)
        except Error:
            permits.release()
            raise
        call.add_done_callback(lambda _: permits.release())
        call.add_done_callback(lambda _: wake.set())
        return call

    def _response(self, call: Any) -> Any:
        while not call.done():
            self._check()
            self._wake.wait(max(self.deadline - time.monotonic(), 0))
            self._wake.clear()
        if call.code() != grpc.StatusCode.OK:
            raise self._attachment.channel.error_of(call)
        return call.result()


class StagedStore(StagedTransfer):
    def _copy(self) -> Any:
        opening = pb.StoreRequest()
        opening.CopyFrom(self._request)
        opening.stage = pb.StoreRequest.OPENING
        for group in opening.groups:
            group.ids[:] = [min(block, 0) for block in group.ids]
        call = self._send("Store", opening, self.deadline)
        response = self._response(call)
        if not response.awaits_part:
            return response

        groups, wanted = len(self._direction.groups), set(response.wanted)
        positions = range(min(wanted) // groups, max(wanted) // groups + 1)
        for part in self._parts(positions, lambda at, group: at * groups + group in wanted):
            # This overlaps with the daemon's copy of the previous part.
            self._move(self._direction.copier().gather, part)
            if not (response := self._response(call)).awaits_part:
                return response
            request = pb.StoreRequest(
                stage=pb.StoreRequest.PART, start=part.positions.start, groups=part.rows
            )
            call = self._send("Store", request, self.deadline)
        return self._response(call)

    def _clean_up(self, page: FencePage) -> None:
        """There is nothing to do, because the daemon aborts a store whose slot is revoked."""


class StagedLoad(StagedTransfer):
    _last: tuple[Any, range] | None = None
    """The last call, and its positions."""
    _scattered = 0
    """How many leading chunks have gone from the buffer into the engine's blocks."""
    _batches = 0

    @property
    def arrived(self) -> int:
        """The value of `Transfer.arrived` while the load is incomplete."""
        has_only_windows = all(group.window_chunks for group in self._direction.namespace.groups)
        return 0 if has_only_windows else self._scattered

    @property
    def deadline(self) -> float:
        timeout_s: float = self._request.progress_timeout_ms / 1000
        return max(self._deadline, self._direction.progress_time + timeout_s)

    def _copy(self) -> Any:
        self._wait_for_areas()
        direction, whole = self._direction, self._positions
        windows = [group.window_chunks or len(whole) for group in direction.namespace.groups]
        is_plain = len(windows) == 1 and not direction.namespace.groups[0].window_chunks
        parts = self._parts(whole, lambda at, group: whole.stop - at <= windows[group])
        first = next(parts)
        call = self._request_part(first)
        part: _Part | None = first
        while part is not None:
            following = next(parts, None)
            response = self._wait_and_scatter(call, part)
            end = max(part.positions.start + response.count, self._reported_end())
            if response.reason:
                self._scatter(part, end)
                count = self._scattered if is_plain else 0
                return pb.LoadResponse(count=count, reason=response.reason)
            direction.progress_time = time.monotonic()
            if following is not None:
                call = self._request_part(following)
            self._scatter(part, end)
            part = following
        return pb.LoadResponse(count=len(whole))

    def _wait_and_scatter(self, call: Any, part: _Part) -> Any:
        """Returns the call's response. If that takes long, chunks are passed on as they arrive."""
        while not call.done():
            self._check()
            if self._wake.wait(min(self.deadline - time.monotonic(), PROGRESS_POLL_S)):
                self._wake.clear()
            else:
                self._scatter(part, self._reported_end())
        return self._response(call)

    def _reported_end(self) -> int:
        """Records progress, and returns the position up to which the buffer is filled."""
        assert self._attachment.fence is not None
        progress = self._attachment.fence.progress(self._fence.slot)
        if progress.batches != self._batches:
            self._batches, self._direction.progress_time = progress.batches, time.monotonic()
        return self._positions.start + progress.arrived

    def _scatter(self, part: _Part, end: int) -> None:
        """Copies the part's chunks before the position `end` that the engine does not have yet."""
        if positions := range(self._positions.start + self._scattered, end):
            self._move(self._direction.copier().scatter, part.only(positions))
            self._scattered += len(positions)
            self._direction.progress_time = time.monotonic()

    def _wait_for_areas(self) -> None:
        is_quiescent = self._direction.is_quiescent
        if is_quiescent is not None:
            poll(lambda: self._abandoned or is_quiescent(), self.deadline)
            self._check()
            self._direction.is_quiescent = None

    def _request_part(self, part: _Part) -> Any:
        call = self._send("Load", self._load_request(part.positions, part.rows), math.inf)
        self._last = call, part.positions
        return call

    def _load_request(self, positions: range, rows: Sequence[pb.Blocks]) -> pb.LoadRequest:
        return pb.LoadRequest(
            lease=self._request.lease,
            start=positions.start,
            groups=rows,
            chunks_before=positions.start - self._positions.start,
            chunks_after=self._positions.stop - positions.stop,
            progress_timeout_ms=self._request.progress_timeout_ms,
        )

    def _clean_up(self, page: FencePage) -> None:
        if self._last is None:
            return
        (call, positions), self._last = self._last, None
        if not page.is_quiescent(self._fence.slot):
            self._direction.is_quiescent = functools.partial(page.is_quiescent, self._fence.slot)
        if positions.stop < self._positions.stop:
            none = [pb.Blocks() for _ in self._direction.groups]
            rest = self._addressed(self._load_request(range(positions.stop, positions.stop), none))
            call.add_done_callback(functools.partial(_skip_remaining_parts, self._attachment, rest))


def _skip_remaining_parts(attachment: Attachment, rest: pb.LoadRequest, last_call: Any) -> None:
    """Tells the daemon that the remaining parts are not wanted, so that the lease can end.

    That is not needed if the last part fell short.
    """
    with contextlib.suppress(grpc.RpcError, grpc.FutureCancelledError):
        if not last_call.result().reason:
            attachment.clean_up("Load", rest)
