"""The scheduler's side: which blocks to load and store, and holding them meanwhile.

Runs on the scheduler's thread, and never waits for the daemon.
"""

from __future__ import annotations

import itertools
import time
import uuid
from dataclasses import dataclass
from typing import Any

import kvloft
from kvloft._keys import MAX_KEYS
from kvloft.vllm._link import Link
from kvloft.vllm._messages import LoadJob, NamespaceSpec, StepPlan, StepReport, StoreJob
from kvloft.vllm._settings import Settings

# A request may wait for blocks for long, and then looks up again well before its lease ends.
_LEASE_S = 60.0
_LOOKUP_MAX_AGE_S = _LEASE_S / 2


@dataclass
class _Request:
    request: Any
    keys: list[bytes]
    name: str  # For the daemon, which counts a request's tokens once.
    lookup: kvloft.Lookup | None = None
    lookup_start: int = 0
    lookup_time: float = 0
    offer: tuple[kvloft.Hit, int] | None = None  # The last hit offered, and from which block.
    # The request's count of preemptions when it last gave up or loaded. vLLM asks again after a
    # failed load, and would loop for ever if it got the same hit.
    settled_at: int = -1
    stored: int = 0  # How many leading blocks have been offered to the daemon.

    def drop_lookup(self) -> None:
        if self.lookup is not None:
            self.lookup.cancel()
        self.lookup = self.offer = None

    def settle(self) -> None:
        self.drop_lookup()
        self.settled_at = self.request.num_preemptions


@dataclass
class _Job:
    blocks: list[Any]  # Referenced by us, whatever becomes of their request.
    hit: kvloft.Hit | None
    claimed: bool = False


def _can_be_keyed(request: Any) -> bool:
    """Whether the request's KV follows from its token ids and its salt alone."""
    return (
        request.prompt_token_ids is not None
        and request.prompt_embeds is None
        and request.lora_request is None
        and not request.mm_features
        and not request.resumable  # Its prompt changes.
    )


