"""The worker's side: runs the scheduler's jobs, and reports how they ended.

Runs on the model's thread, and never waits for the daemon or the GPU.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import kvloft
from kvloft.vllm._layout import KvMemory
from kvloft.vllm._link import Link
from kvloft.vllm._messages import LoadJob, NamespaceSpec, StepReport, StoreJob
from kvloft.vllm._settings import Settings
from kvloft.vllm._support import logger

# The scheduler may find a new daemon, or move to a new namespace, just before the worker does.
_ATTACH_WAIT_S = 2.0
_WARNING_INTERVAL_S = 10.0


@dataclass
class _Running:
    job: LoadJob | StoreJob
    reset_id: str
    event: Any
    attach_deadline: float
    transfer: kvloft.Transfer | None = None


@dataclass
class LoadResults:
    finished: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    """vLLM frees these requests' blocks, and starts them again in others."""
    missing_blocks: set[int] = field(default_factory=set)
    """vLLM keeps what precedes these, and recomputes into them."""


class WorkerSide:
    def __init__(self, settings: Settings, spec: NamespaceSpec, memory: KvMemory) -> None:
        self._device = memory.tensors[0].device
        self._link = Link(
            "worker", settings, spec, lambda cache: cache.register(memory.tensors, memory.layout)
        )
        self._running: list[_Running] = []
        self._claims: dict[int, kvloft.LoadClaimed] = {}
        self._report = StepReport()
        self._quiet_until = 0.0

    def start(self, jobs: Sequence[LoadJob | StoreJob], reset_id: str) -> None:
        """Each job begins once the GPU has done all the work queued so far."""
        self._link.move_to(reset_id)
        if not jobs:
            return
        event = None
        if self._device.type == "cuda":
            event = torch.cuda.Event()
            event.record(torch.cuda.current_stream(self._device))
        deadline = time.monotonic() + _ATTACH_WAIT_S
        self._running += [_Running(job, reset_id, event, deadline) for job in jobs]

    def poll(self) -> LoadResults:
        results = LoadResults()
        self._running = [each for each in self._running if not self._advance(each, results)]
        for job_id, claim in list(self._claims.items()):
            if claim.blocks_free():
                del self._claims[job_id]
                self._report.freed.add(job_id)
        return results

    def take_report(self) -> StepReport | None:
        report, self._report = self._report, StepReport()
        return report if report.freed or report.claimed else None

    def _advance(self, running: _Running, results: LoadResults) -> bool:
        """True once the job has ended."""
        job, count = running.job, 0
        try:
            running.transfer = running.transfer or self._begin(running)
            if running.transfer is None or not running.transfer.done():
                return False
            count = running.transfer.wait()
            if isinstance(job, LoadJob) and count < len(job.blocks):
                self._warn(f"a load fell short: {running.transfer.reason}")
        except kvloft.Error as error:
            self._warn(f"a {'load' if isinstance(job, LoadJob) else 'store'} failed: {error}")
            if isinstance(error, kvloft.Unavailable | kvloft.LoadClaimed):
                self._report.unreachable = str(error)
            if isinstance(error, kvloft.LoadClaimed):
                self._claims[job.id] = error
        (self._report.claimed if job.id in self._claims else self._report.freed).add(job.id)
        if isinstance(job, LoadJob):
            results.finished.add(job.request_id)
            if count:
                results.missing_blocks.update(job.blocks[count:])
            else:
                results.failed.add(job.request_id)
        return True

    def _begin(self, running: _Running) -> kvloft.Transfer | None:
        """None while the link is coming up."""
        job, opened = running.job, self._link.get()
        if opened is None or opened.memory is None:
            if self._link.refused or time.monotonic() > running.attach_deadline:
                raise kvloft.Error("the worker is not attached to the daemon")
            return None
        if opened.reset_id != running.reset_id:
            raise kvloft.Cancelled("the cache was reset")
        if isinstance(job, LoadJob):
            return opened.cache.load(
                job.lease, opened.memory, job.blocks, job.start, event=running.event
            )
        return opened.cache.store(
            job.keys, opened.memory, job.blocks, job.start, event=running.event
        )

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_INTERVAL_S
            logger.warning("kvloft worker: %s", message)

    def close(self) -> None:
        self._link.close()
