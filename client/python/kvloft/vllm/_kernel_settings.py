"""The settings with which the user has chosen kernels, or changed what they compute.

Only a value that differs from its default counts, and not one that vLLM derives from the model, the
hardware or the parallelism. So engines with default settings share chunks across all of those.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Any

from vllm.platforms import current_platform

from kvloft._weights import precision_variables
from kvloft.vllm._kernel_variables import changed_variables

# Every field of these counts, so that one which vLLM adds counts too, except those matched below.
_WHOLE_CONFIGS = ("attention_config", "kernel_config", "kernel_config.amd_kernels", "mamba_config")
_IGNORED_FIELDS = re.compile(
    r"""
    # The backend of each layer is in the fingerprint already, however it was chosen.
    attention_config\.(backend|backend_per_kind)
    # These are about memory, warm-up, graphs or how the ranks divide the work.
    | .*(warmup|workspace_factor|transient_gib|for_cuda_graph|_cp|shard_q\w*|hisparse_config)
    | kernel_config\.(deepep_\w+|enable_flashinfer_autotune)
    # vLLM derives this one from the hardware, and these two are read in parts.
    | attention_config\.indexer_sparse_logits | kernel_config\.(amd_kernels|ir_op_priority)
    """,
    re.VERBOSE,
)
_SINGLE_FIELDS = {
    "cache_config": ("swa_bounded_replay", "use_replayssm"),
    "compilation_config": ("inductor_passes",),
    # An optimisation level turns the other passes on, for some hardware and parallelism.
    "compilation_config.pass_config": ("enable_qk_norm_rope_fusion", "fuse_attn_quant"),
    "lora_config": (
        "enable_embedding_modules",
        "enable_tower_connector_lora",
        "lora_dtype",
        "split_k_reduction",
        "target_modules",
    ),
    "model_config": ("disable_cascade_attn", "override_attention_dtype"),
    "model_config.multimodal_config": (
        "media_io_kwargs",
        "mm_encoder_attn_backend",
        "mm_encoder_attn_dtype",
        "mm_encoder_fp8_scale_path",
        "mm_processor_kwargs",
        "video_pruning_method",
        "video_pruning_rate",
    ),
    "speculative_config": ("index_share_for_mtp_iteration", "moe_backend"),
}
# The values that vLLM gives a field by itself, and the architectures for which it does.
_SET_FOR_MODELS: dict[str, tuple[Collection[object], str]] = {
    "flash_attn_version": ({4}, r".*(Gemma4|Diffusion)"),
    "mm_encoder_attn_backend": (
        {"FLASH_ATTN", "ROCM_AITER_FA", "TORCH_SDPA"},
        r"UnlimitedOCR|OmniEVIE",
    ),
    "sparse_mla_force_mqa": ({True}, r"MistralLarge4|(?i:HY_?V4)"),
    "use_non_causal": ({True}, r".*Diffusion"),
    "use_trtllm_attention": ({True}, r".*Diffusion"),
}
# vLLM turns these on for some hardware and models. `enforce_eager` chooses between the first two.
_OPS_THAT_VLLM_ENABLES = re.compile(
    r"all|none|\+(gelu\w*|grouped_topk|quant_fp8|rms_norm\w*|rotary_embedding|sparse_attn_indexer)"
)
_BUILT_IN_PROVIDERS = ("native", "vllm_c")


def chosen_kernels(config: Any) -> dict[str, Any]:
    """By the settings' names. It is empty for an engine with default settings."""
    chosen = {
        f"{path}.{name}": value
        for path, name, value in _changed_fields(config)
        if not _IGNORED_FIELDS.fullmatch(f"{path}.{name}") and not _is_derived(config, name, value)
    }
    custom_ops = config.compilation_config.custom_ops
    others = {
        "additional_config": _additional_config(config.additional_config),
        "custom_ops": sorted(op for op in custom_ops if not _OPS_THAT_VLLM_ENABLES.fullmatch(op)),
        "ir_op_priority": _preferred_providers(config),
    }
    chosen |= {name: value for name, value in others.items() if value}
    return chosen | changed_variables() | precision_variables()


def _changed_fields(config: Any) -> Iterator[tuple[str, str, Any]]:
    for path in (*_WHOLE_CONFIGS, *_SINGLE_FIELDS):
        part = config
        for name in path.split("."):
            part = getattr(part, name, None)
        for field in dataclasses.fields(part) if part is not None else ():
            if path in _WHOLE_CONFIGS or field.name in _SINGLE_FIELDS[path]:
                value = getattr(part, field.name)
                if field.name == "mm_processor_kwargs":  # vLLM adds the device that it picks.
                    value = {k: v for k, v in (value or {}).items() if k != "device"} or None
                if value != _default(field):
                    yield path, field.name, getattr(value, "name", value)


def _default(field: Any) -> Any:
    """Of a dataclass's field, whose default may itself be a field of Pydantic's."""
    field = field.default if hasattr(field.default, "default_factory") else field
    return field.default_factory() if callable(field.default_factory) else field.default


def _is_derived(config: Any, name: str, value: Any) -> bool:
    model = config.model_config
    if name in ("enable_qk_norm_rope_fusion", "fuse_attn_quant"):
        return value is not True  # Their default stands for False.
    if name == "lora_dtype":
        return bool(value == model.dtype)
    if name == "indexer_logits_dtype":
        from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

        return bool(value == ("bfloat16" if mqa_logits_use_mx_scales() else "float32"))
    if (name, value) == ("flash_attn_version", 2):
        return bool(re.match("turboquant|ultraquant", config.cache_config.cache_dtype))
    values, architectures = _SET_FOR_MODELS.get(name, ((), ""))
    return value in values and re.match(architectures, model.architecture) is not None


def _additional_config(additional: Any) -> Any:
    """Plugins keep their settings here, and vLLM its choices of linear attention's kernels."""
    if not isinstance(additional, dict):
        return additional.compute_hash()
    return {name: value for name, value in additional.items() if value != "auto"}


def _preferred_providers(config: Any) -> dict[str, str]:
    """vLLM appends the platform's providers of each operation to those that the user named."""
    defaults = current_platform.get_default_ir_op_priority(config)
    return {
        op: providers[0]
        for op, providers in dataclasses.asdict(config.kernel_config.ir_op_priority).items()
        if providers and providers[0] not in (*_BUILT_IN_PROVIDERS, *getattr(defaults, op)[:1])
    }
