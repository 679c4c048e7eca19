"""Round trips of torch tensors, one for each layer, as an engine keeps them."""

import math
import random
import statistics
import time
from typing import Any

import device
import torch
from daemon import Daemon
from findings import case, finish, report

import kvloft
from kvloft._route import CopyPath
from kvloft._tensor_hash import TensorHasher

LAYERS, BLOCKS, BLOCKS_PER_CHUNK, CHUNKS, ROUNDS = 16, 128, 4, 8, 4
SHAPE = (BLOCKS, 2, 16, 4, 64)  # Block, key or value, token, head, channel.
BLOCK_BYTES = 2 * math.prod(SHAPE[1:])
CHUNK_BYTES = BLOCKS_PER_CHUNK * LAYERS * BLOCK_BYTES


def _round_trip(cache: kvloft.Cache, memory: kvloft.Memory, layers: list[Any], seed: int) -> float:
    """Returns how many seconds the load took."""
    rng = random.Random(seed)
    sources, targets = (rng.sample(range(BLOCKS), CHUNKS * BLOCKS_PER_CHUNK) for _ in range(2))
    keys = cache.keys([seed] * CHUNKS * cache.chunk_tokens)
    for layer in layers:
        layer.normal_()
    store = cache.store(keys, memory, sources, event=device.event())
    assert store.wait() == CHUNKS, f"the store fell short: {store.reason}"

    expected = [torch.zeros_like(layer) for layer in layers]
    for layer, image in zip(layers, expected, strict=True):
        image[targets] = layer[sources]
        layer.zero_()
    with cache.lookup(keys) as hit:
        start = time.perf_counter()
        load = hit.load(memory, targets, event=device.event())
        assert load.wait() == CHUNKS, f"the load fell short: {load.reason}"
        seconds = time.perf_counter() - start
    for index, (layer, image) in enumerate(zip(layers, expected, strict=True)):
        assert torch.equal(layer.view(torch.int16), image.view(torch.int16)), f"layer {index}"
    return seconds


def round_trips(address: str, copy_path: CopyPath) -> dict[str, object]:
    """Raises unless every byte comes back. Returns how they went, as columns of a table."""
    layers = [
        device.zeros(BLOCKS * BLOCK_BYTES).view(torch.bfloat16).view(SHAPE) for _ in range(LAYERS)
    ]
    with kvloft.connect(address, timeout=60) as client:
        cache = client.open(copy_path, CHUNK_BYTES, chunk_tokens=16 * BLOCKS_PER_CHUNK)
        with cache.register(layers, copy_path=copy_path) as memory:
            seconds = [_round_trip(cache, memory, layers, seed) for seed in range(ROUNDS)]
            return {
                "asked": copy_path,
                "path": memory.copy_path,
                "load_GBps": CHUNKS * CHUNK_BYTES / statistics.median(seconds) / 1e9,
                "why": memory.copy_path_reason,
            }


def main() -> None:
    for copy_path in ("direct", "staged"):
        with case(copy_path), Daemon(memory="32MiB") as daemon:
            try:
                report("torch tensors", **round_trips(daemon.address, copy_path))
            finally:
                print(daemon.log())
    with case("the hash of weights"):
        weights = torch.randn(1001, 4099).bfloat16()
        on_host, on_gpu = (TensorHasher().hash(weights.to(at)) for at in ("cpu", device.DEVICE))
        assert on_host == on_gpu, "the GPU hashes weights differently from the host"
    finish()


if __name__ == "__main__":
    main()
