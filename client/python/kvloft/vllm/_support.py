"""What the connector can do correctly. Everything else is refused at start-up."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager

from kvloft import InvalidArgument

logger = logging.getLogger("vllm.kvloft")  # Under vLLM's logger, for its handlers and level.

TESTED_VERSION = "0.35"


def check_version() -> None:
    needs = (
        (base.KVConnectorBase_V1, "get_transfer_results"),
        (base.KVConnectorBase_V1, "kv_cache_access"),
        (base.KVConnectorBase_V1, "may_load_async"),
        (kv_cache_interface, "KVCacheGroup"),
    )
    missing = [name for owner, name in needs if not hasattr(owner, name)]
    if missing:
        raise ImportError(
            f"kvloft needs vLLM {TESTED_VERSION}; vLLM {vllm.__version__} lacks "
            + ", ".join(missing)
        )
    if not vllm.__version__.startswith(TESTED_VERSION + "."):
        logger.warning("kvloft is tested with vLLM %s, not %s", TESTED_VERSION, vllm.__version__)


def check_engine(config: Any, kv_cache_config: Any) -> None:
    reasons = [*_unsupported_options(config), *_unsupported_cache(kv_cache_config)]
    if reasons:
        raise InvalidArgument(
            f"kvloft does not support {'; '.join(reasons)}. "
            "Change that, or serve without --kv-transfer-config."
        )


def _unsupported_options(config: Any) -> Iterator[str]:
    model, parallel = config.model_config, config.parallel_config
    for kind in ("tensor", "pipeline", "data", "prefill_context", "decode_context"):
        if (size := getattr(parallel, f"{kind}_parallel_size")) > 1:
            yield f"several ranks ({kind}_parallel_size is {size})"
    if config.speculative_config is not None:
        yield "speculative decoding"
    if config.weight_transfer_config is not None:
        yield "weight transfer, which changes the weights behind the fingerprint"
    if model.enable_sleep_mode or model.enable_cumem_allocator:
        yield "sleep mode or the cumem allocator, whose memory has no CUDA IPC handle"
    if model.runner_type != "generate":
        yield f"{model.runner_type} models"
    elif (
        config.diffusion_config is not None
        or config.attention_config.use_non_causal
        or not model.is_prefix_caching_supported
    ):
        yield "models in which the KV of a prefix depends on what follows it"
    if config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16"):
        yield f"a quantised KV cache ({config.cache_config.cache_dtype})"
    if (device := config.device_config.device_type) not in ("cpu", "cuda"):
        yield f"{device} devices"


def _unsupported_cache(kv_cache_config: Any) -> Iterator[str]:
    groups = kv_cache_config.kv_cache_groups
    if len(groups) != 1:
        yield f"models with {len(groups)} KV cache groups, such as hybrid ones"
        return
    # Exact types: the subclasses are MLA, attention sinks, sparse attention and the like.
    kinds = {groups[0].manager_cls, *map(type, groups[0].kv_cache_specs.values())}
    kinds -= {single_type_kv_cache_manager.FullAttentionManager, kv_cache_interface.AttentionSpec}
    if kinds:
        names = ", ".join(sorted(kind.__name__ for kind in kinds))
        yield f"layers other than plain full attention ({names})"
    elif kv_cache_config.needs_kv_cache_zeroing:
        yield "a KV cache of mixed precision"
