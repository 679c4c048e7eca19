"""Reorders the front of vLLM's queue of free blocks, on the scheduler's thread.

vLLM evicts from the front. A free block is spare unless it is in the record of held chunks.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kvloft.vllm._held_chunks import HeldChunks


def count_spare(pool: Any, held: HeldChunks, limit: int) -> int:
    """How many blocks vLLM can take before it comes to a held one, up to `limit`."""
    return _spare_front(pool.free_block_queue, held, limit)[0]


def _spare_front(queue: Any, held: HeldChunks, limit: int) -> tuple[int, Any]:
    """The number of those blocks, and the last of them or else the queue's head."""
    block, hashes, limit = queue.fake_free_list_head, held.hashes, min(limit, queue.num_free_blocks)
    for count in range(limit):
        block = block.next_free_block
        if (recorded := hashes[block.block_id]) is not None and recorded is block.block_hash:
            return count, block.prev_free_block
    return limit, block


def pass_over_held(pool: Any, held: HeldChunks, count: int) -> int:
    """Sends the held ones among the first `count` blocks to the back. Returns how many are left.

    As the hand of a clock does, this lets all other cached blocks age at vLLM's own pace.
    """
    queue, hashes, passed = pool.free_block_queue, held.hashes, []
    block, count = queue.fake_free_list_head, min(count, queue.num_free_blocks)
    for _ in range(count):
        block = block.next_free_block
        if (recorded := hashes[block.block_id]) is not None and recorded is block.block_hash:
            passed.append(block)
    for block in passed:
        queue.remove(block)
    queue.append_n(passed)
    return count - len(passed)


def evict_next(pool: Any, held: HeldChunks, ids: Iterable[int], limit: int) -> int:
    """Moves the spare ones of these blocks right behind the spare blocks at the front, or behind
    `limit` of those. Returns how many spare blocks the front then has at least.
    """
    queue, hashes = pool.free_block_queue, held.hashes
    blocks = [pool.blocks[each] for each in dict.fromkeys(ids) if hashes[each] is None]
    blocks = [block for block in blocks if not block.ref_cnt]
    for block in blocks:
        queue.remove(block)
    count, last = _spare_front(queue, held, limit)
    # The queue has no method that inserts in its middle.
    for block in [*blocks, last.next_free_block]:
        last.next_free_block, block.prev_free_block = block, last
        last = block
    queue.num_free_blocks += len(blocks)
    return count + len(blocks)
