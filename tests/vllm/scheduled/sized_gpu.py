"""A rank whose KV cache vLLM sizes and allocates as on an NVIDIA GPU, from a count of free bytes.

The sizing, the extensible cache and its views are vLLM's own code, called in the order of its GPU
worker. Only the driver's calls, and what the model and its warm-up take, are simulated.
"""

import copy
import ctypes
import mmap
import os
import types
from unittest import mock

import scheduled_engine
import torch
from simulated_rank import Rank
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils import extensible_tensor
from vllm.v1.worker import extensible_kv_cache as extensible
from vllm.v1.worker import utils as worker_utils

from kvloft.vllm import KvloftConnector

GRANULE_BYTES = 2 << 20
ACTIVATION_BYTES = 1 << 30
UUID = "00010203-0405-0607-0809-0a0b0c0d0e0f"
_MAP_NORESERVE = 0x4000


class Sized(Exception):
    """Ends the start of an engine whose cache is too large to allocate."""


class SizedGpu:
    """Every engine that starts afterwards has one such GPU. It is also the driver of that GPU."""

    def __init__(self, monkeypatch):
        self.total_bytes, self.model_bytes = 80 << 30, 20 << 30
        self.others_bytes = 0
        """What other processes hold."""
        self.can_export = True
        self.allocates = False
        self.allocations = {}  # By handle: its size, and how it can be exported.
        self.torch_limit_bytes = None
        self._reservations = []
        monkeypatch.setattr(scheduled_engine, "Rank", lambda *args: SizedRank(self, *args))
        monkeypatch.setattr(extensible_tensor, "get_vmm_driver", lambda: self)
        monkeypatch.setattr(extensible_tensor, "uint8_tensor_from_ptr", _host_tensor)
        monkeypatch.setattr(extensible_tensor._VirtualBuffer, "free", lambda _: None)
        platform = type(current_platform)
        monkeypatch.setattr(platform, "free_device_memory", lambda *_: self.free_bytes)
        monkeypatch.setattr(platform, "has_device_capability", lambda *_: False)
        for name in "synchronize", "empty_cache":
            monkeypatch.setattr(torch.accelerator, name, lambda *_: None)
        monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda _: self.model_bytes)
        properties = types.SimpleNamespace(uuid=UUID)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(extensible.gc, "collect", lambda: 0)
        monkeypatch.setattr(extensible.ExtensibleKVCache, "set_torch_memory_limit", self._limit)
        resolve = VllmConfig._resolve_extensible_kv_cache
        monkeypatch.setattr(VllmConfig, "_resolve_extensible_kv_cache", _on_cuda(resolve))
        for name in "kv_cache_access", "get_required_kvcache_layout":
            monkeypatch.setattr(KvloftConnector, name, _on_cuda(getattr(KvloftConnector, name)))

    @property
    def free_bytes(self):
        cache_bytes = sum(size for size, _ in self.allocations.values())
        return self.total_bytes - self.others_bytes - self.model_bytes - cache_bytes

    def _limit(self, size_bytes):
        self.torch_limit_bytes = size_bytes

    # The driver's calls.

    def granularity(self, device):
        return GRANULE_BYTES

    def reserve(self, size):
        self._reservations.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._reservations[-1]))

    def create(self, size, device, handle_types):
        assert size <= self.free_bytes, "the GPU is out of memory"
        self.allocations[handle := object()] = size, handle_types
        return handle

    def release(self, handle):
        del self.allocations[handle]

    ensure_context = map = unmap = set_access = staticmethod(lambda *_: None)


def _host_tensor(address, size_bytes, device):
    return torch.frombuffer((ctypes.c_char * size_bytes).from_address(address), dtype=torch.uint8)


def _on_cuda(decide):
    """Only for one decision, since the rest of vLLM would go on to import its kernels."""

    def call(config):
        device = getattr(config, "device_config", types.SimpleNamespace(device_type=""))
        with (
            mock.patch.multiple(current_platform, is_cuda=lambda: True, is_cuda_alike=lambda: True),
            mock.patch.object(device, "device_type", "cuda"),
        ):
            return decide(config)

    return call


class SizedRank(Rank):
    device = torch.device("cuda", 0)

    def __init__(self, gpu, *args):
        os.environ.pop("VLLM_KV_CACHE_LAYOUT", None)  # vLLM and the connector choose it.
        self._gpu, self._cache = gpu, None
        gpu.allocations.clear()
        super().__init__(*args)
        self.init_free_memory = gpu.total_bytes - gpu.others_bytes

    def extensible_kv_cache_unsupported_reason(self):
        exports = extensible.kv_cache_export_handle_types(self.vllm_config)
        return "its memory cannot be exported" if exports and not self._gpu.can_export else None

    def disable_extensible_kv_cache(self):
        self.vllm_config.cache_config.enable_extensible_kv_cache = False

    def determine_available_memory(self):
        config, gpu = self.vllm_config.cache_config, self._gpu
        memory = types.SimpleNamespace(
            total_memory=gpu.total_bytes, free_memory=self.init_free_memory
        )
        self._requested_bytes = worker_utils.request_memory(memory, config)
        estimate_bytes = self._requested_bytes - gpu.model_bytes - ACTIVATION_BYTES
        return config.kv_cache_memory_bytes or estimate_bytes

    def initialize_from_config(self, cache_configs):
        config, self._planned = self.vllm_config, cache_configs[self.index]
        if not config.cache_config.enable_extensible_kv_cache:
            return
        self._layout = config.cache_config.get_resolved_kv_cache_layout()
        self._registers = extensible.registers_kv_cache_memory(config)
        self._planned = extensible.pad_kv_cache_segments(
            self._planned, self._layout, GRANULE_BYTES, registers_memory=self._registers
        )
        handle_types = extensible.kv_cache_export_handle_types(config)
        self._cache = extensible.ExtensibleKVCache(
            self._planned, self.device, self._layout, handle_types
        )
        self._cache.allocate(self._cache.size)
        self._cache.reserved_headroom_bytes = ACTIVATION_BYTES

    def compile_or_warm_up_model(self):
        if self._cache is None:
            raise Sized
        blocks = extensible.measure_kv_cache_blocks(
            self._cache,
            self.vllm_config,
            self.device,
            init_free_memory=self.init_free_memory,
            requested_memory=self._requested_bytes,
        )
        return types.SimpleNamespace(language_model=0, encoder=0, num_kv_blocks=blocks)

    def extend_kv_cache(self, blocks):
        if not self._gpu.allocates:
            raise Sized
        final = copy.copy(self._planned)
        final.num_blocks = blocks
        final.kv_cache_tensors = self._cache.committed_kv_cache_tensors(final, self._layout, blocks)
        self._cache.commit(blocks, defragment=self._registers, shrink=True)
        super().initialize_from_config({self.index: final})

    def _allocate(self, cache_config):
        planned = copy.copy(self._planned)
        planned.num_blocks = cache_config.num_blocks
        return self._cache.committed_views(planned, self._layout)
