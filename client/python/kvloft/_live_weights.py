"""Computes a digest of the weights in a running engine, and notices when they may have changed.

Neither vLLM nor SGLang tells a cache of every update. So `watch_calls` wraps the methods that can
write weights, and `LiveWeights` hashes the model again after any of them has run. The hash decides
whether anything changed: a call that changed nothing costs one hash, and no hit.
"""

from __future__ import annotations

import functools
import inspect
import logging
import re
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from kvloft._tensor_hash import TensorHasher
from kvloft._weights import digest

# Every parameter is a weight. Kernels and quantisers also keep weights in buffers and in plain
# attributes, next to tensors that change with every request, and only the names tell them apart.
_WEIGHT_NAME = re.compile(
    r"(^|_)(w\d*|q?weights?|scales?|bias|alphas?|zp|q?zeros|g_idx|packed|cpu_linear|handler)(_|$)",
    re.IGNORECASE,
)
_CHANGING_NAME = re.compile(
    r"cache|(^|_)buf|workspace|scratch|lora|stacked|topk|expert_load|counter|loader|_hook"
    r"|^(packed_rows|fp8_scales)$",
    re.IGNORECASE,
)
# These attributes hold objects that are not modules, but may have weights of their own.
_HOLDER_NAME = re.compile(r"quant_method|scheme|kernel|_linear$|quant_config|precision_config")
_MAX_DEPTH = 5
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


class _WatchedCalls:
    """Counts the watched calls of the whole process, on any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.starts_and_ends = 0
        self.running = 0

    def count(self, step: int) -> None:
        with self._lock:
            self.running += step
            self.starts_and_ends += 1


_calls = _WatchedCalls()


def watch_calls(cls: type, names: Iterable[str]) -> None:
    """Makes every `LiveWeights` hash again after a call of one of these methods, if they exist."""
    for name in names:
        for owner in cls.__mro__:
            method = vars(owner).get(name)
            if inspect.isfunction(method) and not hasattr(method, "_kvloft_watched"):
                setattr(owner, name, _watched(method))


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        _calls.count(1)
        try:
            return method(*args, **kwargs)
        finally:  # An update that fails may have written a part of the weights.
            _calls.count(-1)

    vars(call)["_kvloft_watched"] = True
    return call


def nearest_caller(matches: Callable[[Any], bool]) -> Any:
    """Returns the nearest `self` on the stack that matches, or None.

    Neither engine passes its model or scheduler to a cache, so the adapters find them this way.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and matches(frame.f_locals.get("self")):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


