"""How far two copies of a chunk's KV differ, read through the tensors that the model itself reads.

It does not use the layout that loads and stores go by, since that is what an audit tests. The work
is done on a thread and a stream of its own. It has not run on a GPU.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from vllm.v1.kv_cache_interface import KVQuantMode

from kvloft.vllm import _versions
from kvloft.vllm._groups import EngineGroup, Need
from kvloft.vllm._messages import BlockIds

# This many values of each layer are compared. That bounds the memory, and torch starts no threads
# for so few.
_SAMPLED_VALUES = 16384
# A wrong K or a wrong V alone is half of the values, and so shows. The few tokens that a mixture of
# experts routes another way do not.
_QUANTILE = 0.7


def difference(stored: Any, computed: Any) -> float:
    """From 0 for equal values to 1 for unrelated ones, whatever their scale.

    It is the relative error |a - b| / (|a| + |b|) that 30% of the values exceed, less the step of
    their type, by which rounding alone may move them.
    """
    step = torch.finfo(stored.dtype).eps / 2
    stored, computed = stored.float(), computed.float()
    errors = ((stored - computed).abs() / (stored.abs() + computed.abs())).nan_to_num(1)
    errors[(stored == computed) | (stored.isnan() & computed.isnan())] = 0
    errors = errors[(stored != 0) | (computed != 0)]  # Padding would thin the errors out.
    return max(float(errors.quantile(_QUANTILE)) - step, 0) if len(errors) else 0


class ChunkComparer:
    def __init__(
        self, config: Any, groups: Sequence[EngineGroup], layers: Mapping[str, Any], blocks: int
    ) -> None:
        self._layers = [list(_comparable(config, group, layers)) for group in groups]
        self._block_count = blocks
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "kvloft-audit")
        self._stream: Any = None

    def start(
        self, stored: BlockIds, computed: BlockIds
    ) -> concurrent.futures.Future[float | None]:
        """Gives the largest difference of any layer, or None if no layer can be compared."""
        return self._thread.submit(self._compare, stored, computed)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _compare(self, stored: BlockIds, computed: BlockIds) -> float | None:
        differences = []
        for layers, ours, theirs in zip(self._layers, stored, computed, strict=True):
            for layer, dtype in layers if any(ours) else ():
                with torch.inference_mode(), self._own_stream(layer.device):
                    values = (self._sample(layer, ids).view(dtype) for ids in (ours, theirs))
                    differences.append(difference(*values))
        return max(differences, default=None)

    def _own_stream(self, device: Any) -> Any:
        if device.type == "cpu":
            return contextlib.nullcontext()
        runtime = torch.get_device_module(device)
        runtime.set_device(device)
        self._stream = self._stream or runtime.Stream(device)
        return runtime.stream(self._stream)

    def _sample(self, layer: Any, ids: list[int | None]) -> Any:
        rows = len(layer) // self._block_count  # Kernels may split a block.
        blocks = [layer[at * rows : (at + 1) * rows] for at in ids if at is not None]
        # An odd stride favours neither K nor V, nor any channel.
        stride = len(blocks) * blocks[0].numel() // _SAMPLED_VALUES + 1 | 1
        return torch.cat([block.reshape(-1)[::stride] for block in blocks])


def _comparable(
    config: Any, group: EngineGroup, layers: Mapping[str, Any]
) -> Iterator[tuple[Any, Any]]:
    """The group's layers on this rank whose bytes are plain numbers, with the numbers' type."""
    modules = config.compilation_config.static_forward_context
    is_e5m2 = config.cache_config.cache_dtype == "fp8_e5m2"
    for name, spec in group.specs.items() if group.need is not Need.STATE else ():
        # A draft's KV only sways which tokens are proposed.
        if name not in layers or getattr(modules[name], "is_draft_layer", False):
            continue
        layer = _versions.by_block_and_head(layers[name])
        if layer.is_floating_point():
            yield layer, layer.dtype
        elif spec.kv_quant_mode == KVQuantMode.FP8_PER_TENSOR:
            yield layer, torch.float8_e5m2 if is_e5m2 else torch.float8_e4m3fn
