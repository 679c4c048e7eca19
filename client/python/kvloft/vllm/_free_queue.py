"""Reorders the front of vLLM's queue of free blocks, on the scheduler's thread.

vLLM evicts from the front. A free block is spare unless it is in the record of held chunks.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kvloft.vllm._held_chunks import HeldChunks


def count_spare(pool: Any, held: HeldChunks, limit: int) -> int:
    """How many blocks vLLM can take before it comes to a held one, up to `limit`."""
    queue, hashes = pool.free_block_queue, held.hashes
    block, limit = queue.fake_free_list_head, min(limit, queue.num_free_blocks)
    for count in range(limit):
        block = block.next_free_block
        if (recorded := hashes[block.block_id]) is not None and recorded is block.block_hash:
            return count
    return limit


def pass_over_held(pool: Any, held: HeldChunks, count: int) -> int:
    """Sends the held ones among the first `count` blocks to the back. Returns how many are left.

    As the hand of a clock does, this lets all other cached blocks age at vLLM's own pace.
    """
    queue, hashes = pool.free_block_queue, held.hashes
    spare: list[Any] = []
    passed: list[Any] = []
    for block in queue.popleft_n(min(count, queue.num_free_blocks)):
        recorded = hashes[block.block_id]
        (passed if recorded is not None and recorded is block.block_hash else spare).append(block)
    queue.prepend_n(spare)
    queue.append_n(passed)
    return len(spare)


def evict_next(pool: Any, held: HeldChunks, ids: Iterable[int], limit: int) -> int:
    """Moves the spare ones of these blocks right behind the spare blocks at the front, or behind
    `limit` of those. Returns how many spare blocks the front then has at least.
    """
    queue, hashes = pool.free_block_queue, held.hashes
    blocks = [pool.blocks[each] for each in dict.fromkeys(ids) if hashes[each] is None]
    blocks = [block for block in blocks if not block.ref_cnt]
    for block in blocks:
        queue.remove(block)
    front = queue.popleft_n(count_spare(pool, held, limit)) + blocks
    queue.prepend_n(front)
    return len(front)
