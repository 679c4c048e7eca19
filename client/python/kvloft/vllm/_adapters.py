"""Names for LoRA adapters that follow their content. The files are read on a thread of its own.

The engine does not say when it read an adapter's files. So only those that are older than the
engine are known to be what it has, and any other adapter gets a name that no other engine shares.
"""

from __future__ import annotations

import concurrent.futures
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvloft._weights import content_id, weight_files
from kvloft.vllm._support import logger

_MAX_ADAPTERS = 65_536
_LORA_SETTINGS = (
    "enable_mixed_moe_lora_format",
    "enable_tower_connector_lora",
    "lora_dtype",
    "target_modules",
)

_Stamps = dict[str, tuple[int, int]]  # For each file, when it last changed and its size.


@dataclass
class Adapter:
    name: str
    source: tuple[str, _Stamps]
    trusted: bool = True
    """False for good once its files have changed: the engine may have the old or the new."""


class Adapters:
    def __init__(self, lora_config: Any) -> None:
        self._settings = [getattr(lora_config, name, None) for name in _LORA_SETTINGS]
        self._started_ns = time.time_ns()
        self._known: dict[int, Adapter] = {}  # By vLLM's id.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "kvloft-adapters")

    def identify(self, lora_request: Any) -> concurrent.futures.Future[Adapter | None]:
        """None where the request must bypass the cache."""
        return self._thread.submit(self._identify, lora_request)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _identify(self, lora: Any) -> Adapter | None:
        path = Path(lora.lora_path).expanduser()
        adapter = self._known.get(lora.lora_int_id)
        try:
            source = lora.lora_path, _stamps(path)
            if adapter is None and len(self._known) < _MAX_ADAPTERS:
                adapter = self._known[lora.lora_int_id] = Adapter(self._name(lora, path), source)
            unchanged = adapter is not None and adapter.source == source
        except OSError as error:
            logger.warning("kvloft: cannot read the adapter %s: %s", lora.lora_name, error)
            return None
        if adapter is not None and adapter.trusted and (lora.load_inplace or not unchanged):
            adapter.trusted = False
            logger.warning(
                "kvloft: the adapter %s has been replaced, and its requests bypass the cache "
                "until it is loaded under a new id",
                lora.lora_name,
            )
        return adapter

    def _name(self, lora: Any, path: Path) -> str:
        content = content_id(path)
        if content is None or any(ns >= self._started_ns for ns, _ in _stamps(path).values()):
            return uuid.uuid4().hex
        return f"{content} {self._settings} {getattr(lora, 'is_3d_lora_weight', False)}"


def _stamps(path: Path) -> _Stamps:
    # Not the time of modification, which a copy may keep. A link may be turned to older files.
    return {
        name: (max(file.stat().st_ctime_ns, file.lstat().st_ctime_ns), file.stat().st_size)
        for name, file in weight_files(path).items()
    }
