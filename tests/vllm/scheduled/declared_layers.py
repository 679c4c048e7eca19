"""Layers that are no more than what they declare to vLLM's KV cache manager. From vLLM 0.35.

They stand for layers whose own classes cannot be made without GPU libraries. A declaration is plain
data, so that one taken from a real model can be kept in a file.
"""

import dataclasses
import enum

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers

_ENUMS = {
    each.__name__: each for each in (kv.KVQuantMode, kv.SparseCacheRole, MambaAttentionBackendEnum)
}


class DeclaredLayer(torch.nn.Module, AttentionLayerBase):
    def __init__(self, declaration):
        super().__init__()
        self.kv_sharing_target_layer_name = None
        self._declaration = declaration
        self._backend = _backend(declaration["backend"], _value(declaration["kernel_blocks"]))

    def get_attn_backend(self):
        return self._backend

    def get_kv_cache_config(self, config):
        declared = self._declaration
        fields = {"block_size": config.cache_config.block_size} | _value(declared["spec"])
        manager, params = getattr(managers, declared["manager"]), declared["params"]
        if manager is managers.DFlashSlidingWindowManager:
            params = params | {
                "num_speculative_tokens": config.num_speculative_tokens,
                "max_in_flight_steps": config.max_concurrent_batches,
                "num_lookahead_tokens": config.num_lookahead_tokens,
            }
        return manager.layer_config(getattr(kv, declared["spec_class"])(**fields), **params)


def _backend(name, kernel_block_sizes):
    class DeclaredBackend(AttentionBackend):
        @staticmethod
        def get_name():
            return name

        @staticmethod
        def get_supported_kernel_block_sizes(*args, **kwargs):
            return list(kernel_block_sizes)

    return DeclaredBackend


def declaration_of(name, module, group):
    """What a real layer has become in vLLM's plan of the KV cache."""
    spec, backend = group.kv_cache_specs[name], module.get_attn_backend()
    spec_class = next(each for each in type(spec).__mro__ if each.__module__ == kv.__name__)
    fields = _changed_fields(spec, spec_class)
    fields.pop("component_specs", None)  # They only name the parts of a state.
    plain = spec_class(**fields)
    assert kv.compute_layer_kv_cache_shape_bytes(plain, 1) == (
        kv.compute_layer_kv_cache_shape_bytes(spec, 1)
    ), f"{type(spec).__name__} cannot be declared as a {spec_class.__name__}"
    params = group.manager_config.params
    return {
        "manager": group.manager_cls.__name__,
        "params": _changed_fields(params, type(params)),
        "spec_class": spec_class.__name__,
        "spec": _data(fields),
        "backend": backend.get_name(),
        "kernel_blocks": _data(backend.get_supported_kernel_block_sizes_for_layers(spec, [name])),
    }


def _changed_fields(value, value_class):
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value_class)
        if getattr(value, field.name) != field.default
    }


def _data(value):
    """As JSON can hold it. A string with a dot or a star stands for an object."""
    if isinstance(value, dict):
        return {name: _data(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_data(each) for each in value]
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, MultipleOf):
        return f"{value.base}*"
    return str(value) if isinstance(value, torch.dtype) else value


def _value(data):
    if isinstance(data, dict):
        return {name: _value(each) for name, each in data.items()}
    if isinstance(data, list):
        return tuple(_value(each) for each in data)
    if isinstance(data, str) and data.endswith("*"):
        return MultipleOf(int(data[:-1]))
    if isinstance(data, str) and "." in data:
        owner, name = data.split(".")
        return getattr(torch, name) if owner == "torch" else _ENUMS[owner][name]
    return data
