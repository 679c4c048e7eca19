"""The base of the asynchronous calls, lookups and transfers, with their deadline and retries."""

from __future__ import annotations

import abc
import functools
import threading
import time
from typing import Any, Generic, TypeVar

import grpc

from kvloft._attachment import Attachment
from kvloft._connection import Connection
from kvloft._errors import Cancelled, Error, Unavailable
from kvloft._wire import timed_out

T = TypeVar("T")


class Pending(abc.ABC, Generic[T]):
    """A call that ends once, with a result or an error. Any thread may call it; only `wait` blocks.

    The caller's thread sends it if the daemon already knows its attachment, namespace and memory.
    Otherwise the connection's background thread sets those up and then sends it.
    """

    def __init__(self, connection: Connection, timeout_s: float) -> None:
        connection.check_usable()
        self._connection = connection
        self._deadline = time.monotonic() + timeout_s
        self._lock = threading.Lock()
        self._ending = False  # Under `_lock`.
        self._ended = threading.Event()
        self._outcome: T | Error = Cancelled()
        self._retries = 0

    @abc.abstractmethod
    def _prepare(self, attachment: Attachment) -> None:
        """Opens the namespace or registers the memory that the call needs. It may block."""

    @abc.abstractmethod
    def _send(self, attachment: Attachment) -> Any:
        """Returns a gRPC future, or None if `_prepare` must run first. `_lock` is held."""

    @abc.abstractmethod
    def _receive(self, attachment: Attachment, response: Any) -> None:
        """Handles the response by calling `_end`. The call may have timed out or been cancelled."""

    def _revoke(self) -> bool:
        """Revokes what `_send` began, and returns whether it may be resent. `_lock` is held."""
        return True

    def _release_references(self) -> None:
        """Drops what the call kept alive. Runs once, before `wait` returns."""

    def _timeout_error(self) -> Error:
        return timed_out(self._connection.address)

    def _start(self) -> None:
        attachment = self._connection.current()
        if attachment is None or not self._try_send(attachment):
            self._reconnect()

    def _reconnect(self) -> None:
        if self._connection.closed:
            self._end(Cancelled("the client was closed"))
        else:
            self._connection.background.submit(self._prepare_and_send)

    def _prepare_and_send(self) -> None:
        if self._expired():
            return
        attachment = None
        try:
            attachment = self._connection.attach(self._deadline)
            self._prepare(attachment)
        except Error as error:
            self._fail(attachment, error)
            return
        if not self._try_send(attachment):
            self._reconnect()

    def _try_send(self, attachment: Attachment) -> bool:
        permits = self._connection.call_permits
        if not permits.acquire(blocking=False):
            address = self._connection.address.text
            self._end(Unavailable(f"the daemon at {address} has left too many calls unanswered"))
            return True
        try:
            with self._lock:
                call = None if self._ending else self._send(attachment)
        except Error as error:
            permits.release()
            self._fail(attachment, error)
            return True
        if call is None:
            permits.release()
            return self._ending
        call.add_done_callback(functools.partial(self._answered, attachment))
        return True

    def _answered(self, attachment: Attachment, call: Any) -> None:
        self._connection.call_permits.release()
        if call.code() == grpc.StatusCode.OK:
            self._receive(attachment, call.result())
        else:
            self._fail(attachment, attachment.channel.error_of(call))

    def _fail(self, attachment: Attachment | None, error: Error) -> None:
        with self._lock:
            repeatable = self._revoke()
        if attachment and self._connection.recover(attachment, error, self._retries) and repeatable:
            self._retries += 1
            self._reconnect()
        else:
            self._end(error)

    def _end(self, outcome: T | Error) -> bool:
        """Ends the call with this outcome. Returns False if it had ended already."""
        with self._lock:
            if self._ending:
                return False
            self._ending = True
            self._revoke()
            self._outcome = outcome
        self._release_references()
        self._ended.set()
        return True

    def _expired(self) -> bool:
        """Returns whether the call has ended, and first ends it if its deadline has passed."""
        if not self._ending and time.monotonic() >= self._deadline:
            self._end(self._timeout_error())
        return self._ending

    def _wait_for_end(self) -> None:
        if not self._ended.wait(max(self._deadline - time.monotonic(), 0)):
            self._end(self._timeout_error())
            self._ended.wait()

    def _result(self) -> T:
        if isinstance(self._outcome, Error):
            # This raises a copy, because a traceback on the stored error would tie the caller's
            # frames into a reference cycle.
            raise type(self._outcome)(*self._outcome.args)
        return self._outcome
