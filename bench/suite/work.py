"""The work that every contender does, and the shapes that it is done in."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

BLOCK_TOKENS = 16
# K and V of one block in one layer, of either model: 8 heads of 128 values in 2 bytes.
BLOCK_BYTES = 2 * BLOCK_TOKENS * 8 * 128 * 2
LOOKUP_KEYS = 256

# Each kind of work, and what measures its limit.
LIMITS = {
    "pool store": "memcpy store",
    "pool load": "memcpy load",
    "disk load": "bare read",
    "disk store": "bare write",
    "lookup": "empty call",
}


@dataclass(frozen=True)
class Geometry:
    """An engine with a tensor of blocks for each layer, and a prompt of `chunks` chunks."""

    layers: int
    block_bytes: int
    blocks_per_chunk: int
    chunks: int

    @property
    def blocks(self) -> int:
        return self.chunks * self.blocks_per_chunk

    @property
    def layer_bytes(self) -> int:
        """The engine has room for two prompts."""
        return 2 * self.blocks * self.block_bytes

    @property
    def chunk_tokens(self) -> int:
        return self.blocks_per_chunk * BLOCK_TOKENS

    @property
    def chunk_bytes(self) -> int:
        return self.blocks_per_chunk * self.layers * self.block_bytes

    @property
    def size_bytes(self) -> int:
        return self.chunks * self.chunk_bytes


@dataclass(frozen=True)
class Places:
    memory_path: Path
    disk_path: Path


CASES = {
    "Qwen3-8B, 16-token chunks": Geometry(36, BLOCK_BYTES, 1, 64),
    "Qwen3-8B, 256-token chunks": Geometry(36, BLOCK_BYTES, 16, 4),
    "Llama 3.1 70B, 16-token chunks": Geometry(80, BLOCK_BYTES, 1, 32),
    "Llama 3.1 70B, 256-token chunks": Geometry(80, BLOCK_BYTES, 16, 2),
}
