"""The calls behind `Cache.pin` and `Cache.unpin`. Any thread may make them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from kvloft import _arguments
from kvloft._attachment import Attachment
from kvloft._connection import Connection
from kvloft._keys import KEY_BYTES, pack_keys
from kvloft._namespace import Namespace
from kvloft.v1 import kvloft_pb2 as pb

_UINT64_MAX = 2**64 - 1


def pin(
    connection: Connection,
    namespace: Namespace,
    name: bytes | str,
    keys: Iterable[bytes],
    seconds: float,
    ticket: int,
    batch: int,
) -> int:
    duration_ms = math.ceil(_arguments.number("seconds", seconds) * 1000)
    request = pb.PinChunksRequest(
        name=_name_bytes(name),
        keys=pack_keys(keys)[0],
        duration_ms=min(duration_ms, _arguments.UINT32_MAX),
        ticket=_arguments.integer("ticket", ticket, high=_UINT64_MAX),
        batch=_arguments.integer("batch", batch, high=_UINT64_MAX),
    )
    return int(_call(connection, namespace, "PinChunks", request).ticket)


def unpin(
    connection: Connection, namespace: Namespace, name: bytes | str, drop: bool, batch: int
) -> list[bytes]:
    request = pb.UnpinChunksRequest(
        name=_name_bytes(name),
        drop=_arguments.switch("drop", drop),
        batch=_arguments.integer("batch", batch, high=_UINT64_MAX),
    )
    packed = _call(connection, namespace, "UnpinChunks", request).dropped_keys
    return [packed[at : at + KEY_BYTES] for at in range(0, len(packed), KEY_BYTES)]


def _name_bytes(name: bytes | str) -> bytes:
    if isinstance(name, str):
        return _arguments.text("name", name).encode()
    return bytes(_arguments.byte_view("name", name))


def _call(connection: Connection, namespace: Namespace, method: str, request: Any) -> Any:
    def step(attachment: Attachment, deadline: float) -> Any:
        request.namespace_id = attachment.open(namespace, deadline)
        return attachment.channel.call(method, request, deadline)

    return connection.call(step)
