"""What the scheduler side and the worker side tell each other. vLLM pickles all of it."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvloft import Lease


@dataclass(frozen=True)
class NamespaceSpec(KVConnectorHandshakeMetadata):
    """Only the worker sees the tensors, so it names the namespace. A chunk is one block."""

    name: str
    fingerprint: dict[str, str]
    chunk_bytes: int
    chunk_tokens: int


@dataclass(frozen=True)
class LoadJob:
    id: int
    request_id: str
    lease: Lease
    start: int
    blocks: list[int]


@dataclass(frozen=True)
class StoreJob:
    id: int
    keys: list[bytes]
    start: int
    blocks: list[int]


@dataclass
class StepPlan(KVConnectorMetadata):
    reset_id: str
    """Empty until the cache is first reset."""
    loads: list[LoadJob] = field(default_factory=list)
    stores: list[StoreJob] = field(default_factory=list)


@dataclass
class StepReport(KVConnectorWorkerMetadata):
    freed: set[int] = field(default_factory=set)
    """Jobs whose blocks the daemon will not touch again."""
    claimed: set[int] = field(default_factory=set)
    """Loads that have failed, and whose blocks a stopped daemon may still write to."""
    unreachable: str = ""
    """Why a job did not reach the daemon, or empty."""

    def aggregate(self, other: KVConnectorWorkerMetadata) -> StepReport:
        raise AssertionError("several ranks are refused at start-up")
