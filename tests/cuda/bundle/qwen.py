"""A transformer of Qwen3-8B's shape with random weights, over a paged KV cache. For one thread."""

import math
from dataclasses import dataclass
from typing import Any

import device
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

BLOCK_TOKENS = 16
_ROPE_THETA, _EPSILON, _DTYPE = 1e6, 1e-6, torch.bfloat16


@dataclass(frozen=True)
class Shape:
    layers: int = 36
    hidden: int = 4096
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    intermediate: int = 12288
    vocabulary: int = 151936

    def prefill_flops(self, tokens: int) -> float:
        """Of the layers' matrix products and of causal attention."""
        attention_weights = 2 * (self.heads + self.kv_heads) * self.head_size
        weights = self.hidden * (attention_weights + 3 * self.intermediate)
        return 2.0 * self.layers * tokens * (weights + tokens * self.heads * self.head_size)


def _weights(outputs: int, inputs: int) -> Any:
    matrix = torch.empty(outputs, inputs, dtype=_DTYPE, device=device.DEVICE)
    return matrix.normal_(std=inputs**-0.5)


def _norm(values: Any) -> Any:
    """RMSNorm with the scales at which training starts, which are all 1."""
    return functional.rms_norm(values, values.shape[-1:], eps=_EPSILON)


def _rotate(values: Any, cos: Any, signed_sin: Any) -> Any:
    return torch.addcmul(values * cos, values.roll(values.shape[-1] // 2, -1), signed_sin)


class Qwen:
    def __init__(self, shape: Shape, blocks: int) -> None:
        self._shape = shape
        query_size, kv_size = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self._embedding = _weights(shape.vocabulary, shape.hidden)
        self._head = _weights(shape.vocabulary, shape.hidden)
        self._layers = [
            (
                _weights(query_size + 2 * kv_size, shape.hidden),
                _weights(shape.hidden, query_size),
                _weights(shape.intermediate, shape.hidden),
                _weights(shape.intermediate, shape.hidden),
                _weights(shape.hidden, shape.intermediate),
            )
            for _ in range(shape.layers)
        ]
        # A block's layers lie together, as the connector asks of vLLM for this model.
        block = (shape.layers, 2, BLOCK_TOKENS, shape.kv_heads, shape.head_size)
        self.block_bytes = 2 * math.prod(block)
        self.kv = device.zeros(blocks * self.block_bytes).view(_DTYPE).view(blocks, *block)

    def logits(self, tokens: Any, start: int, table: Any) -> Any:
        """Computes the tokens from `start` on, and returns the logits that follow the last.

        `table` has the sequence's blocks, which must hold the KV of the tokens before `start`.
        """
        shape, end = self._shape, len(tokens)
        positions = torch.arange(start, end, device=device.DEVICE)
        slots = table[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        table, rotation = table[: -(-end // BLOCK_TOKENS)], self._rotation(positions)
        mask = {"attn_mask": causal_lower_right(end - start, end)} if start else {"is_causal": True}
        hidden = self._embedding[tokens[start:]]
        for index, (qkv, output, gate, up, down) in enumerate(self._layers):
            heads = functional.linear(_norm(hidden), qkv).unflatten(1, (-1, shape.head_size))
            query, key, value = heads.split((shape.heads, shape.kv_heads, shape.kv_heads), 1)
            query, key = (_rotate(_norm(each), *rotation) for each in (query, key))
            key, value = (
                self._through_cache(self.kv[:, index, half], new, slots, table, end)
                for half, new in enumerate((key, value.contiguous()))
            )
            by_head = (each[None].transpose(1, 2) for each in (query, key, value))
            attended = functional.scaled_dot_product_attention(*by_head, **mask, enable_gqa=True)
            hidden.addmm_(attended[0].transpose(0, 1).flatten(1), output.T)
            normed = _norm(hidden)
            gated = functional.silu(functional.linear(normed, gate), inplace=True)
            hidden.addmm_(gated.mul_(functional.linear(normed, up)), down.T)
        return functional.linear(_norm(hidden[-1:]), self._head)[0].float()

    def _rotation(self, positions: Any) -> tuple[Any, Any]:
        steps = torch.arange(0, self._shape.head_size, 2, device=device.DEVICE)
        angles = positions[:, None, None] * _ROPE_THETA ** (-steps / self._shape.head_size)
        cos, sin = angles.cos().to(_DTYPE), angles.sin().to(_DTYPE)
        return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)

    @staticmethod
    def _through_cache(pages: Any, new: Any, slots: tuple[Any, Any], table: Any, end: int) -> Any:
        """Writes the new tokens' keys or values, and returns those of all `end` tokens."""
        words = pages.view(torch.int64)  # Indexing kernels copy element by element.
        words[slots] = new.view(torch.int64)
        return new if len(new) == end else words[table].view(_DTYPE).flatten(0, 1)[:end]
