"""The two transports to the daemon, gRPC and the descriptor socket, and their errors' mapping."""

from __future__ import annotations

import array
import concurrent.futures
import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import grpc

from kvloft import _errors
from kvloft._address import Address
from kvloft._credentials import Credentials
from kvloft.v1 import kvloft_pb2 as pb

T = TypeVar("T")

_CLOSE_WAIT_S = 0.25
_MAX_PACKET_BYTES = 128 << 10
_MAX_PACKET_DESCRIPTORS = 253
_MAX_DESCRIPTORS = 16384

_CHANNEL_OPTIONS = (
    # A subchannel shared with an earlier channel would inherit its reconnection backoff.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 64 << 20),
)

_REFUSALS: dict[grpc.StatusCode, type[_errors.Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: _errors.InvalidArgument,
    grpc.StatusCode.OUT_OF_RANGE: _errors.InvalidArgument,
    grpc.StatusCode.PERMISSION_DENIED: _errors.PermissionDenied,
    grpc.StatusCode.UNAUTHENTICATED: _errors.PermissionDenied,
    grpc.StatusCode.RESOURCE_EXHAUSTED: _errors.ResourceExhausted,
    grpc.StatusCode.NOT_FOUND: _errors.StaleHandle,
    grpc.StatusCode.DATA_LOSS: _errors.FellBehind,
}
_CODES = {code.value[0]: code for code in grpc.StatusCode}


def remaining_s(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)


def timed_out(address: Address) -> _errors.Unavailable:
    return _errors.Unavailable(f"the daemon at {address.text} did not answer within the timeout")


def _unreachable(address: Address, cause: object) -> _errors.Disconnected:
    tls = "" if address.socket_path else " Do both sides have the same TLS settings?"
    return _errors.Disconnected(
        f"cannot reach the daemon at {address.text}; is `kvloft serve` running?{tls} ({cause})"
    )


def _error(address: Address, code: grpc.StatusCode, message: str) -> _errors.Error:
    if code in _REFUSALS:
        return _REFUSALS[code](message)
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return timed_out(address)
    # gRPC reports some broken connections as UNKNOWN.
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN):
        return _unreachable(address, message)
    return _errors.Error(f"{code.name}: {message}")


def _open(address: Address, credentials: Credentials) -> grpc.Channel:
    if address.socket_path or (tls := credentials.tls()) is None:
        return grpc.insecure_channel(address.grpc_target, _CHANNEL_OPTIONS)
    name = credentials.server_name
    named = [("grpc.ssl_target_name_override", name)] if name else []
    return grpc.secure_channel(address.grpc_target, tls, [*_CHANNEL_OPTIONS, *named])


