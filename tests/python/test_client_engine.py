"""The calls that an engine makes: its own tensors, groups, ranks and events."""

import pickle

import pytest
from chunks import Event, chain, chunk, holds, open_cache, stored
from daemon import wait_until

import kvloft
from e2e import oracle

PAGE = 4096


def test_tensors_indexed_by_block_need_no_layout(client):
    cache = open_cache(client, chunk_bytes=4 * PAGE)  # Two blocks of two layers.
    shared = kvloft.SharedMemory(64 + 2 * 6 * PAGE)
    flat = [memoryview(shared)[64 + layer * 6 * PAGE :][: 6 * PAGE] for layer in range(2)]
    memory = cache.register([layer.cast("f", (6, PAGE // 4)) for layer in flat])

    def pages(blocks):
        return b"".join(layer[block * PAGE :][:PAGE] for block in blocks for layer in flat)

    shared[:] = chunk(b"kv", len(shared))
    keys, expected = chain(cache, 1), pages([5, 1])
    assert cache.store(keys, memory, [5, 1]).wait() == 1
    assert cache.get(keys) == [expected]
    assert cache.lookup(keys).load(memory, [0, 3]).wait() == 1
    assert pages([0, 3]) == expected
    with pytest.raises(kvloft.InvalidArgument, match="no whole number of chunks"):
        cache.store(keys, memory, [5])


class Rank:
    """Has one half of each chunk of two groups, in eight blocks of its own."""

    def __init__(self, daemon, rank):
        self.client = kvloft.connect(daemon.address, 20, engine="test", rank=rank, ranks=2)
        groups = [kvloft.Group(2 * PAGE), kvloft.Group(2 * PAGE, window_chunks=1)]
        self.cache = self.client.open("hybrid", chunk_tokens=4, groups=groups)
        self.shared = kvloft.SharedMemory(8 * PAGE)
        half = kvloft.Piece(block_stride_bytes=PAGE, size_bytes=PAGE, part_offset_bytes=rank * PAGE)
        layout = kvloft.Layout(block_count=8, pieces=[half])
        self.memory = self.cache.register([self.shared], [layout, layout])
        self.shared[:] = chunk(bytes([rank]), len(self.shared))

    def blocks(self, *ids):
        return [self.shared[block * PAGE : (block + 1) * PAGE] for block in ids]


def test_two_ranks_store_slices_and_load_with_one_pickled_lease(daemon):
    ranks = [Rank(daemon, 0), Rank(daemon, 1)]
    scheduler = ranks[0].cache
    keys = chain(scheduler, 2)
    for rank in ranks:
        assert scheduler.lookup(keys).count == 0
        store = rank.cache.store(keys, rank.memory, [[0, 1], [None, 2]], slices=2, store_id="s")
        store.wait()
    assert scheduler.lookup(keys, limit=1).count == 0  # No state was stored at that boundary.

    message = pickle.dumps(scheduler.lookup(keys, readers=2).share())
    for rank in ranks:
        load = rank.cache.load(pickle.loads(message), rank.memory, [[5, 6], [None, 7]])
        assert load.wait() == 2
        assert rank.blocks(5, 6, 7) == rank.blocks(0, 1, 2)
    wait_until(lambda: daemon.status()["leases"] == 0)


def test_a_hit_says_how_far_a_missing_state_kept_it_from_reaching(daemon):
    ranks = [Rank(daemon, 0), Rank(daemon, 1)]
    keys = chain(ranks[0].cache, 5)
    blocks = [[0, 1, 2, None, None], [3, None, None, 4, None]]
    for rank in ranks:
        rank.cache.store(keys, rank.memory, blocks, slices=2, store_id="s").wait()
    hit = ranks[0].cache.lookup(keys)
    assert (hit.count, hit.reach) == (1, 3)


def test_a_load_leaves_the_blocks_alone_that_it_does_not_name(client):
    cache = open_cache(client, chunk_bytes=2 * PAGE)
    shared = kvloft.SharedMemory(8 * PAGE)
    memory = cache.register([memoryview(shared).cast("B", (8, PAGE))])
    source = shared[: 4 * PAGE] = chunk(b"kv", 4 * PAGE)
    keys = chain(cache, 2)
    assert cache.store(keys, memory, [0, 1, 2, 3]).wait() == 2
    assert cache.lookup(keys).load(memory, [None, 5, 6, None]).wait() == 2
    assert shared[:] == source + bytes(PAGE) + source[PAGE : 3 * PAGE] + bytes(PAGE)


def test_a_store_reads_its_blocks_only_after_its_event(client):
    cache = open_cache(client)
    keys, buffer, event = chain(cache, 1), cache.host_buffer(1), Event()
    store = cache.store(keys, buffer, [0], event=event)
    wait_until(lambda: event.queries > 20)
    assert not store.done()
    buffer[0] = chunk(keys[0])
    event.fired = True
    wait_until(store.done)
    assert store.wait() == 1
    assert cache.get(keys) == [chunk(keys[0])]


def test_an_event_that_never_fires_holds_up_no_other_and_times_out(client):
    cache = open_cache(client)
    buffer, fired = cache.host_buffer(1), Event()
    fired.fired = True
    stuck = cache.store(chain(cache, 1), buffer, [0], event=Event())
    assert cache.store(chain(cache, 1, seed=1), buffer, [0], event=fired).wait() == 1
    assert not stuck.done()
    stuck.cancel()
    with oracle.impatient(client, 2):
        stuck = cache.store(chain(cache, 1), buffer, [0], event=Event())
    with pytest.raises(kvloft.Error, match="event did not fire"):
        stuck.wait()


def test_a_prefetch_promotes_without_a_lease(start_daemon):
    daemon = start_daemon(disk="64MiB")
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = open_cache(client)
        keys, buffer = stored(cache, 4), cache.host_buffer(4)
        client.drain()
        daemon.kill()
        daemon.wipe_pool()
        daemon.start()

        hit = cache.prefetch(keys).wait()
        assert (hit.count, client.status()["leases"]) == (4, 0)
        wait_until(lambda: daemon.tier("memory")["chunks"] == 4, "the promotion")
        with pytest.raises(kvloft.InvalidArgument, match="no lease"):
            hit.load(buffer, [0])
        assert cache.lookup(keys).load(buffer, range(4)).wait() == 4
        assert holds(buffer, range(4), keys)


def test_a_request_looked_up_many_times_counts_once(client):
    cache = open_cache(client)
    keys = stored(cache, 3)
    hits = [cache.lookup(keys, request_id="r") for _ in range(5)]
    status = client.status()
    assert [hit.count for hit in hits] == [3] * 5
    assert (status["lookup_tokens"], status["leases"]) == (3 * cache.chunk_tokens, 1)
