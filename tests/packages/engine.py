"""engine.py ADDRESS store|load: an engine in small, for whichever interpreter has the client."""

import random
import sys

import kvloft

CHUNKS = 16
CHUNK_BYTES = 1 << 20


def content(slot):
    return random.Random(slot).randbytes(CHUNK_BYTES)


address, action = sys.argv[1:]
with kvloft.connect(address, timeout=60) as client:
    cache = client.open("model", chunk_bytes=CHUNK_BYTES, chunk_tokens=256)
    keys, buffer = cache.keys(range(CHUNKS * 256)), cache.host_buffer(CHUNKS)
    if action == "store":
        for slot in range(CHUNKS):
            buffer[slot][:] = content(slot)
        assert cache.store(keys, buffer, range(CHUNKS)).wait() == CHUNKS
    else:
        with cache.lookup(keys) as hit:
            assert hit.load(buffer, range(hit.count)).wait() == CHUNKS
        assert all(buffer[slot] == content(slot) for slot in range(CHUNKS))
