"""What the connector can do correctly. Everything else is refused at start-up."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1 import kv_cache_interface

from kvloft import InvalidArgument

logger = logging.getLogger("vllm.kvloft")  # Under vLLM's logger, for its handlers and level.

TESTED_VERSION = "0.35"
ACROSS_NODES = "an engine across nodes, whose ranks would each see another daemon"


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


def unsupported(what: str) -> InvalidArgument:
    return InvalidArgument(
        f"kvloft does not support {what}. Change that, or serve without --kv-transfer-config."
    )


def check_engine(config: Any) -> None:
    if reasons := [*_unsupported_parallelism(config.parallel_config), *_unsupported_model(config)]:
        raise unsupported("; ".join(reasons))


def _unsupported_parallelism(parallel: Any) -> Iterator[str]:
    if parallel.nnodes_within_dp > 1:
        yield ACROSS_NODES
    for kind in ("prefill", "decode"):
        if getattr(parallel, f"{kind}_context_parallel_size") > 1:
            yield f"{kind} context parallelism, which spreads a block's tokens over the ranks"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "the external launcher, whose schedulers would disagree on what has hit"


def _unsupported_model(config: Any) -> Iterator[str]:
    model = config.model_config
    if model.runner_type != "generate":
        yield f"{model.runner_type} models"
    elif (
        config.diffusion_config is not None
        or config.attention_config.use_non_causal
        or model.attn_type in ("encoder_only", "encoder_decoder")
    ):
        yield "models in which the KV of a prefix depends on what follows it"
    if getattr(config.cache_config, "calculate_kv_scales", False):
        yield "--calculate-kv-scales, with which each engine scales its KV differently"
    if (device := config.device_config.device_type) not in ("cpu", "cuda", "xpu"):
        yield f"{device} devices"
