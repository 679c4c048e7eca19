"""Keeps kvloft from making a multimodal vLLM server accept embeddings from its clients.

vLLM takes any KV consumer for the decode side of disaggregated prefill. It therefore turns on
`enable_mm_embeds`, which is unsafe with untrusted clients, and lets requests omit the tensors.
kvloft needs neither. vLLM has no hook for saying so, so this module wraps the method that decides.

It lies outside `kvloft.vllm`, because every vLLM process runs it and must not import the connector.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

_METHOD = "_resolve_mm_embedding_inputs"


def prevent_embedding_inputs() -> None:
    """Call it as early as possible. A second call does nothing."""
    from vllm.config import VllmConfig

    resolve = getattr(VllmConfig, _METHOD, None)  # An older vLLM does not turn embeddings on.
    if resolve is None or hasattr(resolve, "hides_kvloft"):
        return

    @functools.wraps(resolve)
    def resolve_without_kvloft(config: Any) -> None:
        transfer = config.kv_transfer_config
        if _only_kvloft_consumes(transfer):
            config.kv_transfer_config = None
        try:
            resolve(config)
        finally:
            config.kv_transfer_config = transfer

    vars(resolve_without_kvloft)["hides_kvloft"] = True
    setattr(VllmConfig, _METHOD, resolve_without_kvloft)
    if (config := _held_by_a_caller(VllmConfig)) is not None:
        _resolve_again(config)


def _resolve_again(config: Any) -> None:
    """Undoes vLLM's decision. Without the plugin, vLLM imports kvloft only after it has decided."""
    media = config.model_config and config.model_config.multimodal_config
    widened = getattr(media, "allow_missing_mm_embeddings", False)
    if not widened or not _only_kvloft_consumes(config.kv_transfer_config):
        return
    # vLLM has overwritten the user's own choice, which only the engine's arguments still have.
    arguments_class = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    arguments = arguments_class and _held_by_a_caller(arguments_class)
    media.enable_mm_embeds = bool(arguments and arguments.enable_mm_embeds)
    getattr(config, _METHOD)()


def _only_kvloft_consumes(transfer: Any) -> bool:
    if transfer is None:
        return False
    connectors = list(_connectors(vars(transfer)))
    others = [each for each in connectors if each.get("kv_connector") != "KvloftConnector"]
    return len(others) < len(connectors) and all(
        each.get("kv_role") == "kv_producer" for each in others
    )


def _connectors(fields: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The fields of each connector, with a MultiConnector's children in its place."""
    if fields.get("kv_connector") != "MultiConnector":
        yield fields
        return
    for child in (fields.get("kv_connector_extra_config") or {}).get("connectors", ()):
        yield from _connectors(child)


def _held_by_a_caller(wanted: type) -> Any:
    """The nearest local variable of that class on the stack, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_locals is not frame.f_globals:
            for value in frame.f_locals.values():
                if issubclass(type(value), wanted):
                    return value
        frame = frame.f_back
    return None
