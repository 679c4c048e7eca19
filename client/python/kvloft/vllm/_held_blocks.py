"""Our own references on the blocks of each job, whatever becomes of their request."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass
from typing import Any

import kvloft
from kvloft.vllm._messages import BlockIds, StepReport

# A store that takes longer is not worth keeping running requests waiting for its blocks.
_PROMPT_STORE_S = 0.25


@dataclass
class _Job:
    blocks: list[Any]
    hit: kvloft.Hit | None
    began: float
    unanswered_ranks: int
    holding_ranks: int


class HeldBlocks:
    def __init__(self, pool: Any, ranks: int) -> None:
        self._pool = pool
        self._ranks = ranks
        self._jobs: dict[int, _Job] = {}
        self._ids = itertools.count()
        self.last_reset_failed = False
        # vLLM refuses to reset its cache while any block is referenced, and raises if the reset was
        # to preempt running requests. It has no hook that comes before that check.
        self._reset_pool, pool.reset_prefix_cache = pool.reset_prefix_cache, self._reset_around

    def hold(self, blocks: BlockIds, hit: kvloft.Hit | None = None) -> int:
        """Returns the new job's id. The job ends the hit's lease."""
        job_id = next(self._ids)
        held = [self._pool.blocks[block] for ids in blocks for block in ids if block is not None]
        self._pool.touch(held)
        self._jobs[job_id] = _Job(held, hit, time.monotonic(), self._ranks, self._ranks)
        return job_id

    def take_report(self, report: StepReport) -> None:
        for job_id in report.answered:
            self._jobs[job_id].unanswered_ranks -= 1
        for job_id in sorted(report.freed, reverse=True):  # Tails first, to be evicted first.
            job = self._jobs[job_id]
            job.holding_ranks -= 1
            if not job.holding_ranks:
                del self._jobs[job_id]
                self._pool.free_blocks(reversed(job.blocks))
                if job.hit is not None:
                    job.hit.release(wait=False)

    @property
    def awaits_answers(self) -> bool:
        """Not true of blocks that a frozen daemon has claimed, since that may last for hours."""
        return any(job.unanswered_ranks for job in self._jobs.values())

    @property
    def frees_soon(self) -> bool:
        """Whether a store that has just begun is all that keeps some block from being reused."""
        since = time.monotonic() - _PROMPT_STORE_S
        stores = (job for job in self._jobs.values() if job.hit is None and job.began > since)
        return any(block.ref_cnt == 1 for job in stores for block in job.blocks)

    def _reset_around(self) -> bool:
        """Nothing is allocated meanwhile, so the blocks keep their bytes and lose their hashes."""
        held = [block for job in self._jobs.values() for block in job.blocks]
        self._pool.free_blocks(held)
        try:
            self.last_reset_failed = not self._reset_pool()
            return not self.last_reset_failed
        finally:
            self._pool.touch(held)
