"""Which of a request's blocks a load fills, and which a store offers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kvloft.vllm._groups import EngineGroup, Need
from kvloft.vllm._messages import BlockIds, NamespaceSpec

BlockTables = Sequence[Sequence[int]]
"""For each group, a request's block ids from its first token on."""

CommittedState = tuple[int, int, int]
"""A recurrent state that vLLM will not change again: its group, its block and its boundary."""

_NULL_BLOCK = 0  # vLLM puts it in place of a block that it has freed, or never needed.


class ChunkBlocks:
    def __init__(
        self, groups: Sequence[EngineGroup], spec: NamespaceSpec, checkpoint_tokens: int | None
    ) -> None:
        """`checkpoint_tokens` is vLLM's retention interval: None keeps every window, 0 the last."""
        self._groups = groups
        self._chunk_tokens = spec.chunk_tokens
        self._windows = [group.window_chunks for group in spec.groups]
        # Without full attention, nothing would show where prompts fork.
        self._checkpoint_tokens = checkpoint_tokens if 0 in self._windows else None

    def to_load(self, tables: BlockTables, local_tokens: int, end_tokens: int) -> BlockIds:
        """From the chunk in which the local hit ends. Its blocks are shared, and are left alone."""
        chunks = range(local_tokens // self._chunk_tokens, -(-end_tokens // self._chunk_tokens))
        return [
            [
                _block(table, index)
                if local_tokens <= index * group.block_tokens < end_tokens
                else None
                for chunk in chunks
                for index in self._indexes(group, chunk)
            ]
            for group, table in zip(self._groups, tables, strict=True)
        ]

    def to_store(
        self, tables: BlockTables, chunks: range, prompt_chunks: int, fork_tokens: int
    ) -> BlockIds:
        """Of attention only. A window is offered just where a later request may resume."""
        # A repeated prompt stops a chunk short, and a chat template may rewrite the last tokens.
        ends = {prompt_chunks, prompt_chunks - 1, fork_tokens // self._chunk_tokens}
        if step := self._checkpoint_tokens:
            last_tokens = prompt_chunks * self._chunk_tokens
            ends.update(tokens // self._chunk_tokens for tokens in range(step, last_tokens, step))
        blocks = []
        for group, table, window in zip(self._groups, tables, self._windows, strict=True):
            wanted: range | set[int] = chunks
            if group.need is Need.STATE:
                wanted = set()
            elif window and self._checkpoint_tokens is not None:
                wanted = {chunk for end in ends for chunk in range(end - window, end)}
                wanted.update(range(prompt_chunks, chunks.stop))  # The answer's end is unknown.
            blocks.append(
                [
                    _block(table, index) if chunk in wanted else None
                    for chunk in chunks
                    for index in self._indexes(group, chunk)
                ]
            )
        return blocks

    def states_to_store(
        self, states: Iterable[CommittedState], key_count: int
    ) -> dict[int, BlockIds]:
        """By chunk. A state between two chunks' ends is of no use."""
        by_chunk: dict[int, BlockIds] = {}
        for group_index, block, boundary_tokens in states:
            end, rest = divmod(boundary_tokens, self._chunk_tokens)
            if not rest and 0 < end <= key_count:
                nothing: BlockIds = [[None for _ in self._indexes(g, 0)] for g in self._groups]
                by_chunk.setdefault(end - 1, nothing)[group_index] = [block]
        return by_chunk

    def _indexes(self, group: EngineGroup, chunk: int) -> range:
        count = self._chunk_tokens // group.block_tokens
        end = (chunk + 1) * count
        return range(end - 1 if group.need is Need.STATE else end - count, end)


def _block(table: Sequence[int], index: int) -> int | None:
    return table[index] if index < len(table) and table[index] != _NULL_BLOCK else None
