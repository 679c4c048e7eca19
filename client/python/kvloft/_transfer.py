"""Loads and stores: copies between registered memory and the daemon, under a fence."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from kvloft import _arguments, _cuda
from kvloft._attachment import Attachment
from kvloft._errors import POLL_INTERVAL_S, Cancelled, Error, InvalidArgument, LoadClaimed, poll
from kvloft._fence import PROGRESS_POLL_S, FencePage, Progress
from kvloft._memory import Memory
from kvloft._pending import Pending
from kvloft._staged_transfer import StagedLoad, StagedTransfer
from kvloft.v1 import kvloft_pb2 as pb

# Up to this much of a load's timeout is set aside, so that a working daemon can finish the batch
# that it has claimed.
_MAX_GRACE_S = 0.5


class Event(Protocol):
    """Such as a recorded `torch.cuda.Event`."""

    def query(self) -> bool: ...


def event_query(event: Event | int | None) -> Callable[[], bool] | None:
    if event is None:
        return None
    if isinstance(event, int):
        return functools.partial(_cuda.event_has_fired, event)
    if not callable(getattr(event, "query", None)):
        raise InvalidArgument(f"event must be a CUevent or have a query method, not {event!r}")
    return event.query


class Transfer(Pending[int]):
    """A load or a store under way. Its blocks are the daemon's until `wait` returns or raises.

    The client's timeout bounds the whole of a store. A load goes on for as long as chunks keep
    arriving, and the timeout bounds the time between two of them.
    """

    def __init__(
        self,
        memory: Memory,
        request: pb.LoadRequest | pb.StoreRequest | None,
        event_fired: Callable[[], bool] | None = None,
        on_end: Callable[[], None] | None = None,
    ) -> None:
        """Without a request there is nothing to copy, and the result is 0."""
        timeout_s = memory._connection.timeout_s
        self._is_load = isinstance(request, pb.LoadRequest)
        self._grace_s = min(_MAX_GRACE_S, timeout_s / 10) if self._is_load else 0
        self._timeout_s = timeout_s - self._grace_s
        super().__init__(memory._connection, self._timeout_s)
        if isinstance(request, pb.LoadRequest):
            timeout_ms = math.ceil(1000 * self._timeout_s)
            request.progress_timeout_ms = min(timeout_ms, _arguments.UINT32_MAX)
        self.reason = ""
        """Why the count falls short, or empty."""
        self.origins: list[bytes] = []
        """After a store that named an engine cache: what to pass with the offer of each chunk.

        It is empty if the daemon took the store as an ordinary one.
        """
        self._request: Any = request
        self._route = memory._route
        # This reference stops garbage collection from unregistering the memory.
        self._memory: Memory | None = memory
        self._on_end = on_end
        self._slot: tuple[FencePage, int] | None = None
        self._staged: StagedTransfer | None = None
        # While this is set and returns False, the daemon may still write to the blocks.
        self._claim: Callable[[], bool] | None = None
        self._arrived = 0
        self._batches = 0
        self._responded = False
        self._sent_direct = False
        self._awaits_event = event_fired is not None
        if request is None:
            self._end(0)
        elif event_fired is None:
            self._start()
        else:
            self._connection.events.submit(functools.partial(self._start_after, event_fired))

    @property
    def arrived(self) -> int:
        """How many chunks of a load, from its first, are exact and will not be written again.

        It never waits, only grows, and keeps its value however the load ends, also with
        `LoadClaimed`. After a whole load it is the count. Before that it speaks only for the
        groups without a window, and is 0 if there is no such group. It is 0 for a store.
        """
        self._poll_progress()
        return self._arrived

    def done(self) -> bool:
        """Whether `wait` would return or raise at once. Only `wait` tells which."""
        if not self._expired():
            return False
        return self._blocks_free() or time.monotonic() >= self._deadline + self._grace_s

    def wait(self) -> int:
        """How many chunks, from the first, are now held (a store) or have arrived (a load).

        The blocks are the caller's again afterwards, unless the error is `LoadClaimed`.
        """
        try:
            self._wait_for_end()
        except BaseException:  # Such as KeyboardInterrupt.
            self.cancel()
            self._wait_for_blocks()
            raise
        self._wait_for_blocks()
        return self._result()

    def cancel(self) -> bool:
        """Stops the transfer without waiting, and says whether its blocks are free already.

        They always are after a store. After a load, False means that a copy into them is under
        way: `wait`, or ask again. `wait` raises `Cancelled` unless the transfer had ended.
        """
        self._end(Cancelled("the transfer was cancelled"))
        return self._blocks_free()

    def _poll_progress(self) -> None:
        """Reads a load's progress, and extends its deadline if there has been any."""
        if not self._is_load:
            return
        with self._lock:
            if self._slot is not None:
                page, slot = self._slot
                self._record_progress(page.progress(slot))
            if self._staged is not None:
                self._record_staged_progress(self._staged)

    def _record_progress(self, progress: Progress) -> None:
        self._arrived = max(self._arrived, progress.arrived)
        if progress.batches != self._batches:
            self._batches = progress.batches
            self._renew_deadline()

    def _record_staged_progress(self, staged: StagedTransfer) -> None:
        if isinstance(staged, StagedLoad):
            self._arrived = max(self._arrived, staged.arrived)
            self._deadline = max(self._deadline, staged.deadline)

    def _renew_deadline(self) -> None:
        self._deadline = time.monotonic() + self._timeout_s

    def _expired(self) -> bool:
        if not self._ending:
            self._poll_progress()
        return super()._expired()

    def _wait_for_end(self) -> None:
        while self._is_load and not self._expired():
            self._ended.wait(min(self._deadline - time.monotonic(), PROGRESS_POLL_S))
        super()._wait_for_end()

    def _blocks_free(self) -> bool:
        with self._lock:
            if self._claim is not None and self._claim():
                self._claim = None
            return self._claim is None

    def _wait_for_blocks(self) -> None:
        if not poll(self._blocks_free, self._deadline + self._grace_s):
            daemon = f"the daemon at {self._connection.address.text}"
            copier = daemon if self._sent_direct else "torch"
            raise LoadClaimed(
                f"{copier} stopped in the middle of a load; "
                "keep its blocks out of use until this error's blocks_free() is true",
                self._blocks_free,
            )

    def _start_after(self, event_fired: Callable[[], bool]) -> None:
        """Starts the transfer once its event has fired, and otherwise queues itself again.

        It polls, because a wait inside the driver has no deadline and would hold up other events.
        """
        try:
            fired = self._connection.closed or event_fired()
        except Exception as error:
            self._end(Error(f"cannot wait for the event: {error}"))
            return
        if fired:
            self._awaits_event = False
            self._start()
        elif not self._expired():
            time.sleep(POLL_INTERVAL_S)
            self._connection.events.submit(functools.partial(self._start_after, event_fired))

    def _timeout_error(self) -> Error:
        if self._awaits_event:
            return Error("the transfer's event did not fire within the timeout")
        return super()._timeout_error()

    def _prepare(self, attachment: Attachment) -> None:
        self._route.bind(attachment, self._deadline)

    def _try_send(self, attachment: Attachment) -> bool:
        if self._is_load:
            self._renew_deadline()  # The daemon's own wait for the first chunk begins only now.
        staging = self._route.staging(attachment)
        self._sent_direct = staging is None
        if staging is None:
            self._route.compare_with_staging(attachment, self._connection.timeout_s)
            return super()._try_send(attachment)
        on_end = functools.partial(self._staged_ended, attachment)
        try:
            with self._lock:
                if not self._ending:
                    self._staged = staging.start(
                        self._connection, attachment, self._request, self._deadline, on_end
                    )
        except Error as error:
            self._end(error)
        return True

    def _staged_ended(self, attachment: Attachment, outcome: Any) -> None:
        if isinstance(outcome, Error):
            self._fail(attachment, outcome)
        else:
            self._receive(attachment, outcome)

    def _send(self, attachment: Attachment) -> Any:
        memory_id = self._route.memory_id(attachment)
        if memory_id is None or attachment.fence is None:
            return None
        request = self._request
        request.attachment, request.memory = attachment.id, memory_id
        request.fence.slot, request.fence.generation = attachment.fence.begin()
        self._slot = attachment.fence, request.fence.slot
        # Progress extends a load's deadline, which gRPC cannot do. So the call has none, and the
        # fence ends it.
        if self._is_load:
            request.retries_failed_copy = self._route.can_turn_to_staging
            return attachment.channel.start("Load", request, math.inf)
        return attachment.channel.start("Store", request, self._deadline)

    def _receive(self, attachment: Attachment, response: Any) -> None:
        with self._lock:
            self._responded = True
            self._claim = None
            self.reason = response.reason
            if self._is_load and not self._ending:
                self._arrived = max(self._arrived, response.count)
            elif not self._ending:
                self.origins = list(response.origins)
        if response.reason == "copy_failed":
            self._route.drop_direct_registration(attachment)
            if self._resend_staged():
                return
        self._end(response.count)

    def _resend_staged(self) -> bool:
        """Sends a transfer whose direct copy has failed once more, if it can be staged.

        A store of several slices cannot, because the failure of one has ended all the others.
        """
        is_slice = not self._is_load and self._request.slices > 1
        if not self._sent_direct or not self._route.can_turn_to_staging or is_slice:
            return False
        with self._lock:
            if self._ending or not self._revoke():
                return False
            self._responded, self.reason, self._batches = False, "", 0
        self._reconnect()
        return True

    def _revoke(self) -> bool:
        if self._slot is not None:
            (page, slot), self._slot = self._slot, None
            self._record_progress(page.end(slot))
            if self._is_load and not self._responded and not page.is_quiescent(slot):
                self._claim = functools.partial(page.is_quiescent, slot)
        if self._staged is not None:
            staged, self._staged = self._staged, None
            staged.abandon()
            self._record_staged_progress(staged)
            if self._is_load and not staged.is_quiescent():
                self._claim = staged.is_quiescent
        # A load is not retried once chunks have arrived, since the caller may be reading them.
        return self._claim is None and self._arrived == 0

    def _release_references(self) -> None:
        on_end, self._on_end, self._memory = self._on_end, None, None
        if on_end is not None:
            on_end()
