"""Identifies a request's images, audio and video by their content.

vLLM gives each media item an `identifier`. That is usually a hash of the item, but a client may
choose it by sending a `uuid`, and the scheduler cannot tell which it is. So the connector hashes
the tensors that the encoder will read, on a background thread, and puts both into the keys.

vLLM's own encoder cache and prefix cache go by the identifier alone. Once an identifier has stood
for two different items on this engine, the KV of a request may come from either item, so every
request with that identifier bypasses the cache.

Only the scheduler's thread may call this module.
"""

from __future__ import annotations

import concurrent.futures
import hashlib
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kvloft.vllm._support import logger

# An identifier is remembered until this many others have been seen, plus one for each block of the
# KV cache. By then vLLM's caches have normally evicted what they held under it.
_MIN_REMEMBERED_IDENTIFIERS = 65_536


@dataclass
class _Content:
    """What one identifier has stood for on this engine."""

    digest: str | None = None
    """The digest of the first item that had the identifier."""
    trusted: bool = True
    """Becomes False once the identifier has come with different or unreadable content."""
    last_item: weakref.ref[Any] | None = None
    last_check: concurrent.futures.Future[None] | None = None


class RequestMedia:
    """The media items of one request, in the order of its `mm_features`."""

    def __init__(self, contents: list[_Content]) -> None:
        self._contents = contents
        self._own_checks = [content.last_check for content in contents]

    @property
    def is_hashed(self) -> bool:
        return all(check is None or check.done() for check in self._own_checks)

    def digests(self) -> list[str] | None:
        """Returns None if the request must bypass the cache. Call it once `is_hashed` is true."""
        digests = [each.digest for each in self._contents if each.trusted and each.digest]
        return digests if len(digests) == len(self._contents) else None

    @property
    def may_store(self) -> bool:
        """False while a later request with one of these identifiers has yet to be compared.

        That request may run first, and leave its own item in vLLM's caches for this one to use.
        """
        return all(
            (each.last_check is None or each.last_check.done()) and each.trusted
            for each in self._contents
        )


class MediaDigests:
    """Hashes the media of every request, and remembers what each identifier has stood for."""

    def __init__(self, config: Any, kv_cache_blocks: int) -> None:
        # Such an engine fetches the encoder's output from another engine, by the identifier alone.
        encoder_transfer = config.ec_transfer_config
        self._fetches_encoder_output = bool(encoder_transfer and encoder_transfer.is_ec_consumer)
        self._capacity = _MIN_REMEMBERED_IDENTIFIERS + kv_cache_blocks
        self._contents: OrderedDict[str, _Content] = OrderedDict()  # Least recently used first.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "kvloft-media")

    def identify(self, request: Any) -> RequestMedia:
        """Starts hashing. Pass it every request, since all of them fill vLLM's own caches."""
        return RequestMedia([self._identify(feature) for feature in request.mm_features])

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _identify(self, feature: Any) -> _Content:
        content = self._contents.setdefault(feature.identifier, _Content())
        self._contents.move_to_end(feature.identifier)
        if len(self._contents) > self._capacity:
            self._contents.popitem(last=False)
        if not feature.identifier or self._fetches_encoder_output or not _has_tensors(feature):
            content.trusted = False
        # vLLM's processor cache hands out the same object again, which needs no second hash.
        elif content.trusted and not (content.last_item and content.last_item() is feature.data):
            content.last_item = weakref.ref(feature.data)
            content.last_check = self._thread.submit(_check, content, feature.data)
        return content


def _has_tensors(feature: Any) -> bool:
    """With `--mm-processor-cache-type shm`, the scheduler gets only an item's address."""
    is_metadata_only = getattr(feature, "is_metadata_only", False)
    return bool(feature.data) and "address" not in feature.data and not is_metadata_only


def _check(content: _Content, item: Any) -> None:
    """Compares an item with the first one that had its identifier. Runs on the hashing thread."""
    try:
        digest = _content_digest(item)
    except Exception as error:  # Such as a kind of value that is new. The engine goes on.
        logger.warning("kvloft: cannot hash a media item, so it bypasses the cache: %s", error)
        content.trusted = False
        return
    content.digest = content.digest or digest
    if content.trusted and digest != content.digest:
        content.trusted = False
        logger.warning(
            "kvloft: two different media items have one uuid, so requests with it bypass the cache"
        )


def _content_digest(item: Any) -> str:
    hashed = hashlib.sha256()
    for part in _serialized([[name, item[name].data] for name in sorted(item)]):
        hashed.update(part)
    return hashed.hexdigest()


def _serialized(value: Any) -> Iterator[Any]:
    """Yields the bytes of nested tensors, each after a header from which its length follows."""
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype} {tuple(value.shape)}\n".encode()
        if value.numel():
            flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
            yield flat.view(torch.uint8).numpy()
    elif isinstance(value, list | tuple):
        yield f"list of {len(value)}\n".encode()
        for each in value:
            yield from _serialized(each)
    elif isinstance(value, int | float | str | bytes):
        yield f"{value!r}\n".encode()
    else:
        raise TypeError(f"it contains a {type(value).__name__}")
