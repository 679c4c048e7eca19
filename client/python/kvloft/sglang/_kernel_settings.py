"""The settings with which the user has chosen kernels, beyond SGLang's own group of them.

Only a value that differs from its default counts, and not one that SGLang derives from the model or
the hardware. So engines with default settings share pages across those.
"""

from __future__ import annotations

import re
from typing import Any

from sglang.srt.arg_groups.arg_utils import namespace_of, record_fields
from sglang.srt.environ import EnvField, Envs

from kvloft._weights import precision_variables

# These groups of server arguments count whole, so that one which SGLang adds to them counts too.
_GROUPS = ("exec.deterministic", "exec.mamba", "exec.moe")
_IGNORED_ARGUMENTS = re.compile(
    r"""
    _\w+
    # Where experts lie and how they are balanced.
    | \w*eplb\w* | \w*elastic_\w+ | ep_\w+ | \w*expert_(distribution|balancedness|location)\w*
    | \w*paged_experts\w* | mooncake_\w+ | deepep_config | kt_(cpuinfer|threadpool_count)
    # Which recurrent states are cached.
    | \w*radix\w* | \w*track\w* | mamba_max_states_per_path | int8_mamba_ckpt_size
    | hybrid_cache_checkpoints_level
    """,
    re.VERBOSE,
)
_OTHER_ARGUMENTS = re.compile(
    r"""
    enable_(tf32_matmul|quant_communications|aiter_allreduce_fusion|mis|hisparse)
    | (speculative_)?boundary_reduction | flashinfer_allreduce_fusion_backend
    | disable_chunked_prefix_cache | mm_attention_backend | enable_token_space_processor
    | lora_(backend|use_virtual_experts) | experts_shared_outer_loras
    | speculative_(attention_mode|dsa_topk_backend|moe_\w+_backend|enable_w4a4_\w+)
    """,
    re.VERBOSE,
)

# SGLang declares a thousand variables, so they go by the words in their names.
_KERNEL_WORDS = re.compile(
    r"""
    (^|_)(
        # Libraries and kinds of kernels.
        \w*GEMM | GEMV | BMM | FLASHINFER | FLASHMLA | FLYDSL | TRITON | TILELANG | TRTLLM | CUTEDSL
        | GLUON | HUMMING | TLX | QUACK | SAIL | KERNELS? | FUSED? | FUSION | NATIVE
        # Parts of a model.
        | ATTN | ATTENTION | MLA | MLAPO | MSA | DSA | QSA | GDN | KDA | MHC | MOE | MEGAMOE | MEGA
        | TOPK | ROUTER | SOFTMAX | SPARSE | DENSE | COMPRESS | MUSE | K3 | INKLING2? | MINIMAX
        | MINICPM | EXPERTS
        # Precision.
        | DTYPE | BF16 | F16 | INT[48] | W4A[48] | PTPC | QUICK | DETERMINISTIC | INEXACT
        | BATCH_INVARIANT | QUAROT
        # How media become tensors, and which code is the model.
        | MAX_PIXELS | RESAMPLE | IMAGE_PREPROCESSING | MM_PREPROCESS | MM_PROCESSOR
        | EXTERNAL_MODEL | EXTERNAL_MM_MODEL
    )(_|$)
    """,
    re.VERBOSE,
)
_HARMLESS_WORDS = re.compile(
    r"""
    (^|_)(
        LOG\w* | DEBUG | DUMP | TEST | PROFIL\w+ | TRACE | METRICS? | CHECK | TIMEOUT | WARNING
        | CRASH | DIR | CACHE | WORKSPACE | MB | GB | SECS | BUDGET | WARMUP | PRECOMPILE | SMS
        | TOKENS_PER_RANK | MTPR | GRAPH | STREAM | OVERLAP | REASONING | AVAILABLE | DISAGG\w*
        | HICACHE
        # The fingerprint has these already, by their values or through a server argument.
        | \w*(KV|INDEX|AITER|FP8|FP4|ROPE|QUANT)\w* | SSM_DTYPE | DETERMINISTIC_INFERENCE
    )(_|$)
    """,
    re.VERBOSE,
)
# The values that SGLang itself gives these variables, for some models and hardware.
SET_BY_SGLANG = {
    "DSA_FUSE_TOPK": False,
    "FLASHINFER_MOE_FUSED_FINALIZE": False,
    "FLASHINFER_USE_PAGED": True,
    "MUSE_SPARK_HOPPER_KERNELS": False,
    "OPT_DEEPGEMM_HC_PRENORM": False,
    "OPT_FLASHMLA_SPARSE_PREFILL": False,
    "OPT_USE_TILELANG_MHC_POST": False,
    "OPT_USE_TILELANG_MHC_PRE": False,
    "OPT_USE_TOPK_V2": False,
    "ROCM_QUICK_ALL_REDUCE_JIT": True,
    "SAIL_DEEPGEMM_DENSE": True,
    "SAIL_DEEPGEMM_MOE": True,
}


def chosen_kernels(server_args: Any) -> dict[str, Any]:
    """By the settings' names. It is empty for an engine with default settings."""
    return _changed_arguments(server_args) | _changed_variables() | precision_variables()


def _changed_arguments(server_args: Any) -> dict[str, Any]:
    """`server_args` has what the user passed. SGLang keeps what it derives apart from that."""
    groups = namespace_of(type(server_args))
    return {
        field.name: value
        for field in record_fields(type(server_args))
        if groups.get(field.name) in _GROUPS or _OTHER_ARGUMENTS.fullmatch(field.name)
        if not _IGNORED_ARGUMENTS.fullmatch(field.name)
        if (value := getattr(server_args, field.name)) != _default(field)
    }


def _default(field: Any) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def counts(variable: str) -> bool:
    return bool(_KERNEL_WORDS.search(variable)) and not _HARMLESS_WORDS.search(variable)


def _changed_variables() -> dict[str, Any]:
    changed = {}
    for name, variable in vars(Envs).items():
        is_set = isinstance(variable, EnvField) and variable.is_set() and not variable.secret
        if is_set and counts(name):
            default = variable._resolve_default()
            own = SET_BY_SGLANG.get(name.removeprefix("SGLANG_"), default)
            if variable.get() not in (default, own):
                changed[name] = variable.get()
    return changed
