"""A client's state with one daemon process: its namespaces, registered memory and fence page.

When the daemon restarts, `Connection` replaces the attachment with a new one.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvloft import _cuda
from kvloft._address import Address
from kvloft._credentials import Credentials
from kvloft._errors import Error, InvalidArgument, ResourceExhausted
from kvloft._fence import FencePage
from kvloft._namespace import Namespace
from kvloft._wire import Channel, call_with_descriptors, remaining_s, timed_out
from kvloft.v1 import kvloft_pb2 as pb

# A call that only frees something waits this long for a frozen daemon. No lease lasts longer.
CLEANUP_TIMEOUT_S = 600.0


@dataclass(eq=False)
class Registration:
    """Describes some memory fully, so that it can be registered again after the daemon restarts."""

    namespace: Namespace
    regions: list[pb.Region]
    layouts: list[pb.Layout]
    fds: list[int]
    owners: list[object]  # These objects keep the memory and `fds` alive.
    allocations: list[_cuda.Allocation] = field(default_factory=list)  # Exported in place of `fds`.
    staging_reason: str = ""
    slow_copy_bytes_per_second: float = 0  # From the daemon's latest response.
    closed: bool = False


@contextlib.contextmanager
def locked_by_deadline(lock: threading.Lock, address: Address, deadline: float) -> Iterator[None]:
    """Holds `lock`, or raises at the deadline: its owner may be waiting for a frozen daemon."""
    if not lock.acquire(timeout=remaining_s(deadline)):
        raise timed_out(address)
    try:
        yield
    finally:
        lock.release()


class Attachment:
    """Any thread may call it. `namespaces` and `memories` may be read without waiting."""

    def __init__(
        self, address: Address, credentials: Credentials, request: pb.AttachRequest, deadline: float
    ) -> None:
        address.check_access()
        self.address = address
        self.channel = Channel(address, credentials)
        self.namespaces: dict[Namespace, bytes] = {}
        self.memories: dict[Registration, int] = {}
        self.fence: FencePage | None = None  # Set before the first entry of `memories`.
        self.broken = False
        self._pid = os.getpid()
        self._registering = threading.Lock()
        self._stream = self.channel.methods["Attach"](request)
        try:
            self.id = self._first_message(deadline).attachment
        except BaseException:
            self.close()
            raise

    def _first_message(self, deadline: float) -> pb.AttachResponse:
        # A gRPC deadline would end the whole stream, and the attachment with it.
        timer = threading.Timer(remaining_s(deadline), self._stream.cancel)
        timer.daemon = True
        timer.start()
        try:
            with self.channel.translating_errors():
                response: pb.AttachResponse | None = next(self._stream, None)
        except Error:
            if time.monotonic() >= deadline:
                raise timed_out(self.address) from None
            raise
        finally:
            timer.cancel()
        if response is None:
            raise Error(f"the server at {self.address.text} ended the attachment at once")
        return response

    @property
    def alive(self) -> bool:
        return not self.broken and not self._stream.done()

    def open(self, namespace: Namespace, deadline: float) -> bytes:
        namespace_id = self.namespaces.get(namespace)
        if namespace_id is None:
            response = self.channel.call("OpenNamespace", namespace.request(), deadline)
            namespace_id = self.namespaces[namespace] = response.namespace_id
        return namespace_id

    def register(self, registration: Registration, deadline: float) -> None:
        with locked_by_deadline(self._registering, self.address, deadline):
            # This reference keeps the descriptors open if another thread closes the memory.
            owners = registration.owners
            if registration.closed or not owners:
                raise InvalidArgument("the buffer is closed")
            if registration in self.memories:
                return
            self.fence = self.fence or self._open_fence(deadline)
            request = pb.RegisterMemoryRequest(
                attachment=self.id,
                namespace_id=self.open(registration.namespace, deadline),
                regions=registration.regions,
                layouts=registration.layouts,
                allocation_bytes=[each.size_bytes for each in registration.allocations],
                staging_reason=registration.staging_reason,
            )
            with _cuda.exported(registration.allocations) as exported:
                if fds := registration.fds or exported:
                    packet = pb.DescriptorRequest(register_memory=request)
                    response, _ = call_with_descriptors(self.channel, packet, fds, deadline)
                else:
                    response = self.channel.call("RegisterMemory", request, deadline)
            registration.slow_copy_bytes_per_second = response.slow_copy_bytes_per_second
            self.memories[registration] = response.memory
        if registration.closed:
            self.unregister(registration)

    def _open_fence(self, deadline: float) -> FencePage:
        request = pb.DescriptorRequest(
            open_fence=pb.DescriptorRequest.OpenFence(attachment=self.id)
        )
        _, fds = call_with_descriptors(self.channel, request, [], deadline)
        if len(fds) == 2:
            return FencePage(*fds)
        for fd in fds:
            os.close(fd)
        raise ResourceExhausted("cannot take more descriptors; raise the open file limit")

    def unregister(self, registration: Registration, wait_s: float = 0) -> None:
        memory = self.memories.pop(registration, None)
        if memory is not None:
            request = pb.UnregisterMemoryRequest(attachment=self.id, memory=memory)
            self.clean_up("UnregisterMemory", request, wait_s)

    def release(self, lease: bytes, wait_s: float = 0) -> None:
        self.clean_up("Release", pb.ReleaseRequest(lease=lease), wait_s)

    def clean_up(self, method: str, request: object, wait_s: float = 0) -> None:
        """Sends a call that frees something. It ignores errors, since detaching frees it too."""
        if os.getpid() != self._pid:
            return  # This process is a fork, and the attachment belongs to its parent.
        answered = threading.Event()
        with contextlib.suppress(Error):
            call = self.channel.start(method, request, time.monotonic() + CLEANUP_TIMEOUT_S)
            call.add_done_callback(lambda _: answered.set())
            answered.wait(wait_s)

    def close(self) -> None:
        self.broken = True
        self.channel.close()
        self.memories.clear()
