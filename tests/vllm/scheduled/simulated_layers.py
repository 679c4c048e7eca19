"""vLLM's own attention layers without their kernels, so that the KV cache specs are its own."""

import types

import torch
from simulated_models import STATE_SHAPES
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models import ModelRegistry
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum


class NoKernel:
    supports_quant_query_input = False

    def __init__(self, *args, **kwargs):
        pass


class FlashBackend(FlashAttentionBackend):
    kernel_block_tokens = None  # The only size that the kernels take, if there is one.

    @staticmethod
    def get_impl_cls():
        return NoKernel

    @classmethod
    def get_supported_kernel_block_sizes(cls, *args, **kwargs):
        return [cls.kernel_block_tokens or MultipleOf(16)]


class LatentBackend(MLACommonBackend):
    @staticmethod
    def get_name():
        return "TRITON_MLA"


class LatentAttention(MLAAttention):
    def __init__(self, layer, cache_config):
        torch.nn.Module.__init__(self)
        self.num_kv_heads, self.head_size = 1, layer.head_size
        self.attn_backend, self.impl = LatentBackend, NoKernel()
        self.kv_cache_dtype = cache_config.cache_dtype
        self.sliding_window = self.indexer = self.topk_buffer_width = None
        self.kv_sharing_target_layer_name = None
        self.non_causal_multi_token_decode = False
        set_default_quant_scales(self, register_buffer=True)


class RecurrentLayer(MambaBase, torch.nn.Module):
    mamba_type = MambaAttentionBackendEnum.MAMBA2

    def __init__(self, config):
        torch.nn.Module.__init__(self)
        self._config = config

    def get_state_shape(self):
        return SimulatedHybrid.get_mamba_state_shape_from_config(self._config)

    def get_state_dtype(self):
        return SimulatedHybrid.get_mamba_state_dtype_from_config(self._config)


def add_layer(config, layer, name, shared_name):
    """Makes one rank's share of `layer` known to vLLM."""
    ranks = config.parallel_config.tensor_parallel_size
    options = {
        "num_heads": 8 // ranks,
        "num_kv_heads": max(layer.heads // ranks, 1),
        "head_size": layer.head_size,
        "scale": 1.0,
        "cache_config": config.cache_config,
        "prefix": name,
        "kv_sharing_target_layer_name": shared_name,
    }
    if layer.declaration:
        from declared_layers import DeclaredLayer  # An older vLLM cannot import it.

        module = DeclaredLayer(layer.declaration)
    elif layer.kind == "state":
        module = RecurrentLayer(config)
    elif layer.kind == "latent":
        module = LatentAttention(layer, config.cache_config)
    elif layer.kind == "chunked":
        module = ChunkedLocalAttention(attention_chunk_size=layer.reach, **options)
    else:
        module = Attention(per_layer_sliding_window=layer.reach or None, **options)
    module.is_draft_layer = layer.draft
    config.compilation_config.static_forward_context[name] = module


class SimulatedForCausalLM(torch.nn.Module):
    """Has what vLLM looks for in a model's class. It is never constructed."""

    supports_pp = supports_lora = True
    packed_modules_mapping = embedding_modules = types.MappingProxyType({})

    def __init__(self, *, vllm_config, prefix=""):
        raise NotImplementedError

    def embed_input_ids(self, input_ids): ...

    def forward(self, input_ids, positions, intermediate_tensors=None): ...

    def compute_logits(self, hidden_states): ...

    def make_empty_intermediate_tensors(self, batch_size, dtype, device): ...


class SimulatedHybrid(SimulatedForCausalLM):
    is_hybrid = has_inner_state = True

    @classmethod
    def get_mamba_state_shape_from_config(cls, config):
        ranks = config.parallel_config.tensor_parallel_size
        return tuple((first, split // ranks, *rest) for first, split, *rest in STATE_SHAPES)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, config):
        return torch.bfloat16, torch.float32


for model_class in (SimulatedForCausalLM, SimulatedHybrid):
    for prefix in ("", "Eagle"):
        ModelRegistry.register_model(prefix + model_class.__name__, model_class)
