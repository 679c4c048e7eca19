"""Keeps enough spare blocks at the front of vLLM's free queue, on the scheduler's thread.

The margin covers the next steps, and the prompts that vLLM is about to admit. Whenever it runs low,
the least valuable held chunks are offered, and their blocks then join it. Its chunks are both on
the GPU and in the pool, so it is no larger than it must be.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvloft.vllm import _free_queue
from kvloft.vllm._block_headroom import blocks_for_prefills
from kvloft.vllm._engine import Engine
from kvloft.vllm._groups import EngineGroup, Need
from kvloft.vllm._held_chunks import HeldChunks
from kvloft.vllm._offers import Offers

# The most of vLLM's blocks that each part of the margin may take.
_STEPS_SHARE = 1 / 8
_LATE_SHARE = 1 / 8
_PROMPTS_SHARE = 1 / 4  # The first prompt counts whole, however long it is.
_BATCH_SHARE = 1 / 64
# The margin is counted by a walk over its blocks, so the prompts' and the late part
# have this bound too.
_MAX_PART_BLOCKS = 16384
# After offers have come too late, the margin grows by as many blocks. It then shrinks by this
# factor with each request.
_LATE_DECAY = 31 / 32


class _Prompt(NamedTuple):
    new_blocks: int
    hit_spare_blocks: int
    """Its hit in vLLM's cache may take this many blocks out of the margin."""
    last_held_key: bytes