class SchedulerSide:
    def __init__(
        self, settings: Settings, spec: NamespaceSpec, block_pool: Any, loads: bool, stores: bool
    ) -> None:
        self._settings = settings
        self._block_tokens = spec.chunk_tokens
        self._pool = block_pool
        self._loads, self._stores = loads, stores
        self._link = Link("scheduler", settings, spec)
        self._requests: dict[str, _Request] = {}
        self._jobs: dict[int, _Job] = {}
        self._ids = itertools.count()
        self._plan = StepPlan(reset_id="")

    def add(self, request: Any) -> None:
        if not _can_be_keyed(request):
            return
        tokens = request.prompt_token_ids[: MAX_KEYS * self._block_tokens]
        try:
            keys = kvloft.chain_keys(tokens, self._block_tokens, request.cache_salt or "")
        except kvloft.InvalidArgument:
            return  # A negative id stands for something that is no token.
        if keys:
            self._requests[request.request_id] = _Request(request, keys, str(next(self._ids)))

    def finish(self, request: Any) -> None:
        if state := self._requests.pop(request.request_id, None):
            state.drop_lookup()

    def may_load(self, request: Any) -> bool:
        state = self._requests.get(request.request_id)
        return (
            self._loads
            and state is not None
            and state.settled_at != request.num_preemptions
            and not request.skip_reading_external_kv  # It needs logprobs of its prompt.
        )

    def match(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens after the local hit can be loaded, or None until that is known."""
        if not self.may_load(request):
            return 0
        state = self._requests[request.request_id]
        state.offer = None
        local = local_tokens // self._block_tokens
        # The engine must compute the last token, to sample from it.
        limit = min(len(state.keys), (request.num_tokens - 1) // self._block_tokens)
        if local >= limit:
            return 0
        try:
            hit = self._poll_lookup(state, local, limit)
        except kvloft.Error as error:
            if isinstance(error, kvloft.Unavailable):
                self._link.mark_down(error)
            state.settle()
            return 0
        if hit is None:
            return None
        state.offer = hit, local
        return max(hit.count - local, 0) * self._block_tokens

    def _poll_lookup(self, state: _Request, local: int, limit: int) -> kvloft.Hit | None:
        now = time.monotonic()
        if local < state.lookup_start or now - state.lookup_time > _LOOKUP_MAX_AGE_S:
            state.drop_lookup()
        opened = self._link.get()
        if opened is None:
            raise kvloft.Error("the daemon is away")
        if state.lookup is None:
            state.lookup = opened.cache.lookup_async(
                state.keys, local, limit=limit, request_id=state.name, lease_seconds=_LEASE_S
            )
            state.lookup_start, state.lookup_time = local, now
        if state.lookup.done():
            return state.lookup.wait()
        if now - state.lookup_time > self._settings.lookup_timeout_seconds:
            raise kvloft.Unavailable("a lookup took longer than lookup_timeout_seconds")
        return None

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        state = self._requests.get(request.request_id)
        if state is None:
            return
        if external_tokens:
            assert state.offer is not None, "vLLM loads only what it was just offered"
            (hit, start), state.lookup = state.offer, None  # The job ends the lease.
            end = start + -(-external_tokens // self._block_tokens)
            ids = blocks.get_block_ids()[0][start:end]
            job = LoadJob(self._hold(ids, hit), request.request_id, hit.share(), start, ids)
            self._plan.loads.append(job)
        state.settle()

    def plan_step(self, output: Any) -> StepPlan:
        if self._stores and self._link.get() is not None:
            for request_id, tokens in output.num_scheduled_tokens.items():
                if state := self._requests.get(request_id):
                    self._plan_store(state, tokens, output.kv_connector_block_state)
        plan, self._plan = self._plan, StepPlan(self._plan.reset_id)
        return plan

    def _plan_store(self, state: _Request, step_tokens: int, block_state: Any) -> None:
        """Offers the prompt's blocks that are full after this step.

        Those of a hit go along: the daemon skips what it holds, and keeps it warm.
        """
        tokens = state.request.num_computed_tokens + step_tokens
        end = min(tokens // self._block_tokens, len(state.keys))
        if end > state.stored:
            ids = block_state.get_block_ids(state.request.request_id)[0][state.stored : end]
            self._plan.stores.append(StoreJob(self._hold(ids), state.keys[:end], state.stored, ids))
            state.stored = end

    def _hold(self, block_ids: list[int], hit: kvloft.Hit | None = None) -> int:
        job_id = next(self._ids)
        self._jobs[job_id] = _Job([self._pool.blocks[block] for block in block_ids], hit)
        self._pool.touch(self._jobs[job_id].blocks)
        return job_id

    def take_report(self, report: StepReport) -> None:
        if report.unreachable:
            self._link.mark_down(report.unreachable)
        for job_id in report.claimed:
            self._jobs[job_id].claimed = True
        for job_id in sorted(report.freed, reverse=True):  # Tails first, to be evicted first.
            job = self._jobs.pop(job_id)
            self._pool.free_blocks(reversed(job.blocks))
            if job.hit is not None:
                job.hit.release(wait=False)

    @property
    def busy(self) -> bool:
        """Whether an idle engine should keep stepping. A frozen daemon may stay so for hours."""
        return any(not job.claimed for job in self._jobs.values())

    def reset(self) -> None:
        """Moves to a namespace of this engine's own: other replicas may keep the old weights."""
        for request_id, state in list(self._requests.items()):
            state.drop_lookup()
            state.stored = 0
            if state.request.num_computed_tokens:  # Its KV is from before the reset.
                del self._requests[request_id]
        # vLLM refuses to empty its own cache while a block is referenced, as by one of our stores.
        # What it kept would be hit, and then stored in the new namespace.
        self._pool.evict_blocks({block.block_id for block in self._pool.blocks})
        self._plan.reset_id = uuid.uuid4().hex
        self._link.move_to(self._plan.reset_id)

    def close(self) -> None:
        self._link.close()
