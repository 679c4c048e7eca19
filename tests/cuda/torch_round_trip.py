"""A round trip of torch tensors, one for each layer, as an engine keeps them.

The argument is a torch device, `cuda` by default. `cpu` rehearses the script without a GPU.
"""

import math
import random
import statistics
import sys
import time

import torch
from daemon import Daemon

import kvloft

LAYERS, BLOCKS, BLOCKS_PER_CHUNK, CHUNKS, ROUNDS = 16, 128, 4, 8, 4
SHAPE = (BLOCKS, 2, 16, 4, 64)  # Block, key or value, token, head, channel.
BLOCK_BYTES = 2 * math.prod(SHAPE[1:])
CHUNK_BYTES = BLOCKS_PER_CHUNK * LAYERS * BLOCK_BYTES


def new_layer(device):
    if device.type == "cuda":
        return torch.zeros(SHAPE, dtype=torch.bfloat16, device=device)
    shared = kvloft.SharedMemory(BLOCKS * BLOCK_BYTES)
    return torch.frombuffer(shared, dtype=torch.bfloat16).view(SHAPE)


def event_after_queued_work(device):
    if device.type != "cuda":
        return None
    return torch.cuda.current_stream(device).record_event()


def round_trip(cache, memory, layers, seed):
    """Returns how many seconds the load took."""
    device, rng = layers[0].device, random.Random(seed)
    sources, targets = (rng.sample(range(BLOCKS), CHUNKS * BLOCKS_PER_CHUNK) for _ in range(2))
    keys = cache.keys([seed] * CHUNKS * cache.chunk_tokens)
    for layer in layers:
        layer.normal_()
    store = cache.store(keys, memory, sources, event=event_after_queued_work(device))
    assert store.wait() == CHUNKS, "the store fell short"

    expected = [torch.zeros_like(layer) for layer in layers]
    for layer, image in zip(layers, expected, strict=True):
        image[targets] = layer[sources]
        layer.zero_()
    with cache.lookup(keys) as hit:
        start = time.perf_counter()
        load = hit.load(memory, targets, event=event_after_queued_work(device))
        assert load.wait() == CHUNKS, "the load fell short"
        seconds = time.perf_counter() - start
    for index, (layer, image) in enumerate(zip(layers, expected, strict=True)):
        assert torch.equal(layer.view(torch.int16), image.view(torch.int16)), f"layer {index}"
    return seconds


def check(device, copy_path):
    layers = [new_layer(device) for _ in range(LAYERS)]
    with Daemon(memory="32MiB") as daemon, kvloft.connect(daemon.address, timeout=60) as client:
        try:
            cache = client.open("model", CHUNK_BYTES, chunk_tokens=16 * BLOCKS_PER_CHUNK)
            with cache.register(layers, copy_path=copy_path) as memory:
                seconds = [round_trip(cache, memory, layers, seed) for seed in range(ROUNDS)]
        finally:
            print(daemon.log())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU (no GPU)"
    print(
        f"{ROUNDS * CHUNKS} chunks came back exactly on {name} with torch {torch.__version__}; "
        f"a {copy_path} load of {CHUNKS * CHUNK_BYTES >> 20} MiB took "
        f"{statistics.median(seconds) * 1e3:.2f} ms"
    )


def main():
    for copy_path in ("direct", "staged"):
        check(torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda"), copy_path)


if __name__ == "__main__":
    main()
