"""The values that identify a namespace. Equal values give the same chunks on every daemon."""

from __future__ import annotations

from dataclasses import dataclass

from kvloft.v1 import kvloft_pb2 as pb

MIN_CHUNK_BYTES = 4 << 10
MAX_CHUNK_BYTES = 256 << 20


@dataclass(frozen=True)
class Group:
    """Layers that have the same chunk size and the same window."""

    chunk_bytes: int
    """The whole model's bytes for one chunk of these layers."""
    window_chunks: int = 0
    """How many chunks before a boundary it needs: 0 for all, 1 for a recurrent state."""


@dataclass(frozen=True)
class Namespace:
    name: str
    fingerprint: tuple[tuple[str, str], ...]
    chunk_tokens: int
    groups: tuple[Group, ...]

    def request(self) -> pb.OpenNamespaceRequest:
        return pb.OpenNamespaceRequest(
            name=self.name,
            fingerprint=dict(self.fingerprint),
            chunk_tokens=self.chunk_tokens,
            groups=[
                pb.Group(chunk_bytes=group.chunk_bytes, window_chunks=group.window_chunks)
                for group in self.groups
            ],
        )
