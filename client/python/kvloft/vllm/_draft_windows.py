"""Makes vLLM keep the whole sliding window of a DFlash drafter, so that it can be stored.

vLLM gives such a drafter blocks only for the last window of each step. That leaves out the start of
the window's first chunk, and any window at a point where prompts fork, so no hit would be complete.
The drafter writes its KV to every block that it is given. With a block for every token of a step,
as any other sliding window has, its windows are stored and loaded like those.
"""

from __future__ import annotations

from typing import Any

from vllm.v1.core import single_type_kv_cache_manager as managers

from kvloft.vllm._support import unsupported
from kvloft.vllm._versions import DRAFT_WINDOW_MANAGER


def retain_whole_windows(config: Any, kv_cache_manager: Any) -> None:
    """Call it before the first request. Raises if the longest request would no longer fit."""
    all_managers = kv_cache_manager.coordinator.single_type_managers
    stores = config.kv_transfer_config.is_kv_producer
    if not stores or DRAFT_WINDOW_MANAGER not in map(type, all_managers):
        return
    max_tokens, needed_blocks = config.model_config.max_model_len, 0
    groups = kv_cache_manager.kv_cache_config.kv_cache_groups
    for group, manager in zip(groups, all_managers, strict=True):
        if type(manager) is not DRAFT_WINDOW_MANAGER:
            needed_blocks += group.max_allocated_blocks_per_request(config)
            continue
        # vLLM admits a request by this bound, so it must grow with what a step may hold.
        step_tokens = config.max_in_flight_tokens + group.manager_config.params.num_lookahead_tokens
        manager.max_admission_blocks_per_request = (
            managers.SlidingWindowManager.max_admission_blocks(
                group.manager_config, group.block_size, step_tokens, max_tokens
            )
        )
        manager.tail_tokens += max_tokens
        needed_blocks += manager.max_admission_blocks_per_request
    usable_blocks = kv_cache_manager.block_pool.num_gpu_blocks - 1  # One is the null block.
    if needed_blocks > usable_blocks:
        raise unsupported(
            f"a DFlash drafter in a KV cache of {usable_blocks} blocks, since the longest request "
            f"needs {needed_blocks} once the drafter's windows are kept whole (a lower "
            "--max-model-len or --max-num-batched-tokens needs fewer)"
        )
