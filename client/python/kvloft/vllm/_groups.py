"""vLLM's KV cache groups, in the terms that the rest of the connector uses."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from vllm.v1.core import single_type_kv_cache_manager as managers

from kvloft.vllm._support import unsupported
from kvloft.vllm._versions import current_group


class Need(enum.Enum):
    """What a group must have to resume at a boundary."""

    EVERYTHING = enum.auto()
    WINDOW = enum.auto()
    STATE = enum.auto()


@dataclass(frozen=True)
class EngineGroup:
    need: Need
    block_tokens: int
    specs: dict[str, Any]
    """vLLM's spec for each layer, of this pipeline stage only."""
    window_tokens: int = 0
    """How many tokens before the boundary a window may reach."""


def engine_groups(kv_cache_config: Any) -> list[EngineGroup]:
    """In vLLM's order. Raises for a cache that the connector cannot restore exactly."""
    if not kv_cache_config.kv_cache_groups:
        raise unsupported("models without a KV cache")
    return [_engine_group(current_group(group)) for group in kv_cache_config.kv_cache_groups]


def _engine_group(group: Any) -> EngineGroup:
    # Exact types: each subclass keeps or frees its blocks by rules of its own.
    manager, params = group.manager_cls, group.manager_config.params
    specs = dict(group.kv_cache_specs)
    if group.host_resident or not group.enable_kv_transfer:
        raise unsupported("a KV cache that vLLM keeps on the host (HiSparse)")
    if not group.prefix_cacheable:
        raise unsupported(f"layers that vLLM leaves out of prefix caching ({manager.__name__})")
    if manager is managers.FullAttentionManager:
        return EngineGroup(Need.EVERYTHING, group.block_size, specs)
    if manager is managers.SlidingWindowManager:
        return EngineGroup(Need.WINDOW, group.block_size, specs, group.sliding_window_reach)
    if manager is managers.ChunkedLocalAttentionManager:
        return EngineGroup(Need.WINDOW, group.block_size, specs, params.attention_chunk_size - 1)
    if manager is not managers.MambaManager:
        raise unsupported(f"the layers of vLLM's {manager.__name__}")
    if not params.enable_prefix_caching:
        raise unsupported(
            "recurrent layers without --enable-prefix-caching (and, before vLLM 0.35, "
            "--mamba-cache-mode align), since vLLM then hands over no state"
        )
    return EngineGroup(Need.STATE, group.block_size, specs)
