"""Keeps vLLM's extensible KV cache at its full size, less room for the daemon's CUDA context.

That cache takes all the GPU memory that is free after warm-up, but for a margin that the engine
itself needs. vLLM makes the connector only afterwards, and until then just asks its class how it
reaches the memory. So everything here starts from that question. It has not run on a GPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import vllm
import vllm.envs
from vllm.config import VllmConfig

import kvloft
from kvloft._live_weights import nearest_caller
from kvloft.vllm import _versions
from kvloft.vllm._settings import Settings
from kvloft.vllm._support import logger
from kvloft.vllm._weight_watch import is_worker

# This is an estimate. Other daemons that only copy are reported to take 616 to 658 MiB.
CONTEXT_BYTES = 768 << 20
# So is this: the GPU's page tables have 8 bytes for each 4 KiB of the pinned pool, at worst.
_POOL_BYTES_PER_GPU_BYTE = 512
_STATUS_TIMEOUT_S = 3.0


def cache_access(settings: Settings) -> Any:
    """The answer to `kv_cache_access`, which depends on who asks.

    The daemon maps whichever cache vLLM allocates, but an extensible one must be exportable. Told
    so, vLLM's configuration and executor refuse to start wherever they would turn that cache off.
    So only the worker, which allocates it, is told.
    """
    # Only the versions of vLLM that ask have this class.
    from vllm.config.kv_transfer import KVCacheAccess

    is_wanted = settings.extensible_kv_cache
    if is_wanted is None:
        # With a connector, vLLM refuses these layouts for the extensible cache.
        splits_pages = vllm.envs.VLLM_KV_CACHE_LAYOUT in ("BHLNC", "LHBNC")
        is_wanted = _versions.CAN_LEAVE_GPU_ROOM and not splits_pages
    if not is_wanted:
        return KVCacheAccess.LEGACY_IPC
    caller = nearest_caller(lambda each: isinstance(each, VllmConfig) or is_worker(each))
    is_mapped = settings.copy_path != "staged" and vllm.platforms.current_platform.is_cuda()
    if not (is_mapped and is_worker(caller)) or _must_stay_private(settings, caller.vllm_config):
        return KVCacheAccess.IN_PROCESS
    if _versions.CAN_LEAVE_GPU_ROOM and "compile_or_warm_up_model" not in vars(caller):
        warm_up = caller.compile_or_warm_up_model
        caller.compile_or_warm_up_model = functools.partial(_warm_up, warm_up, caller, settings)
    return KVCacheAccess.EXPORTS_FD


def _must_stay_private(settings: Settings, config: Any) -> bool:
    """Whether vLLM reallocates its cache as it runs, and the user has not asked for a mapping.

    A frozen daemon would keep the old pages allocated, and the engine would then run out of memory.
    Memory that cannot be exported is copied by staging instead.
    """
    reallocates = config.model_config.enable_sleep_mode or config.weight_transfer_config
    return bool(reallocates) and not settings.extensible_kv_cache and settings.copy_path == "auto"


def _warm_up(warm_up: Callable[[], Any], worker: Any, settings: Settings) -> Any:
    """Has the worker size its cache as if the daemon's context had been there from the start.

    vLLM's cap on torch's allocator then leaves the room free as well. An engine whose
    `--gpu-memory-utilization` leaves enough already loses nothing.
    """
    if not worker.vllm_config.cache_config.enable_extensible_kv_cache:
        return warm_up()
    platform = vllm.platforms.current_platform
    measure = platform.free_device_memory

    def free_device_memory(device: Any = None) -> int:
        room_bytes = _room_bytes(settings, worker.device)
        logger.info("kvloft worker: leaving %d MiB of the GPU to the daemon", room_bytes >> 20)
        return int(measure(device)) - room_bytes

    worker.init_free_memory -= _room_bytes(settings, worker.device)
    platform.free_device_memory = free_device_memory
    try:
        return warm_up()
    finally:
        del platform.free_device_memory


def _room_bytes(settings: Settings, device: Any) -> int:
    """How much more of the GPU's memory the daemon will take than it has now."""
    try:
        with kvloft.connect(
            settings.address,
            min(settings.timeout_seconds, _STATUS_TIMEOUT_S),
            token_file=settings.token_file,
            engine="vllm worker",
            version=vllm.__version__,
        ) as client:
            status = client.status()
    except kvloft.Error:  # It may come later, with a pool of any size.
        return CONTEXT_BYTES
    # The status lists the GPUs on which the daemon has a context, but not to every tenant.
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    if any(gpu["uuid"] == uuid for gpu in status.get("gpus", ())):
        return 0
    return CONTEXT_BYTES + int(status["tiers"][0]["capacity_bytes"]) // _POOL_BYTES_PER_GPU_BYTE
