"""Asks vLLM's planner whether a layout with the layers inside the blocks would shrink the KV cache.

Such a layout makes copies large. But where the layers' pages differ in size, vLLM packs them into
its blocks by another rule, and some models are then left with more padding.
"""

from __future__ import annotations

from typing import Any

from kvloft._live_weights import nearest_caller
from kvloft.vllm import _versions

# Aligning the blocks may cost this share of the cache, which is worth the larger copies.
_TOLERATED_LOSS = 0.001


def shared_blocks_waste_memory(config: Any) -> bool:
    """Only the engine core knows the layers, so this is False unless it is choosing the layout."""
    core = nearest_caller(lambda each: "model_executor" in getattr(each, "__dict__", ()))
    if core is None or not _versions.PLANS_BY_LAYER_CONFIGS or config.cache_config.kv_cache_layout:
        return False
    try:
        layers = core.model_executor.get_kv_cache_layer_configs()
        if len({each.spec.page_size_bytes for rank in layers for each in rank.values()}) < 2:
            return False
        shared, apart = (_request_bytes(config, layers, name) for name in ("BLHNC", "LBHNC"))
    except Exception:  # The model allows only one of them, or vLLM's planner has changed.
        return False
    return shared > (1 + _TOLERATED_LOSS) * apart


def _request_bytes(config: Any, layers: Any, layout: str) -> int:
    """What a request of the greatest length takes, by which vLLM states its cache's size."""
    from vllm.v1.core import kv_cache_planning as planning

    config.cache_config.kv_cache_layout = layout
    try:
        groups = planning.get_global_kv_cache_groups(config, layers)
        builder = planning.get_kv_cache_config_builder(config)
        one_block = builder.get_kv_cache_config_from_groups(config, groups, 1)
    finally:
        config.cache_config.kv_cache_layout = None
    blocks = sum(group.max_allocated_blocks_per_request(config) for group in groups)
    return int(blocks * one_block.kv_cache_tensors[0].size)
