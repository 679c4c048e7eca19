"""Chunks whose bytes follow from their keys, so that any wrong byte shows."""

import hashlib

CHUNK_BYTES = 16 << 10


def open_cache(client, name="model", chunk_bytes=CHUNK_BYTES):
    return client.open(name, chunk_bytes=chunk_bytes, chunk_tokens=4)


def chain(cache, count, seed=0):
    return cache.keys(range(seed << 16, (seed << 16) + count * cache.chunk_tokens))


def chunk(key, size_bytes=CHUNK_BYTES):
    # 1,021 is prime, so the pattern lines up with no page, block or message.
    return (hashlib.shake_128(key).digest(1021) * (size_bytes // 1021 + 1))[:size_bytes]


def stored(cache, count, seed=0):
    """Puts a chain, and returns its keys."""
    keys = chain(cache, count, seed)
    assert cache.put(keys, [chunk(key, cache.chunk_bytes) for key in keys]) == count
    return keys


def prepare(client):
    """Stores two chunks, and copies them into the first two of a buffer's four slots."""
    cache = open_cache(client)
    keys, buffer = stored(cache, 2), cache.host_buffer(4)
    buffer[0], buffer[1] = map(chunk, keys)
    client.drain()
    return client, cache, buffer, keys


def holds(buffer, slots, keys):
    return all(
        bytes(buffer[slot]) == chunk(key, len(buffer[slot]))
        for slot, key in zip(slots, keys, strict=True)
    )


class Event:
    """Stands where a CUDA event would."""

    def __init__(self):
        self.fired = False
        self.queries = 0

    def query(self):
        self.queries += 1
        return self.fired
