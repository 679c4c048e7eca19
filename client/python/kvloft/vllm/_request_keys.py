"""A request's key chain: its tokens, and all else of the request that its KV depends on."""

from __future__ import annotations

import json
import uuid
from typing import Any

from kvloft._keys import MAX_KEYS, extend_chain
from kvloft.vllm._versions import lookahead_tokens

_MEDIA_SETTINGS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)


def can_be_keyed(request: Any) -> bool:
    return (
        request.prompt_token_ids is not None
        and request.prompt_embeds is None
        and not request.resumable  # Its prompt changes.
        and all(media.identifier for media in request.mm_features)
    )


class KeyScheme:
    """The keys of a request with only tokens and a salt are those of `kvloft.chain_keys`."""

    def __init__(self, config: Any, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._lookahead = lookahead_tokens(config)
        media = config.model_config.multimodal_config
        self._media_settings = [getattr(media, name, None) for name in _MEDIA_SETTINGS]
        # With no cache of its own, vLLM numbers the media in place of hashing them, and every
        # replica and restart gives the same numbers to other images.
        if (
            getattr(media, "mm_processor_cache_gb", None) == 0
            and not config.cache_config.enable_prefix_caching
        ):
            self._media_settings.append(uuid.uuid4().hex)

    def chunks(self, tokens: int) -> int:
        """How many keys that many tokens give."""
        return min(max(tokens - self._lookahead, 0) // self._chunk_tokens, MAX_KEYS)

    def extend(self, keys: list[bytes], request: Any, adapter: str, chunks: int) -> None:
        """Appends to `keys` until they are `chunks`. Raises for an id that is no token."""
        first = len(keys)
        tokens = request.all_token_ids[first * self._chunk_tokens : chunks * self._chunk_tokens]
        extras = None
        if adapter or self._lookahead or request.mm_features:
            extras = [self._extra(request, adapter, chunk) for chunk in range(first, chunks)]
        extend_chain(keys, tokens, self._chunk_tokens, request.cache_salt or "", extras)

    def _extra(self, request: Any, adapter: str, chunk: int) -> bytes:
        start, end = chunk * self._chunk_tokens, (chunk + 1) * self._chunk_tokens
        media = [  # Where an item begins is enough, since the keys are chained.
            (each.identifier, each.mm_position.offset, each.mm_position.length)
            for each in request.mm_features
            if start <= each.mm_position.offset < end + self._lookahead
        ]
        extra = {
            "adapter": adapter if chunk == 0 else "",
            "media": [media, self._media_settings] if media else None,
            "next": list(request.all_token_ids[end : end + self._lookahead]),
        }
        extra = {name: value for name, value in extra.items() if value}
        return json.dumps(extra, sort_keys=True, default=repr).encode() if extra else b""