class Channel:
    """One gRPC connection. A broken one is replaced, so no call waits for gRPC's backoff.

    While a write to a full socket is pending, gRPC ends no call on the connection, whatever its
    deadline and even if it is cancelled. So every wait here runs on our own clock.
    """

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address = address
        self.credentials = credentials
        self._channel = _open(address, credentials)
        # The stubs are built from the proto's descriptors, because generated stubs require the
        # version of grpcio that generated them.
        self.methods: dict[str, Any] = {
            method.name: self._stub(service.full_name, method)
            for service in pb.DESCRIPTOR.services_by_name.values()
            for method in service.methods
        }

    def _stub(self, service: str, method: Any) -> Any:
        """A function that starts the call, and returns its future or its stream."""
        sends = "stream" if method.client_streaming else "unary"
        receives = "stream" if method.server_streaming else "unary"
        stub = getattr(self._channel, f"{sends}_{receives}")(
            f"/{service}/{method.name}",
            request_serializer=getattr(pb, method.input_type.name).SerializeToString,
            response_deserializer=getattr(pb, method.output_type.name).FromString,
        )
        start = stub if method.server_streaming else stub.future
        token = self.credentials.token

        def with_token(request: object, timeout: float | None = None) -> Any:
            header = [("authorization", f"Bearer {current}")] if (current := token()) else None
            return start(request, timeout=timeout, metadata=header)

        return with_token

    def call(self, method: str, request: object, deadline: float) -> Any:
        call = self.start(method, request, deadline)
        try:
            with self.translating_errors():
                return call.result(timeout=remaining_s(deadline))
        except grpc.FutureTimeoutError:
            raise timed_out(self.address) from None
        finally:
            call.cancel()  # Otherwise a Put would go on reading the caller's chunks.

    def stream(
        self, method: str, request: object, deadline: float, read: Callable[[Iterable[Any]], T]
    ) -> T:
        """Returns `read(responses)`. That runs on a thread, as gRPC's iterator has no timeout."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        with self.translating_errors():
            call = self.methods[method](request, timeout=remaining_s(deadline))

        def run() -> None:
            try:
                with self.translating_errors():
                    outcome.set_result(read(call))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="kvloft-stream", daemon=True).start()
        try:
            return outcome.result(remaining_s(deadline))
        except concurrent.futures.TimeoutError:
            raise timed_out(self.address) from None
        finally:
            call.cancel()

    def start(self, method: str, request: object, deadline: float) -> Any:
        """Returns a gRPC future. Without a callback, dropping it cancels the call.

        With a `deadline` of `math.inf` the call lasts until it is answered or the channel closes.
        """
        timeout_s = None if deadline == math.inf else remaining_s(deadline)
        with self.translating_errors():
            return self.methods[method](request, timeout=timeout_s)

    def error_of(self, call: Any) -> _errors.Error:
        return _error(self.address, call.code(), call.details() or "")

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self.error_of(error) from None
        except ValueError as error:  # Another thread closed the channel.
            raise _unreachable(self.address, error) from None

    def close(self) -> None:
        """Ends every call, at once unless the socket is full."""
        closer = threading.Thread(target=self._channel.close, name="kvloft-close", daemon=True)
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            closer.start()
            closer.join(_CLOSE_WAIT_S)


def call_with_descriptors(
    channel: Channel, request: pb.DescriptorRequest, fds: Sequence[int], deadline: float
) -> tuple[pb.DescriptorResponse, list[int]]:
    """Makes a call on the descriptor socket. The caller owns the descriptors that come back."""
    address = channel.address
    if not address.socket_path:
        raise _errors.PermissionDenied(
            f"only clients on a Unix socket can register memory, and {address.text} is TCP; "
            "connect to unix://PATH, or use put and get"
        )
    request.more_descriptors = len(fds[_MAX_PACKET_DESCRIPTORS:])
    request.token = channel.credentials.token()
    packet = request.SerializeToString()
    if len(packet) > _MAX_PACKET_BYTES or len(fds) > _MAX_DESCRIPTORS:
        raise _errors.InvalidArgument(
            f"a registration takes at most {_MAX_PACKET_BYTES} bytes of layout and "
            f"{_MAX_DESCRIPTORS} allocations, not {len(packet)} and {len(fds)}; "
            "use Piece.repeat, or fewer allocations"
        )
    try:
        data, received = _exchange(address.descriptor_socket_path, packet, fds, deadline)
    except TimeoutError:
        raise timed_out(address) from None
    except PermissionError as error:
        raise _errors.PermissionDenied(f"{address.descriptor_socket_path}: {error}") from None
    except OSError as error:
        raise _unreachable(address, error) from None
    response = pb.DescriptorResponse.FromString(data)
    if data and response.code == 0:
        return response, received
    for fd in received:
        os.close(fd)
    if not data:
        raise _unreachable(address, "it closed the descriptor socket")
    raise _error(address, _CODES.get(response.code, grpc.StatusCode.INTERNAL), response.message)


def _exchange(
    path: str, packet: bytes, fds: Sequence[int], deadline: float
) -> tuple[bytes, list[int]]:
    received = array.array("i")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.settimeout(remaining_s(deadline))
        peer.connect(path)
        for first in range(0, len(fds) or 1, _MAX_PACKET_DESCRIPTORS):
            some = array.array("i", fds[first : first + _MAX_PACKET_DESCRIPTORS])
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, some)] if some else []
            try:
                peer.sendmsg([b"+" if first else packet], rights, socket.MSG_NOSIGNAL)
            except BrokenPipeError:
                break  # The daemon has refused it, and its answer says why.
            peer.settimeout(remaining_s(deadline))
        data, controls, _, _ = peer.recvmsg(
            _MAX_PACKET_BYTES, socket.CMSG_SPACE(2 * received.itemsize), socket.MSG_CMSG_CLOEXEC
        )
    for level, kind, payload in controls:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            received.frombytes(payload)
    return data, list(received)
