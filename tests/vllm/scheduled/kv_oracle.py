"""What a model's KV must be: bytes that follow from the prefix, the layer and the head."""

import hashlib

import numpy as np
from simulated_models import VOCABULARY


def _digest(*parts):
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


class Sequence:
    """A prompt and the only continuation that the model gives it.

    `origin` is all else that decides the KV, and `images` maps positions to what they show.
    """

    def __init__(self, prompt, origin, images):
        self._tokens = list(prompt)
        self._images = images
        self._prefixes = [_digest(origin)]  # Entry n stands for the first n tokens.

    def _extend(self, count):
        for position in range(len(self._prefixes) - 1, count):
            prefix = self._prefixes[-1]
            if position == len(self._tokens):
                self._tokens.append(prefix % VOCABULARY)
            self._prefixes.append(
                _digest(prefix, self._tokens[position], self._images.get(position))
            )

    def tokens(self, start, end):
        self._extend(end)
        return self._tokens[start:end]

    def kv(self, start, end, layer, heads, size_bytes, step=1):
        """The bytes of every `step`-th of those tokens, as [token, head, byte]."""
        self._extend(end)
        prefixes = np.array(self._prefixes[start + 1 : end + 1 : step], dtype=np.uint64)
        seeds = np.array([_digest(layer, head) for head in heads], dtype=np.uint64)
        offsets = np.arange(-(-size_bytes // 8), dtype=np.uint64)
        words = (prefixes[:, None] ^ seeds)[..., None] + offsets
        words *= np.uint64(0x9E3779B97F4A7C15)
        return (words ^ (words >> np.uint64(29))).view(np.uint8)[..., :size_bytes]
