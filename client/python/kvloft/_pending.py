"""A call that goes on while its caller does something else."""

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
    """Ends once, with a result or an error. Only `wait` waits; any thread may call each method.

    It is sent from the caller's thread if the daemon knows all that it names, and otherwise from
    the connection's, which first attaches, opens and registers.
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
        """Tells the daemon what the call names. May wait."""

    @abc.abstractmethod
    def _send(self, attachment: Attachment) -> Any:
        """Returns a gRPC future, or None if `_prepare` must run first. Under `_lock`."""

    @abc.abstractmethod
    def _receive(self, attachment: Attachment, response: Any) -> None:
        """Calls `_end`, which may have run already."""

    def _withdraw(self) -> bool:
        """Takes back what `_send` began, and says if it may be sent again. Under `_lock`."""
        return True

    def _let_go(self) -> None:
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
            self._connection.background.put(self._prepare_and_send)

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
            repeatable = self._withdraw()
        if attachment and self._connection.recover(attachment, error, self._retries) and repeatable:
            self._retries += 1
            self._reconnect()
        else:
            self._end(error)

    def _end(self, outcome: T | Error) -> bool:
        """False if the call had ended already."""
        with self._lock:
            if self._ending:
                return False
            self._ending = True
            self._withdraw()
            self._outcome = outcome
        self._let_go()
        self._ended.set()
        return True

    def _expired(self) -> bool:
        """Whether the call has ended, which it does now if its time is up."""
        if not self._ending and time.monotonic() >= self._deadline:
            self._end(self._timeout_error())
        return self._ending

    def _wait_for_end(self) -> None:
        if not self._ended.wait(max(self._deadline - time.monotonic(), 0)):
            self._end(self._timeout_error())
            self._ended.wait()

    def _result(self) -> T:
        if isinstance(self._outcome, Error):
            # A copy: the traceback of the stored error would tie the caller's frames into a cycle.
            raise type(self._outcome)(*self._outcome.args)
        return self._outcome
