"""Starts vLLM's engine core and the connector on a real model that has no weights.

Import `pretended_gpu` first. The model is constructed on the meta device, and its KV cache is
allocated in host memory that is never touched. No forward pass runs.
"""

import contextlib
import copy
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from daemon import wait_until
from declared_layers import declaration_of
from pretended_gpu import WithoutMemory
from scheduled_engine import ScheduledEngine, kvloft_connector
from simulated_models import Model
from simulated_rank import Rank
from vllm.config import replace
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import extensible_kv_cache
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

import kvloft
from kvloft.vllm import _geometry, _layout
from kvloft.vllm._messages import SetUp

_KV_CACHE_BYTES = 20 << 30
_MAP_NORESERVE = 0x4000


class NotBuilt(Exception):
    """vLLM has failed before it came to the KV cache. The cause says why."""


@dataclass(frozen=True)
class Checkpoint(Model):
    folder: Path = Path()
    hides_connector: bool = False  # From the model's constructor.

    def write(self, folder, draft=False):
        return str(self.folder)


def _construct(config):
    layers = config.compilation_config.static_forward_context
    init_workspace_manager(torch.device("meta"))
    with torch.device("meta"), WithoutMemory():
        modules = [initialize_model(config)]
        if speculation := config.speculative_config:
            targets = set(layers)
            attention = replace(config.attention_config, use_non_causal=True)
            draft = replace(config, attention_config=attention)
            modules.append(initialize_model(draft, model_config=speculation.draft_model_config))
            for name in set(layers) - targets:
                layers[name].is_draft_layer = True
    return modules


class SurveyedRank(Rank):
    def __init__(self, config, model, index, first):
        """The ranks after the `first` share its layers, since all declare the same."""
        self._first = first
        super().__init__(config, model, index, offers_cross_layers=False)

    def _add_layers(self, model):
        self._layers, config = {}, self.vllm_config
        if self._first is not None:
            parallel = config.parallel_config
            self.vllm_config = config = copy.copy(self._first.vllm_config)
            config.parallel_config = parallel
            return
        groups = {name: mock.MagicMock(**vars(group)) for name, group in self._globals.items()}
        self._globals = groups | {"_EP": groups["_TP"], "_ETP": groups["_TP"]}
        transfer = config.kv_transfer_config
        if model.hides_connector:
            config.kv_transfer_config = None
        try:
            with self.entered(), set_default_torch_dtype(config.model_config.dtype):
                self._modules = _construct(config)  # The layers refer to their parents.
        except Exception as error:
            raise NotBuilt from error
        config.kv_transfer_config = transfer

    # An extensible cache gets the layout that it has in service, and is allocated whole at once.

    def extensible_kv_cache_unsupported_reason(self):
        return None

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0, encoder=0)

    def extend_kv_cache(self, blocks):
        pass

    def determine_available_memory(self):
        return _KV_CACHE_BYTES

    def _allocate(self, cache_config):
        if self.vllm_config.cache_config.enable_extensible_kv_cache:
            patch = mock.patch.object(worker_utils, "allocate_kv_cache", _extensible_views)
        else:
            patch = mock.patch.object(worker_utils, "_allocate_kv_cache_buffer", _untouched)
        with patch:
            return super()._allocate(cache_config)


def _untouched(size_bytes, device):
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=torch.int8)


def _extensible_views(cache_config, device, layout, kernel_sizes):
    """What vLLM shows a connector of an extensible cache: a storage for each of its segments.

    A segment is one layer if the layers lie apart, and otherwise the whole cache. For a connector
    that maps the memory, vLLM backs each segment with one allocation.
    """
    with mock.patch.object(extensible_kv_cache, "ExtensibleTensor") as buffer:
        cache = extensible_kv_cache.ExtensibleKVCache(cache_config, device, layout)
    blocks = cache.num_committed_blocks = cache_config.num_blocks
    segments = [_untouched(blocks * each, device) for each in cache.segment_strides]
    buffer.return_value.segment_view = lambda index: segments[index].view(torch.uint8)
    return cache.committed_views(cache_config, layout, kernel_sizes)


class SurveyedEngine(ScheduledEngine):
    def __init__(self, *args, **options):
        try:
            super().__init__(*args, **options)
        except Exception as error:
            if hasattr(self, "config"):
                raise
            raise NotBuilt from error

    def start_ranks(self):
        del os.environ["VLLM_KV_CACHE_LAYOUT"]  # vLLM and the connector choose it, as in service.
        for index in range(self.config.parallel_config.world_size):
            first = self.ranks[0] if self.ranks else None
            self.ranks.append(SurveyedRank(self.config, self.model, index, first))


def survey(folders, ranks, address, **options):
    """Returns the KV cache's shape and its namespace."""
    with started(folders, ranks, address, **options) as (engine, set_up):
        return _shape(engine.ranks[0]), set_up.spec


@contextlib.contextmanager
def started(folders, ranks, address, hides_connector=False, max_model_len=8192, **options):
    """Yields the engine and the connector's `SetUp`, once the daemon has accepted every rank.

    `folders` has the model, and then its DFlash drafter if it has one.
    """
    model = Checkpoint((), folder=folders[0], hides_connector=hides_connector)
    if len(folders) > 1:
        draft = {"method": "dflash", "model": str(folders[1]), "num_speculative_tokens": 7}
        options["speculative_config"] = draft
    # For a direct copy, the connector would first move the whole cache into shared memory.
    settings = {"chunk_tokens": None, "copy_path": "staged", "weights_id": "none"}
    with (
        kvloft.connect(address, timeout=60) as client,
        mock.patch.object(_geometry, "SetUp", wraps=SetUp) as set_up,
    ):
        engine = SurveyedEngine(
            model,
            folders[0],
            kvloft_connector(model, address, **settings),
            client,
            tensor_parallel_size=ranks,
            language_model_only=True,
            model_impl="vllm",
            block_size=None,
            max_model_len=max_model_len,
            max_num_batched_tokens=2048,
            num_gpu_blocks_override=None,
            **options,
        )
        try:
            engine.settle()
            wait_until(lambda: len(_attached(client)) == ranks, "the ranks to attach", 60)
            yield engine, SetUp(*set_up.call_args.args)
        finally:
            engine.close()
            wait_until(lambda: not _attached(client), "the ranks to detach", 60)


def _attached(client):
    return [each for each in client.status()["engines"] if each["copy_path"]]


def _shape(rank):
    """Each kind of layer stands once, however many the model has."""
    config, layers = rank.vllm_config, {}
    modules = config.compilation_config.static_forward_context
    for group in rank.cache_config.kv_cache_groups:
        for name in group.kv_cache_specs:
            layer = declaration_of(name, modules[name], group)
            if modules[name].is_draft_layer:
                layer["draft"] = True
            layers.setdefault(repr(layer), layer)
    return {
        "layout": config.cache_config.kv_cache_layout,
        "block_size": config.cache_config.block_size,
        "kv_heads": _layout._uniform_head_count(config),
        "layers": [layers[each] for each in sorted(layers)],
    }
