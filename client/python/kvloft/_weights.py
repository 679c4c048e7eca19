"""Computes ids of weights and configurations from their content, whatever their path or age."""

from __future__ import annotations

import concurrent.futures
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# These decide what is computed from the weights, and are not in the model's configuration.
_COMPANION_SUFFIXES = (".index.json", ".py", "adapter_config.json", "processor_config.json")
# With these, the libraries beneath either engine multiply 32-bit matrices at a lower precision.
_PRECISION_VARIABLES = (
    "DNNL_DEFAULT_FPMATH_MODE",
    "HIPBLASLT_ALLOW_TF32",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()


def precision_variables() -> dict[str, str]:
    values = {name: os.environ.get(name, "").upper() for name in _PRECISION_VARIABLES}
    return {name: value for name, value in values.items() if value not in ("", "0", "STRICT")}


def kernels_field(chosen: Mapping[str, object]) -> dict[str, str]:
    """A fingerprint's field for the settings that choose kernels. Default settings have none."""
    if not chosen:
        return {}
    text = json.dumps(chosen, sort_keys=True, default=str)
    # The daemon bounds a fingerprint's length, and a short one stays readable in `kvloft status`.
    return {"kernels": text if len(text) <= 200 else digest(text)}


def without_origin(config: Any) -> Any:
    """Strips the path and the library's version from a model's configuration."""
    if not isinstance(config, dict):
        return config
    return {
        str(name): without_origin(item)
        for name, item in config.items()
        if name not in ("_name_or_path", "name_or_path", "transformers_version")
    }


def snapshot_commit(folder: str) -> str | None:
    """The commit of a folder in the Hugging Face cache, or None for any other."""
    snapshot = re.search(r"/models--[^/]+/snapshots/([0-9a-f]{40})/?$", folder)
    return snapshot[1] if snapshot else None


def content_id(path: str | os.PathLike[str]) -> str | None:
    """The SHA-256 of the weights in a file or a folder, or None if there are none."""
    files = _weight_files(Path(path))
    if not files:
        return None
    with concurrent.futures.ThreadPoolExecutor(max_workers=8) as pool:
        return digest(sorted(zip(files, pool.map(_file_digest, files.values()), strict=True)))


def changed_at_ns(path: str | os.PathLike[str]) -> int:
    """Returns when the weights at `path` last changed, by a write, a rename or a new link.

    It uses the files' ctime, because a copy may preserve their mtime.
    """
    path = Path(path).absolute()
    names = [path, *_weight_files(path).values()] if path.exists() else []
    links = [parent for parent in path.parents if parent.is_symlink()]
    statuses = [*map(os.stat, names), *map(os.lstat, names + links)]
    return max((status.st_ctime_ns for status in statuses), default=0)


def _weight_files(path: Path) -> dict[str, Path]:
    """The weights in a file or a folder and their companions, by their names within it."""
    if path.is_file():
        return {"": path}
    files = {
        str(file.relative_to(path)): file
        for file in path.rglob("*")
        if file.name.endswith(_WEIGHT_SUFFIXES + _COMPANION_SUFFIXES) and file.is_file()
    }
    # Hidden folders hold the caches of download tools, and Kubernetes's second copy of a volume.
    files = {name: file for name, file in files.items() if "/." not in f"/{name}"}
    return files if any(name.endswith(_WEIGHT_SUFFIXES) for name in files) else {}


def _file_digest(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while data := file.read(8 << 20):
            hashed.update(data)
    return hashed.hexdigest()