class Margin:
    def __init__(
        self,
        engine: Engine,
        groups: Sequence[EngineGroup],
        chunk_tokens: int,
        offers: Offers,
        steps_in_flight: int,
        idle_wait_s: float,
    ) -> None:
        """A request waits for offers for one forward pass, or else for `idle_wait_s`."""
        self._engine = engine
        self._pool = engine.pool
        self._chunk_tokens = chunk_tokens
        self._offers = offers
        self._steps_in_flight = steps_in_flight
        self._idle_wait_s = idle_wait_s
        dense = [group for group in groups if group.need is Need.EVERYTHING]
        # Without the window or state at its end, the rest of a run is of no use on the GPU.
        self._evicts_whole_runs = len(dense) < len(groups)
        self._dense_blocks_per_token = sum(1 / group.block_tokens for group in dense)
        self._blocks_per_token = sum(1 / manager.block_size for manager in engine.block_managers)
        self._step_blocks = int(engine.max_step_tokens * self._blocks_per_token) + 1
        self._all_blocks = len(self._pool.blocks)
        steps_blocks = (steps_in_flight + 1) * self._step_blocks
        self._least_blocks = int(min(steps_blocks, self._all_blocks * _STEPS_SHARE))
        # Offers are made in batches, so that few steps have any.
        self._batch_blocks = int(min(self._step_blocks, self._all_blocks * _BATCH_SHARE)) + 1
        self._late_blocks = 0.0
        self._spare_blocks = 0.0  # An estimate of how many are at the front.
        self._blocks_until_count = 0.0
        # What the running requests may need before a cancel takes effect.
        self._reserved_blocks = 0
        self._wanted_blocks = 0  # What the last step's prompts will take.
        self._passes = 0
        self._prompts: dict[str, _Prompt] = {}  # Those that vLLM has asked about in this step.
        self._expected: set[str] = set()  # Those that it asked about in the last one.
        self._held_up: dict[str, tuple[int, float]] = {}  # Since which pass, and since when.
        self._gives_way = False
        self.is_short = False
        """Whether vLLM may reuse a request's blocks as soon as it ends, too soon for an offer."""

    def expect(
        self, held: HeldChunks, request: Any, keys: Sequence[bytes], hit_tokens: int
    ) -> None:
        """Call it whenever vLLM asks about a request. Its own cache has `hit_tokens`."""
        matching = held.matching(keys)
        other_tokens = max(hit_tokens - matching * self._chunk_tokens, 0)
        prompt = self._prompts[request.request_id] = _Prompt(
            blocks_for_prefills(self._engine, (), request, hit_tokens),
            int(other_tokens * self._dense_blocks_per_token),
            keys[matching - 1] if matching else b"",
        )
        # A cancel takes a step or two, so it cannot wait for the request's lookup.
        if self._engine.running and self._is_blocked(prompt):
            self._gives_way = True

    def admits(self, held: HeldChunks, request_id: str, load_tokens: int) -> bool:
        """Returns False if the request should wait a moment, so that it overwrites nothing held."""
        prompt = self._prompts[request_id]
        fits = prompt.new_blocks <= self._pool.get_num_free_blocks()
        if self._is_blocked(prompt):
            self._gives_way |= self._has_waited(request_id)
            # A load takes its blocks at once, and would leave the running requests too few.
            return fits and not load_tokens
        if not fits:
            return True  # vLLM will make it wait for running requests.
        blocks = prompt.new_blocks
        if self._engine.running:  # The wait is then a whole step, so only the first step's count.
            blocks = min(
                blocks, int(load_tokens * self._dense_blocks_per_token) + self._step_blocks
            )
        blocks += prompt.hit_spare_blocks
        if self._spare_blocks < blocks:
            self._spare_blocks = _free_queue.count_spare(self._pool, held, blocks)
        if self._spare_blocks < min(blocks, self._pool.get_num_free_blocks()):
            is_helped = self._offers.evicted_blocks or request_id not in self._expected
            if is_helped and not self._has_waited(request_id):
                return False
            self._came_late(blocks)
        self._spare_blocks -= blocks
        return True

    def _came_late(self, blocks: int) -> None:
        most = min(self._all_blocks * _LATE_SHARE, _MAX_PART_BLOCKS)
        self._late_blocks = max(self._late_blocks, min(blocks, most))

    def _is_blocked(self, prompt: _Prompt) -> bool:
        """Whether only the offers keep the prompt from fitting beside the running requests."""
        if not self._offers:
            return False
        free, pinned = self._pool.get_num_free_blocks(), self._offers.count_pinned()
        return bool(pinned and free - self._reserved_blocks < prompt.new_blocks <= free + pinned)

    def _has_waited(self, request_id: str) -> bool:
        now = time.monotonic()
        passes, since = self._held_up.setdefault(request_id, (self._passes, now))
        return self._passes > passes or now - since > self._idle_wait_s

    def admitted(self, request_id: str) -> None:
        self.forget(request_id)
        self._late_blocks *= _LATE_DECAY
        self._blocks_until_count = 0

    def forget(self, request_id: str) -> None:
        self._prompts.pop(request_id, None)
        self._held_up.pop(request_id, None)
        self._offers.recount()

    def take_back(self, held: HeldChunks, blocks: list[int]) -> None:
        """Takes blocks that have left the record, and that no offer pins."""
        if blocks:
            limit = max(int(self._spare_blocks), self._least_blocks) + self._batch_blocks
            self._spare_blocks = _free_queue.evict_next(self._pool, held, blocks, limit)

    def plan_step(self, held: HeldChunks, step_tokens: int, can_offer: bool) -> None:
        self._offers.recount()
        prompts, wanted_blocks = self._next_prompts()
        has_new_prompts, self._wanted_blocks = wanted_blocks > self._wanted_blocks, wanted_blocks
        gives_way, self._gives_way = self._gives_way, False
        self._passes += step_tokens > 0
        step_blocks = step_tokens * self._blocks_per_token
        self._spare_blocks -= step_blocks
        self._blocks_until_count -= step_blocks
        self._reserved_blocks = int((self._steps_in_flight + 1) * step_blocks)
        self._reserved_blocks += len(self._engine.running) * len(self._engine.block_managers)
        free, coming = self._pool.get_num_free_blocks(), self._offers.evicted_blocks
        target = self._least_blocks + int(self._late_blocks) + wanted_blocks
        # Beside running requests, a prompt's offers must pin other blocks than it needs itself.
        prompts_blocks = wanted_blocks * (2 if self._engine.running else 1)
        self.is_short = free + coming < self._least_blocks + prompts_blocks + self._reserved_blocks
        if gives_way or free < self._reserved_blocks:
            self._offers.give_way()
            return
        is_due = self._blocks_until_count <= 0 or has_new_prompts
        can_offer = can_offer and not (self._offers.are_being_cancelled or self._offers.is_full)
        if is_due and can_offer and held:
            self._refill(held, target - coming, prompts)

    def _next_prompts(self) -> tuple[list[_Prompt], int]:
        """The prompts to make room for, and how many blocks they will take."""
        asked, self._prompts = self._prompts, {}
        self._expected = set(asked)
        prompts: list[_Prompt] = []
        blocks, most = 0, min(self._all_blocks * _PROMPTS_SHARE, _MAX_PART_BLOCKS)
        for prompt in asked.values():
            size = prompt.new_blocks + prompt.hit_spare_blocks
            if prompts and blocks + size > most:
                break
            prompts.append(prompt)
            blocks += size
        return prompts, blocks

    def pinnable_blocks(self, prompts: Sequence[_Prompt] = ()) -> int:
        """How many free blocks offers may pin without being in a request's way."""
        free: int = self._pool.get_num_free_blocks()
        blocks = free - 2 * self._reserved_blocks  # The next steps will use up one reserve.
        if self._engine.running and prompts:
            fits = prompts[0].new_blocks <= free + self._offers.count_pinned()
            blocks -= prompts[0].new_blocks if fits else 0
        return blocks

    def _refill(self, held: HeldChunks, target: int, prompts: list[_Prompt]) -> None:
        full = max(target + self._batch_blocks, 0)
        spare = self._spare_blocks = _free_queue.count_spare(self._pool, held, full)
        self._blocks_until_count = max(spare - target, self._batch_blocks / 2)
        free, room = self._pool.get_num_free_blocks(), self.pinnable_blocks(prompts)
        if free and not spare:
            self._came_late(self._offers.evicted_blocks)
        if spare >= min(target + self._batch_blocks // 2, free) or room <= 0:
            return
        self._spare_blocks = spare = _free_queue.pass_over_held(self._pool, held, full)
        self._blocks_until_count = self._batch_blocks
        count = min(min(full, free) - spare, room)
        most = room if self._evicts_whole_runs else count
        blocks: list[int] = []
        for evicted in held.evict(count, most, [prompt.last_held_key for prompt in prompts]):
            self._offers.start(evicted.chunks, are_evicted=True)
            blocks += evicted.blocks
            if self._offers.is_full:
                self._blocks_until_count = 0  # The rest follows as soon as there is room.
                break
        self.take_back(held, [each for each in blocks if not self._pool.blocks[each].ref_cnt])
