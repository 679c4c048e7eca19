"""The scheduler's side: when to look a request up, load it and store it.

Runs on the scheduler's thread, and never waits for the daemon.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import kvloft
from kvloft.vllm import _versions
from kvloft.vllm._adapters import Adapter, Adapters
from kvloft.vllm._chunk_blocks import ChunkBlocks, CommittedState
from kvloft.vllm._events import Announcer
from kvloft.vllm._groups import EngineGroup
from kvloft.vllm._held_blocks import HeldBlocks
from kvloft.vllm._hints import Hints, read_hints
from kvloft.vllm._link import Link
from kvloft.vllm._messages import BlockIds, LoadJob, SetUp, StepPlan, StepReport, StoreJob
from kvloft.vllm._prefill_meter import PrefillMeter
from kvloft.vllm._queue import Queue, locally_held_chunks
from kvloft.vllm._request_keys import KeyScheme, can_be_keyed
from kvloft.vllm._settings import Settings
from kvloft.vllm._support import logger

# A request may wait for blocks for long, and then looks up again well before its lease ends.
_LEASE_S = 60.0
_LOOKUP_MAX_AGE_S = _LEASE_S / 2


@dataclass
class _Request:
    request: Any
    name: str  # For the daemon, which counts a request's tokens once.
    adapter: concurrent.futures.Future[Adapter | None] | None
    hints: Hints
    keys: list[bytes] = field(default_factory=list)
    asked_time: float | None = None  # Since when it waits for its keys or for this lookup.
    lookup: kvloft.Lookup | None = None
    lookup_start: int = 0
    offer: tuple[kvloft.Hit, int] | None = None  # The last hit offered, and from which token.
    # The request's count of preemptions when it last gave up or loaded. vLLM asks again after a
    # failed load, and would loop for ever if it got the same hit.
    settled_at: int = -1
    stored: int = 0  # How many leading chunks have been offered to the daemon.
    due_tokens: int = 0  # Before it has computed so many, there is nothing more to store.

    def drop_lookup(self) -> None:
        if self.lookup is not None:
            self.lookup.cancel()
        self.lookup = self.offer = self.asked_time = None

    def settle(self) -> None:
        self.drop_lookup()
        self.settled_at = self.request.num_preemptions


class SchedulerSide:
    def __init__(
        self,
        config: Any,
        settings: Settings,
        groups: list[EngineGroup],
        set_up: SetUp,
        pool: Any,
        announcer: Announcer | None = None,
    ) -> None:
        spec = set_up.spec
        self._settings = settings
        self._loads = config.kv_transfer_config.is_kv_consumer
        self._stores = config.kv_transfer_config.is_kv_producer
        self._chunk_tokens = spec.chunk_tokens
        self._is_plain = [group.window_chunks for group in spec.groups] == [0]
        self._ranks = len(set_up.layouts)
        self._pool = pool
        self._scheme = KeyScheme(config, spec.chunk_tokens)
        self._adapters = Adapters(config)
        self._chunk_blocks = ChunkBlocks(
            groups, spec, getattr(config.cache_config, "prefix_cache_retention_interval", None)
        )
        self._held = HeldBlocks(pool, self._ranks)
        self._requests: dict[str, _Request] = {}
        self._storing: dict[str, _Request] = {}  # Admitted, and with chunks yet to offer.
        self._local_tokens: dict[str, int] = {}  # Of the requests asked about in this step.
        self._steps_in_flight: int = config.max_concurrent_batches
        self._meter = PrefillMeter(self._steps_in_flight)
        speculation = config.speculative_config
        self._decode_tokens = 1 + (speculation.num_speculative_tokens if speculation else 0)
        self._queue = Queue(ahead_tokens=len(pool.blocks) * groups[0].block_tokens // 2)
        self._doubtful_steps = 0  # In these, a local hit may be of a load that fails.
        self._has_old_blocks = False  # From before a reset, which any request may hit.
        self._tables = _versions.BlockTables()
        self._refused_ranks: set[int] = set()
        self._engine_id = uuid.uuid4().hex
        self._names = itertools.count()
        # Weights that arrive while the engine runs are not those of the fingerprint.
        reset_id = self._engine_id if config.weight_transfer_config is not None else ""
        self._plan = StepPlan(reset_id, set_up)
        self._announcer = announcer
        on_open = announcer.watch if announcer else None
        self._link = Link("scheduler", settings, spec, reset_id, on_open=on_open)

    def wait_for_link(self) -> None:
        """At start-up, so that the engine's first request can hit."""
        self._link.wait_for_first_try()

    def add(self, request: Any) -> None:
        if self._has_old_blocks and self._pool.get_num_free_blocks() == len(self._pool.blocks) - 1:
            self._has_old_blocks = not self._pool.reset_prefix_cache()
        if can_be_keyed(request):
            adapter = request.lora_request and self._adapters.identify(request.lora_request)
            name, hints = str(next(self._names)), read_hints(request, self._settings.restore)
            self._requests[request.request_id] = _Request(request, name, adapter, hints)
            others_wait = self._queue.others(request.request_id) > 0
            self._meter.arrived(time.time() - request.arrival_time, others_wait)
            self._queue.add(request.request_id)

    def finish(self, request: Any) -> None:
        self._storing.pop(request.request_id, None)
        self._queue.leave(request.request_id)
        if state := self._requests.pop(request.request_id, None):
            state.drop_lookup()
            if state.adapter is not None:
                state.adapter.cancel()

    def _key(self, state: _Request) -> bool:
        """Brings the keys up to date. False if there are none yet, or the request is given up."""
        request, name = state.request, ""
        if state.adapter is not None:
            if not state.adapter.done():
                return False
            adapter = state.adapter.result()
            if adapter is None or not adapter.trusted:
                self.finish(request)
                return False
            name = adapter.name
        generated = self._settings.store_generated_tokens
        chunks = self._scheme.chunks(request.num_tokens if generated else request.num_prompt_tokens)
        if chunks > len(state.keys):
            try:
                self._scheme.extend(state.keys, request, name, chunks)
            except kvloft.InvalidArgument:  # A negative id stands for something that is no token.
                self.finish(request)
                return False
            if self._announcer is not None:
                self._announcer.describe(request, state.keys)
        return True

    def _cache(self) -> kvloft.Cache | None:
        opened = self._link.get()
        return opened.cache if opened and not self._refused_ranks else None

    def may_load(self, request: Any) -> bool:
        state = self._requests.get(request.request_id)
        return (
            self._loads
            and state is not None
            and state.hints.restore != "never"
            and state.settled_at != request.num_preemptions
            and not _versions.wants_no_hit(request)
        )

    def match(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens after the local hit can be loaded, or None until that is known."""
        self._local_tokens[request.request_id] = local_tokens
        self._queue.asked(request.request_id)
        if not self.may_load(request):
            return 0
        state = self._requests[request.request_id]
        state.offer = None
        try:
            hit = self._poll_lookup(state, local_tokens // self._chunk_tokens)
        except kvloft.Error as error:
            if isinstance(error, kvloft.Unavailable):
                self._link.mark_down(error)
            state.settle()
            return 0
        if hit is None:
            return None
        if hit.reach > hit.count:  # Prompts fork here. vLLM then keeps the state, and so do we.
            fork_tokens = max(_fork_tokens(request), hit.reach * self._chunk_tokens)
            request.shared_prefix_boundary = fork_tokens
        state.offer = hit, local_tokens
        return max(hit.count * self._chunk_tokens - local_tokens, 0)

    def _poll_lookup(self, state: _Request, start: int) -> kvloft.Hit | None:
        now = time.monotonic()
        # A window that lay before the lookup's start was not leased, so only a plain hit is reused.
        moved = start < state.lookup_start if self._is_plain else start != state.lookup_start
        if state.lookup and (moved or now - (state.asked_time or 0) > _LOOKUP_MAX_AGE_S):
            state.drop_lookup()
        state.asked_time = state.asked_time or now
        overdue = now - state.asked_time > self._settings.lookup_timeout_seconds
        cache = self._cache()
        if cache is None:
            raise kvloft.Error("the daemon is away")
        if state.lookup is None:
            if not self._key(state):
                if overdue:
                    raise kvloft.Error("the request has no keys")
                return None
            limit = self._limit(state)
            state.lookup = cache.lookup_async(
                state.keys,
                min(start, limit),
                limit=limit,
                readers=self._ranks,
                request_id=state.name,
                lease_seconds=_LEASE_S,
                prefill=self._prefill_cost(state),
            )
            state.lookup_start, state.asked_time, overdue = start, now, False
        if state.lookup.done():
            return state.lookup.wait()
        if overdue:
            raise kvloft.Unavailable("a lookup took longer than lookup_timeout_seconds")
        return None

    def _limit(self, state: _Request) -> int:
        """The engine must compute the last token, to sample from it."""
        return min(len(state.keys), int(state.request.num_tokens - 1) // self._chunk_tokens)

    def _prefill_cost(self, state: _Request) -> kvloft.PrefillCost | None:
        if state.hints.restore == "always":
            return None
        return self._meter.cost(self._queue.others(state.request.request_id))

    def _prefetch(self, request_id: str) -> int:
        """Returns for how many tokens it has asked."""
        state, cache = self._requests[request_id], self._cache()
        if cache is None or not self.may_load(state.request) or not self._key(state):
            return 0
        start, limit = 0, self._limit(state)
        if self._is_plain:
            start = locally_held_chunks(self._pool, state.request, self._chunk_tokens, limit)
        try:
            cache.prefetch(state.keys, start, limit=limit, prefill=self._prefill_cost(state))
        except kvloft.Error:  # The request's own lookup will meet it again.
            return 0
        return (limit - start) * self._chunk_tokens

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        state = self._requests.get(request.request_id)
        if state is None:
            return
        self._queue.leave(request.request_id)
        if external_tokens:
            self._plan_load(state, blocks.get_block_ids(), external_tokens)
        state.settle()
        if self._stores and state.hints.store:
            state.stored = state.due_tokens = 0
            self._storing[request.request_id] = state

    def _plan_load(self, state: _Request, tables: Any, external_tokens: int) -> None:
        assert state.offer is not None, "vLLM loads only what it was just offered"
        (hit, local_tokens), state.lookup = state.offer, None  # The job ends the lease.
        end_tokens = local_tokens + external_tokens
        blocks = self._chunk_blocks.to_load(tables, local_tokens, end_tokens)
        # vLLM may take less than it was offered, and windows and states fit one boundary only.
        fits = self._is_plain or end_tokens == hit.count * self._chunk_tokens
        self._plan.loads.append(
            LoadJob(
                self._held.hold(blocks, hit),
                state.request.request_id,
                hit.share() if fits else None,
                local_tokens // self._chunk_tokens,
                blocks,
            )
        )

    def plan_step(self, output: Any) -> StepPlan:
        self._leave_out_synchronous_loads(output)
        self._queue.prefetch_some(self._prefetch)
        block_state = self._tables.of_step(output, self._storing)
        if self._stores and not self._has_old_blocks and self._cache() is not None:
            scheduled = output.num_scheduled_tokens
            for request_id, state in list(self._storing.items()):
                if step_tokens := scheduled.get(request_id):
                    tokens = state.request.num_computed_tokens + step_tokens
                    if tokens >= state.due_tokens:
                        self._store_attention(state, tokens, block_state)
            for request_id, states in block_state.boundary_state_offloads.items():
                if request_id in self._requests:
                    self._store_states(self._requests[request_id], states)
        plan, self._plan = self._plan, StepPlan(self._plan.reset_id)
        self._meter.planned(output.total_num_scheduled_tokens > 0, self._prefills(output))
        return plan

    def _prefills(self, output: Any) -> list[tuple[int, int]]:
        """The position and the length of each piece of a prompt in the step."""
        scheduled = output.num_scheduled_tokens
        if output.total_num_scheduled_tokens <= len(scheduled) * self._decode_tokens:
            return []
        return [
            (
                state.request.num_computed_tokens if (state := self._requests.get(name)) else 0,
                tokens,
            )
            for name, tokens in scheduled.items()
            if tokens > self._decode_tokens
        ]

    def _leave_out_synchronous_loads(self, output: Any) -> None:
        """Such a load, by another connector, may yet turn out to have failed."""
        asked, self._local_tokens = self._local_tokens, {}
        requests = [self._requests[name].request for name in asked if name in self._requests]
        if getattr(output, "has_sync_kv_loads", True) and any(  # The field is there from 0.29.
            request.request_id in output.num_scheduled_tokens
            and request.num_computed_tokens > asked[request.request_id]
            for request in requests
        ):
            self._doubtful_steps = self._steps_in_flight
        if self._doubtful_steps:
            self._doubtful_steps -= 1
            for request in requests:  # vLLM lets others hit such blocks at once.
                if request.num_computed_tokens:
                    self.finish(request)

    def _store_attention(self, state: _Request, computed_tokens: int, block_state: Any) -> None:
        """Offers the chunks that are full after this step.

        Those of a hit go along: the daemon skips what it holds, and keeps it warm.
        """
        if not self._key(state):
            return
        request = state.request
        chunks = range(state.stored, min(computed_tokens // self._chunk_tokens, len(state.keys)))
        if chunks:
            blocks = self._chunk_blocks.to_store(
                block_state.get_block_ids(request.request_id),
                chunks,
                self._scheme.chunks(request.num_prompt_tokens),
                _fork_tokens(request),
            )
            self._plan_store(state, chunks, blocks)
            state.stored = chunks.stop
        state.due_tokens = (state.stored + 1) * self._chunk_tokens
        if state.stored == len(state.keys) and not self._settings.store_generated_tokens:
            del self._storing[request.request_id]

    def _store_states(self, state: _Request, states: list[CommittedState]) -> None:
        if state.hints.store and self._key(state):
            by_chunk = self._chunk_blocks.states_to_store(states, len(state.keys))
            for chunk, blocks in by_chunk.items():
                self._plan_store(state, range(chunk, chunk + 1), blocks)

    def _plan_store(self, state: _Request, chunks: range, blocks: BlockIds) -> None:
        job_id = self._held.hold(blocks)
        store_id = f"{self._engine_id} {job_id}"
        keys, keep_seconds = state.keys[: chunks.stop], state.hints.keep_seconds
        self._plan.stores.append(
            StoreJob(job_id, store_id, keys, chunks.start, blocks, keep_seconds)
        )

    def take_report(self, report: StepReport) -> None:
        if report.unreachable:
            self._link.mark_down(report.unreachable)
        for rank, refused in report.refused.items():
            (self._refused_ranks.add if refused else self._refused_ranks.discard)(rank)
        self._held.take_report(report)
        if report.answered and self._announcer is not None:
            self._announcer.expect()

    def end_step(self) -> list[Any]:
        """Returns the KV events to publish."""
        self._meter.ended()
        return self._announcer.take() if self._announcer else []

    @property
    def busy(self) -> bool:
        """Whether an idle engine should keep stepping."""
        if self._announcer is not None and self._announcer.pending:
            return True
        return self._plan.set_up is not None or self._held.awaits_answers

    @property
    def frees_blocks_soon(self) -> bool:
        return self._held.frees_soon

    def reset(self) -> None:
        """Moves to a namespace of this engine's own: other replicas may keep the old weights."""
        for state in list(self._requests.values()):
            state.drop_lookup()
        self._has_old_blocks = self._held.last_reset_failed
        if self._has_old_blocks:
            self._pool.evict_blocks({block.block_id for block in self._pool.blocks})
            logger.warning(
                "kvloft: requests still hold KV from before the reset, so nothing is stored until "
                "the engine is idle or a reset succeeds"
            )
        self._plan.reset_id = uuid.uuid4().hex
        self._link.move_to(self._plan.reset_id)

    def close(self) -> None:
        self._link.close()
        self._adapters.close()
        if self._announcer is not None:
            self._announcer.close()


def _fork_tokens(request: Any) -> int:
    """Where the request is known to part from an earlier one, or 0."""
    return getattr(request, "shared_prefix_boundary", 0)