class LiveWeights:
    """The digest of one rank's models. Call it on the thread that runs them.

    `models` returns them by their roles. `read` takes the name of an object that was found among
    the weights and the object, and gives a tensor or a string to hash in its place, or None.
    """

    def __init__(
        self,
        models: Callable[[], Mapping[str, Any]],
        logger: logging.Logger,
        read: Callable[[str, Any], Any] = lambda name, value: None,
    ) -> None:
        self._models = models
        self._logger = logger
        self._read = read
        self._seen_calls = _calls.starts_and_ends
        # The names of the weights that are not parameters, fixed at the first hash. A model may
        # derive more when it first needs them, and the digest must not depend on the requests that
        # it has served.
        self._attributes: set[str] | None = None
        self.last_digest = self._hash()

    @property
    def is_stale(self) -> bool:
        return self._seen_calls != _calls.starts_and_ends

    def invalidate(self) -> None:
        """Makes the next `digest` hash again."""
        self._seen_calls = -1

    def digest(self, in_flux: bool = False) -> str:
        """Returns the current digest, or a random one while an update is under way (`in_flux`)."""
        calls = _calls.starts_and_ends
        if calls != self._seen_calls:
            self.last_digest = uuid.uuid4().hex if in_flux or _calls.running else self._hash()
            self._seen_calls = calls
        return self.last_digest

    def _hash(self) -> str:
        try:
            return self._hash_or_raise()
        # The GPU may be out of memory, or a kind of tensor unknown. The engine must go on.
        except Exception:
            self._logger.exception("kvloft: cannot hash the weights, so they count as new ones")
            return uuid.uuid4().hex

    def _hash_or_raise(self) -> str:
        weights, hasher = list(self._weights()), TensorHasher()
        if self._attributes is None:
            self._attributes = {name for name, _, is_parameter in weights if not is_parameter}
        known: dict[int, str] = {}  # By `id`, so that tied weights are hashed once.
        entries = set()
        for name, value, is_parameter in weights:
            if is_parameter or name in self._attributes:
                if id(value) not in known:
                    known[id(value)] = value if isinstance(value, str) else hasher.hash(value)
                entries.add((name, known[id(value)]))
        return digest(sorted(entries))

    def _weights(self) -> Iterator[tuple[str, Any, bool]]:
        """Yields the name of each weight, its tensor or string, and whether it is a parameter."""
        for role, model in self._models().items():
            for path, module in model.named_modules(prefix=role):
                if hasattr(type(module), "load_weights"):
                    watch_calls(type(module), ["load_weights"])
                # An engine that serves LoRA adapters wraps its layers, and has the same weights.
                path = path.replace(".base_layer", "")
                for name, parameter in module._parameters.items():
                    for found in self._within(f"{path}.{name}", parameter, True, 0):
                        yield *found, True
                for name, value in _attributes(module):
                    for found in self._attribute(path, name, value, False, 0):
                        yield *found, False

    def _attribute(
        self, path: str, name: str, value: Any, is_weight: bool, depth: int
    ) -> Iterator[tuple[str, Any]]:
        if isinstance(value, float):  # Attention kernels take the KV scales as plain numbers.
            if name.endswith("scale_float"):
                yield f"{path}.{name}", repr(value)
        elif not isinstance(value, int | str | None):
            is_weight = is_weight or _is_weight_name(name)
            if (is_weight or _HOLDER_NAME.search(name)) and not _CHANGING_NAME.search(name):
                yield from self._within(f"{path}.{name}", value, is_weight, depth)

    def _within(
        self, path: str, value: Any, is_weight: bool, depth: int
    ) -> Iterator[tuple[str, Any]]:
        if depth > _MAX_DEPTH or isinstance(value, torch.nn.Module | type):
            return
        if (readable := self._read(path, value)) is not None:
            yield path, readable
        elif isinstance(value, torch.Tensor) and not _inner_tensors(value):
            if is_weight:
                yield path, value
        else:
            for name, member in _members(value):
                yield from self._attribute(path, str(name), member, is_weight, depth + 1)


@functools.cache
def _is_weight_name(name: str) -> bool:
    return _WEIGHT_NAME.search(name) is not None


def _attributes(module: Any) -> Iterator[tuple[str, Any]]:
    """A module's buffers and plain attributes. A buffer that checkpoints hold is a weight."""
    for name, buffer in module._buffers.items():
        is_saved = name not in module._non_persistent_buffers_set
        yield f"weight_{name}" if is_saved else name, buffer
    yield from (each for each in vars(module).items() if each[0] not in _MODULE_INTERNALS)


def _inner_tensors(tensor: Any) -> list[tuple[Any, Any]]:
    """The parts of a tensor subclass that has no memory of its own, as TorchAO's and GGUF's."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [(name, getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    parts = vars(tensor).get("partitions") or vars(tensor).get("data_container")
    return list(_members(parts)) if parts else []


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, torch.Tensor):
        return _inner_tensors(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if inspect.isfunction(value):  # A layer's packed weights may live only in a closure.
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        captured = [(name, cell.cell_contents) for name, cell in cells if _is_filled(cell)]
        return [*captured, *enumerate(value.__defaults__ or ())]
    return () if inspect.ismodule(value) else getattr(value, "__dict__", {}).items()


def _is_filled(cell: Any) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True
