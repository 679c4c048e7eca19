"""An engine that has a cache of its own: its report, its stores and its offers."""

import pytest
from chunks import CHUNK_BYTES, chain, chunk, open_cache, stored

import kvloft

ENGINE_CACHE = 2**64 - 1
POOL_CHUNKS = 64


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--policy", "lru", memory=str(POOL_CHUNKS * CHUNK_BYTES))


def filled(cache, keys):
    buffer = cache.host_buffer(len(keys))
    for slot, key in enumerate(keys):
        buffer[slot] = chunk(key)
    return buffer


def test_a_full_pool_takes_an_engine_s_chunks_only_when_they_are_offered(client):
    cache = open_cache(client)
    assert cache.report_engine_cache(ENGINE_CACHE, 1 << 40).wait() == []
    stored(cache, POOL_CHUNKS, seed=1)
    keys = chain(cache, 4)
    buffer = filled(cache, keys)
    store = cache.store(keys, buffer, range(4), engine_cache=ENGINE_CACHE)
    assert (store.wait(), store.reason, len(store.origins)) == (0, "on_engine", 4)

    assert cache.offer(keys, buffer, [2, 3], store.origins[2:], start=2).wait() == 2
    assert cache.get(keys) == []
    assert cache.get(keys, start=2) == [chunk(key) for key in keys[2:]]


def test_a_store_that_names_no_reported_cache_is_an_ordinary_one(client):
    cache = open_cache(client)
    keys = chain(cache, 2)
    store = cache.store(keys, filled(cache, keys), [0, 1], engine_cache=ENGINE_CACHE)
    assert (store.wait(), store.origins) == (2, [])


def test_a_report_ranks_each_key(client):
    cache = open_cache(client)
    chains = [chain(cache, 2, seed) for seed in range(2)]
    for keys in chains:
        cache.lookup(keys).release()
        cache.put(keys, map(chunk, keys))
    older, newer = cache.report_engine_cache(1, 1 << 20, [keys[-1] for keys in chains]).wait()
    assert older < newer


def test_an_ending_reaches_the_daemon_and_moves_nothing(daemon, client):
    cache = open_cache(client)
    keys = stored(cache, 2)
    assert cache.prefetch(keys, 2, session="a", ending="tool_call").wait().count == 2
    daemon.kill()
    with pytest.raises(kvloft.Unavailable):
        cache.prefetch(keys, 2, ending="stop").wait()


def test_wrong_arguments_are_named(client):
    cache = open_cache(client)
    keys = chain(cache, 2)
    buffer = filled(cache, keys)
    for message, call in {
        "needs as many origins, not 0": lambda: cache.offer(keys, buffer, [0, 1], []),
        "an origin must be bytes-like": lambda: cache.offer(keys, buffer, [0], ["a"]),
        "an origin is 1 bytes long": lambda: cache.offer(keys, buffer, [0], [b"a"]).wait(),
        "engine_cache must be from 0": lambda: cache.store(keys, buffer, [0], engine_cache=-1),
        "at most 4096 keys": lambda: cache.report_engine_cache(1, 1, keys * 2049),
        "session must be a string": lambda: cache.lookup(keys, session=1),
        "ending must be stop, tool_call": lambda: cache.prefetch(keys, ending="end"),
    }.items():
        with pytest.raises(kvloft.InvalidArgument, match=message):
            call()
