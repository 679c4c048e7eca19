"""Finds a rank's models in vLLM's worker, and gives the digest of their weights at each step.

vLLM gives a connector no reference to the worker, but the worker is always among the callers of
`register_kv_caches`. It is the nearest `self` on the stack that has an attribute `model_runner`.
So a simulated rank presents a model by setting, before it registers its KV cache,

    self.model_runner = types.SimpleNamespace(model=torch_module)

A draft model is `model_runner.speculator.model`. The rank then changes the weights through the
module's `load_weights`, or through a method of its own class with one of the names below.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch

from kvloft._live_weights import LiveWeights, nearest_caller, watch_calls
from kvloft.vllm._hidden_weights import HiddenWeights, hash_when_packed
from kvloft.vllm._support import logger

# The methods of the worker, its model runner and its weight-transfer engine that may write weights.
_UPDATING_CALLS = (
    "apply_model",
    "apply_sparse_weight_patches",
    "checkpoint_restore",
    "elastic_ep_execute",
    "finish_weight_update",
    "load_model",
    "receive_sparse_weights",
    "receive_weights",
    "reload_weights",
    "reset_weights",
    "start_draft_weight_update",
    "start_weight_update",
    "update_weights",
    "wake_up",
)
_SLEEP_TAGS = ("weights", "kv_cache")

# vLLM imports the connector while it checks its configuration, before it loads the model.
hash_when_packed()


class WeightWatch:
    """Make it within `register_kv_caches`, and call it only on the model's thread."""

    def __init__(self, vllm_config: Any) -> None:
        self._worker = nearest_caller(is_worker)
        self.sees_weights = self._worker is not None and bool(self._models())
        if not self.sees_weights:
            return
        self._watch_calls(vllm_config)
        self._sleeping_tags: set[str] = set()
        if vllm_config.device_config.device_type != "cpu":  # The CPU's worker frees nothing.
            self._watch_sleep()
        self._record_models()
        hidden = HiddenWeights(vllm_config.model_config.dtype)
        self._weights = LiveWeights(self._models, logger, hidden)

    def digest(self) -> str:
        """Returns the weights' current digest. It hashes them only if they may have changed."""
        if not self.sees_weights:
            return ""
        # The memory is unmapped during a sleep, and nothing is computed until all of it is back.
        if self._sleeping_tags:
            return self._weights.last_digest
        runner = self._worker.model_runner
        if runner.model is not self._model() or _draft(runner) is not self._draft():
            self._record_models()
            self._weights.invalidate()
        return self._weights.digest(getattr(self._worker, "_weight_update_active", False))

    def invalidate(self) -> None:
        """Makes the next `digest` hash the weights, which may have been written directly."""
        if self.sees_weights:
            self._weights.invalidate()

    def _models(self) -> dict[str, Any]:
        runner = self._worker.model_runner
        models = {"model": getattr(runner, "model", None), "draft": _draft(runner)}
        models = {role: _unwrapped(model) for role, model in models.items()}
        return {role: each for role, each in models.items() if isinstance(each, torch.nn.Module)}

    def _record_models(self) -> None:
        """The references are weak, so that a model that is replaced gives its memory back."""
        runner = self._worker.model_runner
        self._model, self._draft = _weak(runner.model), _weak(_draft(runner))

    def _watch_calls(self, vllm_config: Any) -> None:
        worker = self._worker
        for each in worker, worker.model_runner, vars(worker).get("weight_transfer_engine"):
            watch_calls(type(each), _UPDATING_CALLS)
        # Reinforcement learning frameworks add methods to the worker, under names of their own.
        extension = vllm_config.parallel_config.worker_extension_cls.rpartition(".")[2]
        for cls in type(worker).__mro__:
            if cls.__name__ == extension:
                watch_calls(cls, [name for name in dir(cls) if not name.startswith("_")])

    def _watch_sleep(self) -> None:
        def sleep(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)  # An engine whose sleep is refused goes on serving.
            self._sleeping_tags.update(_SLEEP_TAGS)
            return result

        def discard(call: Callable[..., Any], tags: Collection[str]) -> Any:
            result = call(tags)
            self._sleeping_tags.update(tags)
            return result

        def wake_up(call: Callable[..., Any], tags: Collection[str] | None = None) -> Any:
            result = call(tags)
            self._sleeping_tags -= self._sleeping_tags if tags is None else set(tags)
            return result

        for wrapper in sleep, discard, wake_up:
            if call := getattr(self._worker, wrapper.__name__, None):
                setattr(self._worker, wrapper.__name__, functools.partial(wrapper, call))


def is_worker(caller: Any) -> bool:
    return getattr(caller, "__dict__", {}).get("model_runner") is not None


def _draft(runner: Any) -> Any:
    """The V2 model runner has a speculator, and V1 a drafter. Those for n-grams have no model."""
    holder = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
    return getattr(holder, "model", None)


def _unwrapped(model: Any) -> Any:
    """The V1 model runner wraps its models in objects that replay CUDA graphs."""
    while hasattr(type(model), "unwrap"):
        model = model.unwrap()
    return model


def _weak(value: Any) -> Callable[[], Any]:
    return (lambda: None) if value is None else weakref.ref(value)
