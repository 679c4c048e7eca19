"""Decides, on the scheduler's thread, which chunks of the running requests to store and when."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kvloft.vllm._chunk_blocks import BlockTables, ChunkBlocks, CommittedState
from kvloft.vllm._engine import Engine, fork_tokens
from kvloft.vllm._holds import Holds
from kvloft.vllm._jobs import Jobs
from kvloft.vllm._requests import Requests, TrackedRequest
from kvloft.vllm._tails import tail_at


@dataclass
class _Progress:
    tracked: TrackedRequest
    stored: int = 0  # How many leading chunks have been sent to the daemon.
    hit_chunks: int = 0  # How many leading chunks the request had when it first ran.
    due_tokens: int = 0  # There is nothing more to store until this many tokens are computed.


class Stores:
    def __init__(
        self,
        engine: Engine,
        requests: Requests,
        jobs: Jobs,
        chunk_blocks: ChunkBlocks,
        stores_answers: bool,
        holds: Holds | None,
    ) -> None:
        self._engine = engine
        self._requests = requests
        self._jobs = jobs
        self._holds = holds
        self._chunk_blocks = chunk_blocks
        self._chunk_tokens = chunk_blocks.chunk_tokens
        self._stores_answers = stores_answers
        # The admitted requests that still have chunks to store.
        self._storing: dict[str, _Progress] = {}
        # The computed tokens and the blocks of each request whose prefill the last step left
        # unfinished.
        self._unfinished: dict[str, tuple[int, BlockTables]] = {}

    def admit(self, tracked: TrackedRequest) -> None:
        if tracked.hints.store:
            self._storing[tracked.id] = _Progress(tracked)

    def forget(self, request_id: str) -> None:
        self._storing.pop(request_id, None)
        self._unfinished.pop(request_id, None)

    def skip_step(self) -> None:
        self._unfinished.clear()

    def plan_step(
        self, scheduled: Mapping[str, int], states: Mapping[str, list[CommittedState]]
    ) -> None:
        """`scheduled` has each request's tokens in the step."""
        self._unfinished.clear()
        for request_id, progress in list(self._storing.items()):
            if step_tokens := scheduled.get(request_id):
                tokens = progress.tracked.request.num_computed_tokens + step_tokens
                if tokens >= progress.due_tokens and self._may_store(progress.tracked):
                    self._store_attention(progress, tokens)
        for request_id, committed in states.items():
            tracked = self._requests.get(request_id)
            if tracked is not None and tracked.hints.store and self._may_store(tracked):
                self._store_states(tracked, committed)

    def _may_store(self, tracked: TrackedRequest) -> bool:
        has_keys = tracked.id in self._requests and self._requests.update_keys(tracked)
        return has_keys and tracked.media.may_store

    def _store_attention(self, progress: _Progress, computed_tokens: int) -> None:
        """Stores the chunks that are full after this step.

        The chunks of a hit are included. The daemon skips those that it holds, and marks them as
        used.
        """
        tracked, request = progress.tracked, progress.tracked.request
        if not progress.due_tokens:
            progress.hit_chunks = request.num_computed_tokens // self._chunk_tokens
        full = min(computed_tokens // self._chunk_tokens, len(tracked.keys))
        if chunks := range(progress.stored, full):
            tables = self._engine.block_tables(request)
            prompt_chunks = self._requests.scheme.chunks(request.num_prompt_tokens)
            blocks = self._chunk_blocks.to_store(
                tables, chunks, prompt_chunks, progress.hit_chunks, fork_tokens(request)
            )
            keys = tracked.keys[:full]
            if self._holds is not None:
                self._holds.store(tracked, keys, chunks.start, blocks)
            else:
                self._jobs.store(keys, chunks.start, blocks, tracked.hints.keep_seconds)
            progress.stored = full
            if full < prompt_chunks:
                self._unfinished[tracked.id] = computed_tokens, tables
        progress.due_tokens = (progress.stored + 1) * self._chunk_tokens
        if progress.stored == len(tracked.keys) and not self._stores_answers:
            del self._storing[tracked.id]

    def _store_states(self, tracked: TrackedRequest, states: list[CommittedState]) -> None:
        unit, size = self._engine.match_unit_tokens, self._chunk_tokens
        for tokens in sorted({boundary for _, _, boundary in states}):
            blocks = {group: block for group, block, boundary in states if boundary == tokens}
            end, rest = divmod(tokens, size)
            if not rest and 0 < end <= len(tracked.keys):
                keys, ids = tracked.keys[:end], self._chunk_blocks.states_to_store(blocks)
            elif unit and (tail := tail_at(tracked.tail_keys, unit, size, tokens)):
                tables = self._engine.block_tables(tracked.request)
                keys = tail.chain(tracked.keys)
                ids = self._chunk_blocks.tail_to_store(tables, blocks, tokens)
            else:
                continue
            self._jobs.store(keys, len(keys) - 1, ids, tracked.hints.keep_seconds)
            if self._holds is not None and end >= len(tracked.keys) - 1:
                self._holds.keep_states(tracked, list(blocks.values()))

    def store_point_to_resume(self, tracked: TrackedRequest) -> None:
        """Stores the latest windows and states of a request that ends in mid-prefill.

        vLLM has just freed the windows' oldest blocks. They still have their bytes, because it
        allocates only while it plans a step, and it has planned none since these tables were read.
        """
        if unfinished := self._unfinished.pop(tracked.id, None):
            tokens, tables = unfinished
            start, blocks = self._chunk_blocks.to_resume_from(tables, tokens)
            if any(block is not None for ids in blocks for block in ids):
                keys = tracked.keys[: tokens // self._chunk_tokens]
                self._jobs.store(keys, start, blocks, tracked.hints.keep_seconds)
