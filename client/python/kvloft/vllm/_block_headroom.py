"""How many of vLLM's free blocks a load must leave to the requests that have been admitted.

A request that is being loaded, or waits to run after its load, cannot be preempted. vLLM reserves
room for such requests, but none for their sliding windows and none for running requests' answers.
Left at that, loads take the blocks that the head of the queue needs, and the engine stalls.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from kvloft.vllm._engine import Engine

# While it runs fewer than its maximum of requests, vLLM admits a miss without reserving blocks for
# the answers, and a load is treated alike. A load beyond that maximum only gets a head start, which
# is not worth a preemption. It must leave blocks for this many tokens of each answer.
_ANSWER_TOKENS = 256
_STATE_BLOCKS = 2  # The state that a step computes, and one that vLLM may keep at a boundary.


def blocks_to_leave(engine: Engine, parked: Collection[Any], request: Any, hit_tokens: int) -> int:
    """The blocks that must stay free if `request` loads up to `hit_tokens`.

    `parked` are the requests that have a load and are not running yet.
    """
    admitted = [*engine.running, *parked]
    if not admitted:
        return 0
    prefilling = [each for each in engine.running if each.num_computed_tokens + 1 < each.num_tokens]
    blocks = blocks_for_prefills(engine, [*prefilling, *parked], request, hit_tokens)
    if len(admitted) >= engine.max_running:
        left = (each.max_tokens - each.num_output_tokens for each in admitted)
        answer_tokens = sum(min(tokens, _ANSWER_TOKENS) for tokens in left)
        for manager in engine.block_managers:
            if _peak_blocks(manager) is None and not _keeps_states(manager):
                blocks += -(-answer_tokens // manager.block_size)
    return blocks


def blocks_for_prefills(
    engine: Engine, admitted: Collection[Any], request: Any, hit_tokens: int
) -> int:
    """The blocks that the `admitted` requests and `request` still need for their prefills."""
    blocks = 0
    for manager in engine.block_managers:
        blocks += _growth(
            engine, manager, request, hit_tokens, -(-hit_tokens // manager.block_size)
        )
        for each in admitted:
            table = manager.req_to_blocks.get(each.request_id, ())
            blocks += _growth(engine, manager, each, each.num_computed_tokens, len(table))
    return blocks


def _growth(engine: Engine, manager: Any, request: Any, computed: int, table_length: int) -> int:
    """How many more blocks of one group the request holds at most until its prefill has ended."""
    size: int = manager.block_size
    unallocated: int = max(-(-min(request.num_tokens, engine.max_tokens) // size) - table_length, 0)
    if _keeps_states(manager):
        return min(unallocated, _STATE_BLOCKS) + int(manager.num_speculative_blocks)
    if (peak := _peak_blocks(manager)) is None:
        return unallocated
    held: int = table_length - manager.get_num_skipped_tokens(computed) // size
    return min(unallocated, max(peak - held, 0))


def _keeps_states(manager: Any) -> bool:
    return hasattr(manager, "num_speculative_blocks")


def _peak_blocks(manager: Any) -> int | None:
    """The most blocks that a request has at a time in a group that frees old ones, or None."""
    private = getattr(manager, "_max_admission_blocks_per_request", None)  # In older versions.
    return getattr(manager, "max_admission_blocks_per_request", private)
