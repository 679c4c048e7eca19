"""kvloft through its Python client."""

from __future__ import annotations

from typing import Any

import grpc

import kvloft
from suite.daemons import kvloft_disk_tier, start_kvloft
from suite.processes import Failure
from suite.system import DISK_PROMPTS, Prompt, Setup, System, split


class Kvloft(System):
    def __init__(self, setup: Setup) -> None:
        geometry, stack = setup.geometry, setup.stack
        pool_bytes, flags = 2 * geometry.size_bytes, []
        if setup.disk:
            # Under LRU, prompts that are loaded in turn are never in the pool.
            pool_bytes, disk_bytes = geometry.size_bytes, (DISK_PROMPTS + 1) * geometry.size_bytes
            flags = ["--policy=lru", kvloft_disk_tier(setup.disk, disk_bytes)]
        self.server_pid, address = start_kvloft(stack, setup.memory_path, pool_bytes, *flags)
        self._client = stack.enter_context(kvloft.connect(address, timeout=60))
        channel = stack.enter_context(grpc.insecure_channel(address))
        self._release: Any = channel.unary_unary("/kvloft.v1.Cache/Release")
        self._cache = self._client.open("bench", geometry.chunk_bytes, geometry.chunk_tokens)
        shared = kvloft.SharedMemory(geometry.layers * geometry.layer_bytes)
        self.layers = split(memoryview(shared), geometry.layer_bytes)
        shape = [2 * geometry.blocks, geometry.block_bytes]
        tensors = [layer.cast("B", shape) for layer in self.layers]
        self._memory = stack.enter_context(self._cache.register(tensors))

    def store(self, prompt: Prompt, blocks: list[int]) -> None:
        transfer = self._cache.store(prompt.keys, self._memory, blocks)
        if transfer.wait() != len(prompt.keys):
            raise Failure(f"a store fell short: {transfer.reason}")

    def wait_for_drive(self, prompt: Prompt) -> None:
        self._client.drain()

    def lookup(self, prompt: Prompt) -> int:
        self._hit = self._cache.lookup(prompt.keys)
        return self._hit.count

    def load(self, prompt: Prompt, blocks: list[int]) -> None:
        self._hit.load(self._memory, blocks).wait()

    def release(self, prompt: Prompt, loaded: bool) -> None:
        self._hit.release()

    def call_for_nothing(self, prompt: Prompt) -> None:
        self._release(b"")

    def make_keys(self, prompt: Prompt) -> None:
        self._cache.keys(prompt.tokens)
