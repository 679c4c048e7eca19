"""Everything but the tokens that decides the bytes of a chunk. No path or time counts."""

from __future__ import annotations

import concurrent.futures
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.transformers_utils.repo_utils import try_get_local_file

from kvloft import InvalidArgument
from kvloft.vllm._support import logger

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_CODE_SUFFIXES = (".index.json", ".py")
_FILE_LOAD_FORMATS = (
    "auto",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "pt",
    "runai_streamer",
    "safetensors",
    "sharded_state",
)
# The others may choose their frequencies by the engine's max_model_len.
_LENGTH_FREE_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def fingerprint(config: Any, weights_id: str, layout: str, layers: Iterable[Any]) -> dict[str, str]:
    """`layers` are the model's attention modules."""
    model = config.model_config
    fields = {
        "weights": f"id {weights_id}" if weights_id else _weights(config),
        "load_format": config.load_config.load_format,
        "config": _config_digest(model),
        "dtype": model.dtype,
        "kv_dtype": config.cache_config.cache_dtype,
        "quantization": model.quantization,
        "device": config.device_config.device_type,
        # A backend may pack a head's bytes as it likes, and differently in its next version.
        "backend": ", ".join(sorted({_backend(layer) for layer in layers})),
        "vllm": vllm.__version__,
        "layout": layout,
        "keys": "kvloft.key.v1 of the prompt, salted with cache_salt",
    }
    return {name: str(value) for name, value in fields.items()}


def _backend(layer: Any) -> str:
    name = layer.get_attn_backend().get_name()
    # The CPU kernels pack by instruction set, and note it on the layer.
    return f"{name} {layer.isa}" if name == "CPU_ATTN" else str(name)


def _config_digest(model: Any) -> str:
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    length_counts = rope and rope.get("rope_type") not in _LENGTH_FREE_ROPE_TYPES
    described = {
        "hf_config": _without_origin(model.hf_config.to_dict()),
        "max_model_len": model.max_model_len if length_counts else None,
        "implementation": [model.model_impl, model.model_class_overrides, model.code_revision],
        "quantization_config": model.quantization_config,
        "disable_sliding_window": model.disable_sliding_window,
    }
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=repr).encode()).hexdigest()


def _without_origin(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        str(name): _without_origin(item)
        for name, item in value.items()
        if name not in ("_name_or_path", "transformers_version")
    }


def _weights(config: Any) -> str:
    model = config.model_config
    if config.load_config.load_format == "dummy":
        return f"dummy, seed {model.seed}, torch {torch.__version__}"
    # Other loaders may fetch the weights from elsewhere than `model` names.
    elsewhere = model.model_weights or config.load_config.load_format not in _FILE_LOAD_FORMATS
    if not elsewhere and (commit := _hub_commit(config)):
        return f"commit {commit}"
    if not elsewhere and (files := _weight_files(Path(model.model))):
        logger.info("kvloft: hashing the weights; set weights_id to skip this")
        return f"sha256 {_content_digest(files)}"
    raise InvalidArgument(
        f"kvloft cannot tell which weights {model.model_weights or model.model} has; set "
        "kv_connector_extra_config.weights_id to a string that changes whenever they do"
    )


def _hub_commit(config: Any) -> str | None:
    model = config.model_config
    folder = model.model  # Offline, vLLM puts the cached snapshot's folder here.
    if not os.path.exists(folder):
        if commit := getattr(model.revision, "resolved", None):
            return str(commit)
        if vllm.envs.VLLM_USE_MODELSCOPE or config.load_config.download_dir:
            return None
        # vLLM could not ask the Hub, and has loaded what the cache has.
        cached = try_get_local_file(model.model, "config.json", model.revision)
        folder = str(cached.parent) if isinstance(cached, Path) else ""
    snapshot = re.search(r"/models--[^/]+/snapshots/([0-9a-f]{40})/?$", folder)
    return snapshot[1] if snapshot else None


def _weight_files(path: Path) -> dict[str, Path]:
    if path.is_file():
        return {"": path}
    files = {
        str(file.relative_to(path)): file
        for file in path.rglob("*")
        if file.name.endswith(_WEIGHT_SUFFIXES + _CODE_SUFFIXES) and file.is_file()
    }
    # Hidden folders hold the caches of download tools, and Kubernetes's second copy of a volume.
    files = {name: file for name, file in files.items() if "/." not in f"/{name}"}
    return files if any(name.endswith(_WEIGHT_SUFFIXES) for name in files) else {}


def _content_digest(files: dict[str, Path]) -> str:
    with concurrent.futures.ThreadPoolExecutor(max_workers=8) as pool:
        digests = sorted(zip(files, pool.map(_file_digest, files.values()), strict=True))
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while data := file.read(8 << 20):
            digest.update(data)
    return digest.hexdigest()
