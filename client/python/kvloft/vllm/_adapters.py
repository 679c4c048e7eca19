"""Identifies LoRA adapters by the content of their files, which a background thread reads.

The engine does not say when it read an adapter's files. So only those that are older than the
engine are known to be what it has, and any other adapter gets a name that no other engine shares.
So do all adapters where they may be replaced at run time, which no connector is told of.
"""

from __future__ import annotations

import concurrent.futures
import os
import uuid
from dataclasses import dataclass
from typing import Any

import vllm

from kvloft._weights import changed_at_ns, content_id
from kvloft.vllm._fingerprint import started_at_ns
from kvloft.vllm._support import logger

_MAX_ADAPTERS = 65_536
_LORA_SETTINGS = (
    "enable_mixed_moe_lora_format",
    "enable_tower_connector_lora",
    "lora_dtype",
    "target_modules",
)


@dataclass
class Adapter:
    name: str
    source: tuple[str, int]
    """Its path, and when that last changed."""
    by_content: bool
    """False if the name is random, and stands only for vLLM's id of the adapter on this engine."""
    trusted: bool = True
    """Becomes False once its files have changed, since the engine may have either version."""


class Adapters:
    def __init__(self, config: Any) -> None:
        self._settings = [getattr(config.lora_config, name, None) for name in _LORA_SETTINGS]
        self._started_ns = started_at_ns(config)
        self._known: dict[int, Adapter] = {}  # By vLLM's id.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "kvloft-adapters")

    def identify(self, lora_request: Any) -> concurrent.futures.Future[Adapter | None]:
        """Starts identifying the adapter. A result of None means that it bypasses the cache."""
        return self._thread.submit(self._identify, lora_request)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _identify(self, lora: Any) -> Adapter | None:
        path = os.path.expanduser(lora.lora_path)
        adapter = self._known.get(lora.lora_int_id)
        try:
            source = path, changed_at_ns(path)
            if adapter is None and len(self._known) < _MAX_ADAPTERS:
                name = self._content_name(lora, path)
                adapter = Adapter(name or uuid.uuid4().hex, source, by_content=bool(name))
                self._known[lora.lora_int_id] = adapter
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

    def _content_name(self, lora: Any, path: str) -> str | None:
        content = None if vllm.envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING else content_id(path)
        if content is None or changed_at_ns(path) >= self._started_ns:
            return None
        return f"{content} {self._settings} {getattr(lora, 'is_3d_lora_weight', False)}"
