"""Which of vLLM's environment variables choose kernels, or change what they compute.

Both patterns match a whole name without its `VLLM_`. A variable that neither matches counts, since
a wrong guess then costs hits and not answers. A test keeps each supported vLLM fully classified.
"""

from __future__ import annotations

import os
import re
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

CHOOSES_KERNELS = re.compile(
    r"""
    BATCH_INVARIANT | FLOAT32_MATMUL_PRECISION | [QKV]_SCALE_CONSTANT | DISABLED_KERNELS
    # Matrix products, mixtures of experts and quantisation.
    | \w*GEMM(?!_WARMUP|_TOKEN_THRESHOLD)\w* | \w*MARLIN\w* | HUMMING_\w+ | \w+_DEQUANT_AT_LOAD
    | B12X_\w+ | FP8_MOE_\w+ | USE_FLASHINFER_MOE_\w+ | USE_FUSED_\w+ | USE_TRITON_AWQ
    | MOE_ROUTING_SIMULATION_STRATEGY | STRICT_QUANT_SCHEME | TUNED_CONFIG_FOLDER
    # Libraries of kernels, and single models' own.
    | ENABLE_HPC_OPS | USE_OINK_OPS | USE_HW_AGNOSTIC | TRITON_(ATTN_)?USE_TD
    | TRITON_FORCE_FIRST_CONFIG | ENABLE_FLA_\w+ | GDN_\w+ | KIMI_K3_\w+ | DISABLE_DSV4_\w+
    | DSV41_EXPERT_COUNTS
    # Collectives that round what they send.
    | DEEPEPLL_NVFP4_DISPATCH | DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION | \w+_LOW_PRECISION_COMBINE
    # Other platforms.
    | CPU_(ATTN_SPLIT_KV|INT4_W4A8|SGL_KERNEL) | ROCM_(?!SLEEP_|ENGRAM_)\w+
    | XPU_(INC_\w+|SUPPORT_FP8_QUERY|FORCE_N_CONTIG_WEIGHT)
    # How media become tensors.
    | VIDEO_LOADER_BACKEND
    """,
    re.VERBOSE,
)

LEAVES_KV_ALONE = re.compile(
    r"""
    # The order of a chunk's bytes is in the fingerprint already.
    KV_CACHE_LAYOUT | SSM_CONV_STATE_LAYOUT | MLA_DISABLE
    # Engines share chunks at any parallelism, so how the ranks divide the work does not count.
    | \w*ALLREDUCE\w* | \w*NCCL\w* | (\w+_)?(DP|PP|DCP|EP|SP|P2P)_\w+ | DBO_\w+ | DEEPEP_\w+
    | DISTRIBUTED_\w+ | MORI_\w+ | \w*RAY_\w+ | REPLICATE_EMBED | \w*NIC_\w+ | \w*LOCALI[TZ]\w+
    # They also share with and without compilation and graphs, so those do not count either.
    | \w*COMPILE\w* | \w*AOT_\w+ | \w*GRAPH\w* | \w*INDUCTOR\w* | ENABLE_PREGRAD_PASSES
    | USE_(BYTECODE_HOOK|LAYERNAME|V2_MODEL_RUNNER) | \w*WARMUP\w* | FLASHINFER_AUTOTUNE_\w+
    | \w*_STREAM\w* | LORA_\w+ | MOE_SKIP_PADDING | ENABLE_STARTUP_PLAN | (TPU|XLA)_\w+
    # Memory, and where the weights come from.
    | CPU_(KVCACHE|NUM_OF|OMP|CI)_\w+ | \w*OFFLOAD\w* | \w*WORKSPACE\w* | \w*MAX_\w+ | WSL2_\w+
    | ROCM_(SLEEP|ENGRAM)_\w+ | FASTSAFETENSORS_\w+ | RELOAD_MODE | TEST_FORCE_LOAD_FORMAT
    | ZENTORCH_WEIGHT_PREPACK | USE_MODELSCOPE | (AZURE|CI_USE)_\w+ | S3_\w+ | ASSETS_\w+
    # The API server, tokenising and sampling.
    | ALLOW_\w+ | API_KEY | BEAM_\w+ | CHAT_\w+ | ENABLE_\w+_API\w* | \w*TOOL_\w+ | GPT_OSS_\w+
    | HTTP_\w+ | MEDIA_\w+ | MM_HASHER_ALGORITHM | \w*SAMPLER\w* | \w*RUST\w* | XGRAMMAR_\w+
    | V1_\w+ | SERVER_DEV_MODE | SYSTEM_START_DATE | USE_(FASTOKENS|EXPERIMENTAL_PARSER_CONTEXT)
    | DISABLE_REQUEST_ID_RANDOMIZATION | PREFIX_CACHE_RETENTION_INTERVAL
    # Processes, networks and other connectors.
    | \w*TIMEOUT\w* | \w*(HOST|PORT|_IP) | (MOONCAKE|NIXL|KV_EVENTS|MSGPACK|OBJECT_STORAGE)_\w+
    | ENABLE_V1_MULTIPROCESSING | WORKER_\w+ | KEEP_ALIVE_\w+ | LOCAL_RANK | PLUGINS
    | PROCESS_NAME_PREFIX | USE_SPINLOOP_EXT | CONFIDENTIAL_COMPUTE
    # Logs and checks.
    | (\w+_)?LOG(GING|IT_NANS|ITS)?(_\w+)? | \w*DEBUG\w* | \w*PROFIL\w* | \w*COLOR | \w*USAGE_\w+
    | DO_NOT_TRACK | VERBOSE | TRACE_FUNCTION | GPU_SYNC_CHECK | RINGBUFFER_\w+ | SKIP_\w+
    # The build and the installation.
    | \w*BUILD\w* | \w*CUDA_\w+ | \w*_(PATH|ROOT) | HAS_FLASHINFER_CUBIN | IMAGE_TAG | NVCC_THREADS
    | TARGET_DEVICE
    """,
    re.VERBOSE,
)


def changed_variables() -> dict[str, Any]:
    """Those that count and are set to another value than their default."""
    changed = {}
    for name, read in envs.environment_variables.items():
        if name in os.environ and _counts(name):
            value, text = read(), os.environ.pop(name)
            try:  # vLLM keeps a default only inside the function that reads the variable.
                default = read()
            finally:
                os.environ[name] = text
            if value != default:
                changed[name] = value
    return changed


def _counts(name: str) -> bool:
    if name == "VLLM_USE_TRITON_AWQ" and current_platform.is_rocm():
        return False  # vLLM sets it there by itself.
    name = name.removeprefix("VLLM_")
    return bool(CHOOSES_KERNELS.fullmatch(name)) or not LEAVES_KV_ALONE.fullmatch(name)
