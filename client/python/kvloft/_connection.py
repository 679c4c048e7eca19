"""A connection that survives restarts of the daemon by attaching again. Any thread may call it."""

from __future__ import annotations

import itertools
import logging
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from kvloft._address import Address
from kvloft._attachment import Attachment, locked_by_deadline
from kvloft._credentials import Credentials
from kvloft._errors import Cancelled, Disconnected, Error, InvalidArgument, StaleHandle
from kvloft.v1 import kvloft_pb2 as pb

T = TypeVar("T")

_MAX_RETRIES = 2
_MAX_UNANSWERED_CALLS = 4096
_CLEANUP_WAIT_S = 0.5


class SerialExecutor:
    """Runs jobs in order on one thread. `submit` takes no lock, so a finalizer may call it."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._has_ended = False
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, job: Callable[[], object]) -> None:
        if not self._has_ended:  # A job that never runs would keep its memory for ever.
            self._jobs.put(job)

    def stop(self) -> None:
        """Ends the thread after the queued jobs, and any that they submit, have run."""
        self._jobs.put(None)

    def _run(self) -> None:
        stopping = False
        while not (stopping and self._jobs.empty()):
            if (job := self._jobs.get()) is None:
                stopping = True
                continue
            try:
                job()
            except Exception:
                logging.getLogger("kvloft").exception("a background job failed")
            del job  # It would keep a dropped client alive.
        self._has_ended = True


class Connection:
    def __init__(
        self,
        address: Address,
        credentials: Credentials,
        timeout_s: float,
        attach_request: pb.AttachRequest,
    ) -> None:
        self.address = address
        self.timeout_s = timeout_s
        # Freeing something waits for a daemon that works, but not for a frozen one.
        self.cleanup_wait_s = min(_CLEANUP_WAIT_S, timeout_s / 2)
        self.closed = False
        self.background = SerialExecutor(
            "kvloft-client"
        )  # Reconnects, and cleans up after finalizers.
        self.events = SerialExecutor("kvloft-events")  # Waits for CUDA events.
        self.call_permits = threading.Semaphore(_MAX_UNANSWERED_CALLS)
        self._credentials = credentials
        self._attach_request = attach_request
        self._pid = os.getpid()
        self._attaching = threading.Lock()
        self._attachment: Attachment | None = None
        for executor in (self.background, self.events):
            weakref.finalize(self, executor.stop).atexit = False

    def check_usable(self) -> None:
        if self.closed:
            raise InvalidArgument("the client is closed")
        if os.getpid() != self._pid:
            raise InvalidArgument("a client does not survive fork; connect in the child process")

    def current(self) -> Attachment | None:
        """Returns the attachment if it is still usable. It never waits."""
        attachment = self._attachment
        usable = attachment is not None and os.getpid() == self._pid and attachment.alive
        return attachment if usable else None

    def attach(self, deadline: float) -> Attachment:
        if attachment := self.current():
            return attachment
        with locked_by_deadline(self._attaching, self.address, deadline):
            if not (attachment := self.current()):
                self._check_open()
                if self._attachment is not None:
                    self._attachment.close()
                attachment = self._attachment = Attachment(
                    self.address, self._credentials, self._attach_request, deadline
                )
        if self.closed:
            attachment.close()
        self._check_open()
        return attachment

    def _check_open(self) -> None:
        if self.closed:
            raise Cancelled("the client was closed")

    def recover(self, attachment: Attachment, error: Error, retries: int) -> bool:
        """Discards the state that `error` shows to be stale, and returns whether to retry."""
        if isinstance(error, StaleHandle) and retries == 0:
            # The daemon may only have evicted an idle namespace, so the attachment stays.
            attachment.namespaces.clear()
        elif isinstance(error, StaleHandle | Disconnected):
            attachment.broken = True
        else:
            return False
        return retries < _MAX_RETRIES

    def call(self, step: Callable[[Attachment, float], T], timeout_s: float | None = None) -> T:
        """Runs `step(attachment, deadline)`, and retries it if the daemon has restarted."""
        self.check_usable()
        deadline = time.monotonic() + (timeout_s or self.timeout_s)
        retries = itertools.count()
        while True:
            attachment = self.attach(deadline)
            try:
                return step(attachment, deadline)
            except Error as error:
                if not self.recover(attachment, error, next(retries)):
                    raise

    def close(self) -> None:
        self.closed = True
        if self._attachment is not None and os.getpid() == self._pid:
            self._attachment.close()
        self.background.stop()
        self.events.stop()
