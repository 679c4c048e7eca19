"""A rank's side: runs the scheduler's jobs, and reports how they ended.

Runs on the model's thread, and during a step never waits for the daemon or the GPU.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import kvloft
from kvloft.vllm._link import Link
from kvloft.vllm._messages import LoadJob, RankMemory, SetUp, StepPlan, StepReport, StoreJob
from kvloft.vllm._settings import Settings
from kvloft.vllm._support import logger
from kvloft.vllm._versions import FAILS_WHOLE_LOADS

# The scheduler may find a new daemon, or move to a new namespace, just before the rank does.
_ATTACH_WAIT_S = 2.0
_WARNING_INTERVAL_S = 10.0


class _DeviceEvent:
    """Fires when the device has done the work queued so far."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._runtime = torch.get_device_module(device)
        self._event = self._runtime.Event()
        self._event.record(self._runtime.current_stream(device))

    def query(self) -> bool:
        # On the client's thread, which would otherwise get a context on the first GPU.
        self._runtime.set_device(self._device)
        return bool(self._event.query())


@dataclass
class _Running:
    job: LoadJob | StoreJob
    reset_id: str
    event: _DeviceEvent | None
    attach_deadline: float
    transfer: kvloft.Transfer | None = None
    cancelled: bool = False


@dataclass
class LoadResults:
    finished: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    """vLLM frees these requests' blocks, and starts them again in others."""
    missing_blocks: set[int] = field(default_factory=set)
    """vLLM keeps what precedes these, and recomputes into them."""


class WorkerSide:
    _link: Link | None = None  # From the scheduler's first plan on.
    _set_up: SetUp

    def __init__(self, settings: Settings, memory: RankMemory, tensors: list[Any]) -> None:
        self._settings = settings
        self._rank = memory.rank
        self._tensors = tensors
        self._running: list[_Running] = []
        self._claims: dict[int, kvloft.LoadClaimed] = {}
        self._report: StepReport | None = StepReport(memories=[memory])
        self._refused = False
        self._quiet_until = 0.0

    def start(self, plan: StepPlan, jobs: Sequence[LoadJob | StoreJob]) -> None:
        """Each job begins once the GPU has done all the work queued so far."""
        if self._link is None:
            if plan.set_up is None:
                return
            self._link = self._attach(plan.set_up, plan.reset_id)
        self._link.move_to(plan.reset_id)
        if jobs:
            event, deadline = self._record_event(), time.monotonic() + _ATTACH_WAIT_S
            self._running += [_Running(job, plan.reset_id, event, deadline) for job in jobs]

    def _attach(self, set_up: SetUp, reset_id: str) -> Link:
        self._set_up = set_up
        rank = self._rank, len(set_up.layouts)
        return Link("worker", self._settings, set_up.spec, reset_id, rank, self._register)

    def _register(self, cache: kvloft.Cache) -> kvloft.Memory:
        # A pipeline stage may have no KV, and still takes part in every job.
        tensors = self._tensors or [kvloft.SharedMemory(4096)]
        layouts = self._set_up.layouts[self._rank]
        memory = cache.register(tensors, layouts, copy_path=self._settings.copy_path)
        reason = memory.copy_path_reason and f", because {memory.copy_path_reason}"
        logger.info("kvloft worker: the copy path is %s%s", memory.copy_path, reason)
        return memory

    def _record_event(self) -> _DeviceEvent | None:
        if not self._tensors or self._tensors[0].device.type == "cpu":
            return None
        return _DeviceEvent(self._tensors[0].device)

    def poll(self) -> LoadResults:
        results = LoadResults()
        if self._running:
            self._running = [each for each in self._running if not self._advance(each, results)]
        for job_id, claim in list(self._claims.items()):
            if claim.blocks_free():
                del self._claims[job_id]
                self._next_report().freed.append(job_id)
        return results

    def take_report(self) -> StepReport | None:
        if self._link is not None and self._link.refused != self._refused:
            self._refused = not self._refused
            self._next_report().refused[self._rank] = self._refused
        report, self._report = self._report, None
        return report

    def _next_report(self) -> StepReport:
        self._report = self._report or StepReport()
        return self._report

    def _advance(self, running: _Running, results: LoadResults) -> bool:
        """True once the job has ended."""
        job, count = running.job, 0
        try:
            running.transfer = running.transfer or self._begin(running)
            if running.transfer is None or not running.transfer.done():
                return False
            count = running.transfer.wait()
            if isinstance(job, LoadJob) and running.transfer.reason:
                self._warn(f"a load fell short: {running.transfer.reason}")
        except kvloft.Error as error:
            self._warn(f"a {'load' if isinstance(job, LoadJob) else 'store'} failed: {error}")
            if isinstance(error, kvloft.Unavailable | kvloft.LoadClaimed):
                self._next_report().unreachable = str(error)
            if isinstance(error, kvloft.LoadClaimed):
                self._claims[job.id] = error
        self._next_report().answered.append(job.id)
        if job.id not in self._claims:
            self._next_report().freed.append(job.id)
        if isinstance(job, LoadJob):
            self._note_load(job, 0 if running.cancelled else count, results)
        return True

    def _note_load(self, job: LoadJob, count: int, results: LoadResults) -> None:
        results.finished.add(job.request_id)
        if count == 0 and FAILS_WHOLE_LOADS:
            results.failed.add(job.request_id)
        else:  # Only a model with one group gets part of a load.
            if count == 0:
                self._next_report().failed.append(job.request_id)
            arrived = count * self._set_up.layouts[self._rank][0].blocks_per_chunk
            results.missing_blocks.update(b for b in job.blocks[0][arrived:] if b is not None)

    def _begin(self, running: _Running) -> kvloft.Transfer | None:
        """None while the link is coming up."""
        assert self._link is not None
        job, opened = running.job, self._link.get()
        if running.cancelled:
            raise kvloft.Cancelled("the engine went to sleep")
        if opened is None or opened.memory is None:
            if self._link.refused or time.monotonic() > running.attach_deadline:
                raise kvloft.Error("the rank is not attached to the daemon")
            return None
        if opened.reset_id != running.reset_id:
            raise kvloft.Cancelled("the cache was reset")
        if isinstance(job, StoreJob):
            return opened.cache.store(
                job.keys,
                opened.memory,
                job.blocks,
                job.start,
                event=running.event,
                slices=len(self._set_up.layouts),
                store_id=job.store_id,
                keep_seconds=job.keep_seconds,
            )
        if job.lease is None:
            raise kvloft.Cancelled("vLLM took only a part of the hit")
        return opened.cache.load(
            job.lease, opened.memory, job.blocks, job.start, event=running.event
        )

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_INTERVAL_S
            logger.warning("kvloft worker: %s", message)

    def sleep(self) -> None:
        """Lets go of the memory, which vLLM is about to free. Every job fails."""
        for running in self._running:
            running.cancelled = True
            if running.transfer is not None:
                running.transfer.cancel()
        if self._link is not None:
            self._link.suspend()

    def wake(self) -> None:
        if self._link is not None:
            self._link.resume()

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
