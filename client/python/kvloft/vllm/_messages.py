"""What the scheduler's side and the ranks tell each other. vLLM pickles all of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

import kvloft

BlockIds = list[list[int | None]]
"""For each group, the blocks of whole chunks. None stands for a block that takes no part."""


class Run(NamedTuple):
    """Adjacent bytes of a layer's block. Runs of one shard and index are equal on every rank."""

    shard: int
    index_in_shard: int
    offset_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class LayerShare:
    name: str
    encoding: str
    """Differs whenever the meaning of the runs does, and no more with the ranks than they do."""
    tensor: int
    offset_bytes: int
    block_stride_bytes: int
    runs: list[Run]


@dataclass(frozen=True)
class RankMemory(KVConnectorHandshakeMetadata):
    """Only a rank sees its tensors, and only the scheduler sees all ranks."""

    rank: int
    machine_id: str
    block_count: int
    heads_first: bool
    """Whether the engine keeps all layers of a head together."""
    groups: list[list[LayerShare]]


@dataclass(frozen=True)
class NamespaceSpec:
    name: str
    fingerprint: dict[str, str]
    chunk_tokens: int
    groups: list[kvloft.Group]


@dataclass(frozen=True)
class SetUp:
    spec: NamespaceSpec
    layouts: list[list[kvloft.Layout]]
    """By rank and group."""


@dataclass(frozen=True)
class LoadJob:
    id: int
    request_id: str
    lease: kvloft.Lease | None
    """None for a load that must fail, because vLLM wants a part that the hit does not have."""
    start: int
    blocks: BlockIds


@dataclass(frozen=True)
class StoreJob:
    id: int
    store_id: str
    keys: list[bytes]
    start: int
    blocks: BlockIds
    keep_seconds: float


@dataclass
class StepPlan(KVConnectorMetadata):
    reset_id: str = ""
    """Empty while the engine shares its namespace with others."""
    set_up: SetUp | None = None
    """Sent once, before any job."""
    loads: list[LoadJob] = field(default_factory=list)
    stores: list[StoreJob] = field(default_factory=list)


@dataclass
class StepReport(KVConnectorWorkerMetadata):
    """A job's id stands once for each rank that reports it."""

    answered: list[int] = field(default_factory=list)
    """Jobs that have ended."""
    freed: list[int] = field(default_factory=list)
    """Jobs whose blocks the daemon will not touch again, which a stopped one may delay."""
    failed: list[str] = field(default_factory=list)
    """Requests whose load has failed whole, for a vLLM that cannot be told so."""
    unreachable: str = ""
    """Why a job did not reach the daemon, or empty."""
    refused: dict[int, bool] = field(default_factory=dict)
    """The ranks whose memory the daemon has begun or ceased to refuse."""
    memories: list[RankMemory] = field(default_factory=list)
    """In a rank's first report, for a scheduler that has had no handshake."""

    def aggregate(self, other: KVConnectorWorkerMetadata) -> StepReport:
        assert isinstance(other, StepReport)
        return StepReport(
            self.answered + other.answered,
            self.freed + other.freed,
            self.failed + other.failed,
            self.unreachable or other.unreachable,
            self.refused | other.refused,
            self.memories + other.memories,
        )
