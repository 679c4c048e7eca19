"""The protocol without the client library, for requests that the library would never send."""

import contextlib
import mmap
import os
import socket

import grpc
import oracle
import pytest

import kvloft
from kvloft.v1 import kvloft_pb2 as pb

TIMEOUT_S = 20
CHUNK_BYTES = 64 * oracle.KIB
SLOTS = 8
CODES = {code.value[0]: code for code in grpc.StatusCode}


@contextlib.contextmanager
def refused(code, cause):
    """Expects a gRPC error with this code, whose message has `cause` in it."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    error = caught.value
    assert (error.code(), cause in error.details()) == (code, True), error


class _Bearer(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    def __init__(self, token):
        self._metadata = [("authorization", f"Bearer {token}")]

    def _intercept(self, go_on, details, request):
        return go_on(details._replace(metadata=self._metadata), request)

    intercept_unary_unary = intercept_unary_stream = _intercept
    intercept_stream_unary = intercept_stream_stream = _intercept


class Wire:
    """One connection, which ends with the `with` block."""

    def __init__(self, address, options=(), token=""):
        self.address, self._token = address, token
        private = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(address, [*private, *options])
        if token:
            self.channel = grpc.intercept_channel(self.channel, _Bearer(token))
        self.stubs = {
            method.name: self._stub(method)
            for service in pb.DESCRIPTOR.services_by_name.values()
            for method in service.methods
        }
        self._streams = []

    def _stub(self, method):
        sends = "stream" if method.client_streaming else "unary"
        receives = "stream" if method.server_streaming else "unary"
        return getattr(self.channel, f"{sends}_{receives}")(
            f"/{method.containing_service.full_name}/{method.name}",
            request_serializer=lambda message: message.SerializeToString(),
            response_deserializer=getattr(pb, method.output_type.name).FromString,
        )

    def call(self, method, request):
        return self.stubs[method](request, timeout=TIMEOUT_S)

    def attach(self):
        """Returns the first message, and keeps the stream open."""
        self._streams.append(self.stubs["Attach"](pb.AttachRequest(engine="wire")))
        return next(self._streams[-1])

    def open(self, name="model", chunk_bytes=CHUNK_BYTES, window_chunks=0):
        group = pb.Group(chunk_bytes=chunk_bytes, window_chunks=window_chunks)
        request = pb.OpenNamespaceRequest(
            name=name, chunk_tokens=oracle.CHUNK_TOKENS, groups=[group]
        )
        return self.call("OpenNamespace", request).namespace_id

    def connect_for_descriptors(self):
        peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        peer.settimeout(TIMEOUT_S)
        peer.connect(self.address.removeprefix("unix://") + ".fd")
        return peer

    def exchange(self, packet, fds=()):
        """One call on the descriptor socket. The caller closes the descriptors that come back."""
        with self.connect_for_descriptors() as peer:
            socket.send_fds(peer, [packet], fds)
            data, received, _, _ = socket.recv_fds(peer, 128 * oracle.KIB, 2)
        assert data, "the daemon closed the descriptor socket without an answer"
        return pb.DescriptorResponse.FromString(data), received

    def open_fence(self, attachment):
        call = pb.DescriptorRequest.OpenFence(attachment=attachment)
        return self.exchange(
            pb.DescriptorRequest(open_fence=call, token=self._token).SerializeToString()
        )

    def register(self, request, fds):
        packet = pb.DescriptorRequest(
            register_memory=request, token=self._token
        ).SerializeToString()
        return self.exchange(packet, fds)[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


class Session(Wire):
    """An attachment with its fence page and SLOTS registered chunks. Its requests are all valid."""

    def __init__(self, address, token=""):
        super().__init__(address, token=token)
        self.attachment = self.attach().attachment
        self.namespace_id = self.open()
        self.keys = oracle.chain("session", SLOTS)
        _, (page, self.exit_fd) = self.open_fence(self.attachment)
        self.fence = memoryview(mmap.mmap(page, 0)).cast("Q")
        os.close(page)
        self.fence[0] = 1
        self.shared = kvloft.SharedMemory(SLOTS * CHUNK_BYTES)
        self.memory = self.register(self.registration(), [self.shared.fd]).memory

    def registration(self):
        piece = pb.Piece(block_stride_bytes=CHUNK_BYTES, size_bytes=CHUNK_BYTES)
        return pb.RegisterMemoryRequest(
            attachment=self.attachment,
            namespace_id=self.namespace_id,
            regions=[pb.Region(host=pb.Region.Host(), size_bytes=len(self.shared))],
            layouts=[pb.Layout(blocks_per_chunk=1, block_count=SLOTS, pieces=[piece])],
        )

    def _transfer_fields(self):
        return {
            "attachment": self.attachment,
            "memory": self.memory,
            "groups": [pb.Blocks(ids=range(SLOTS))],
            "fence": pb.Fence(slot=0, generation=1),
        }

    def store_request(self):
        return pb.StoreRequest(keys=b"".join(self.keys), **self._transfer_fields())

    def lookup_request(self):
        return pb.LookupRequest(
            attachment=self.attachment,
            namespace_id=self.namespace_id,
            keys=b"".join(self.keys),
            readers=1,
        )

    def load_request(self):
        lease = self.call("Lookup", self.lookup_request()).lease
        return pb.LoadRequest(lease=lease, **self._transfer_fields())

    def __exit__(self, *_):
        os.close(self.exit_fd)
        super().__exit__()
