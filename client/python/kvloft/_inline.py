"""Put and Get: chunks inside gRPC messages, for clients that share no memory with the daemon."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from kvloft._wire import Channel
from kvloft.v1 import kvloft_pb2 as pb

_MESSAGE_BYTES = 1 << 20


def put(
    channel: Channel, header: pb.PutRequest, chunks: Sequence[memoryview], deadline: float
) -> int:
    return int(channel.call("Put", _put_messages(header, chunks), deadline).count)


def _put_messages(header: pb.PutRequest, chunks: Sequence[memoryview]) -> Iterator[pb.PutRequest]:
    yield header
    parts: list[memoryview] = []
    size_bytes = 0
    for chunk in chunks:
        for offset in range(0, len(chunk), _MESSAGE_BYTES):
            parts.append(chunk[offset : offset + _MESSAGE_BYTES])
            size_bytes += len(parts[-1])
            if size_bytes >= _MESSAGE_BYTES:
                yield pb.PutRequest(data=b"".join(parts))
                parts, size_bytes = [], 0
    if parts:
        yield pb.PutRequest(data=b"".join(parts))


def get(channel: Channel, request: pb.GetRequest, chunk_bytes: int, deadline: float) -> list[bytes]:
    return channel.stream("Get", request, deadline, lambda replies: _chunks(replies, chunk_bytes))


def _chunks(messages: Iterable[pb.GetResponse], chunk_bytes: int) -> list[bytes]:
    chunks = []
    parts: list[memoryview] = []
    missing_bytes = chunk_bytes
    for message in messages:
        data = memoryview(message.data)
        while len(data) >= missing_bytes:
            chunks.append(b"".join([*parts, data[:missing_bytes]]))
            data, parts, missing_bytes = data[missing_bytes:], [], chunk_bytes
        parts.append(data)
        missing_bytes -= len(data)
    return chunks
