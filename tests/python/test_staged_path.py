"""Copies that the client makes itself, with torch, byte for byte against the layout's formula."""

import dataclasses
import os
import random
import resource
import threading

import pytest
from daemon import wait_until
from long_loads import LongLoads

import kvloft
from kvloft import _staging

torch = pytest.importorskip("torch", reason="staged copies need torch; run ./dev test-vllm")

BLOCKS, SHARE_BYTES = 64, 3072  # A rank's share of a block: one of two heads of three layers.
PART_BYTES = 2 * SHARE_BYTES
GROUPS = {
    "plain": [kvloft.Group(2 * PART_BYTES)],
    "hybrid": [kvloft.Group(2 * PART_BYTES), kvloft.Group(PART_BYTES, window_chunks=2)],
}


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    """Six blocks of one head, so that transfers take many parts."""
    monkeypatch.setattr(_staging, "PART_BYTES", 6 * SHARE_BYTES)


@pytest.fixture
def pause(monkeypatch):
    """Holds the client's own copies at a chosen call, until the test lets them go on."""
    from kvloft._torch_copier import TorchCopier

    reached, resume = threading.Event(), threading.Event()

    def at(method, call):
        real, calls = getattr(TorchCopier, method), iter(range(1, 10**6))

        def held(*arguments):
            if next(calls) == call:
                reached.set()
                assert resume.wait(60)
            real(*arguments)

        monkeypatch.setattr(TorchCopier, method, held)
        return reached, resume

    yield at
    resume.set()


class Rank:
    """Has `heads` of each block, in a tensor for each group that has gaps and an odd offset."""

    def __init__(self, daemon, heads=(0, 1), model="plain", path="staged", timeout=20, skew=8):
        self.client = kvloft.connect(daemon.address, timeout)
        self.cache = self.client.open(model, chunk_tokens=1, groups=GROUPS[model])
        span_bytes, count = 3 * BLOCKS * 2200, len(GROUPS[model])
        size_bytes = count * span_bytes + skew
        self.bytes = torch.zeros(size_bytes, dtype=torch.uint8)
        if path == "direct":
            self.bytes = torch.frombuffer(kvloft.SharedMemory(size_bytes), dtype=torch.uint8)
        self.tensors = list(self.bytes[skew:].view(count, -1))
        self.layouts = [
            kvloft.Layout(
                block_count=BLOCKS,
                blocks_per_chunk=group.chunk_bytes // PART_BYTES,
                pieces=[self._head(index, head, place) for place, head in enumerate(heads)],
            )
            for index, group in enumerate(GROUPS[model])
        ]
        self.fill(seed=sum(heads))
        self.register(path)

    @staticmethod
    def _head(tensor, head, place):
        return kvloft.Piece(
            tensor=tensor,
            offset_bytes=place * 1040,
            block_stride_bytes=2200,
            size_bytes=1024,
            part_offset_bytes=head * 1024,
            repeat=3,
            repeat_stride_bytes=BLOCKS * 2200,
            part_stride_bytes=2048,
        )

    def register(self, path):
        self.memory = self.cache.register(self.tensors, self.layouts, copy_path=path)

    def fill(self, seed):
        noise = bytearray(random.Random(seed).randbytes(len(self.bytes)))
        self.bytes.copy_(torch.frombuffer(noise, dtype=torch.uint8))

    def _runs(self, group, block):
        for piece in self.layouts[group].pieces:
            for i in range(piece.repeat):
                at = piece.offset_bytes + block * piece.block_stride_bytes
                at += i * piece.repeat_stride_bytes + self.tensors[group].storage_offset()
                in_part = piece.part_offset_bytes + i * piece.part_stride_bytes
                yield slice(at, at + piece.size_bytes), slice(in_part, in_part + piece.size_bytes)

    def image(self, groups=()):
        """The bytes now, with this rank's share of the model's blocks put where `groups` says."""
        image = bytearray(self.bytes.numpy().tobytes())
        for group, blocks in enumerate(groups):
            for index, block in enumerate(blocks):
                for in_tensor, in_part in self._runs(group, block) if block is not None else ():
                    image[in_tensor] = model_block(group, index)[in_part]
        return bytes(image)

    def compute(self, groups):
        self.bytes.copy_(torch.frombuffer(bytearray(self.image(groups)), dtype=torch.uint8))

    def store(self, keys, groups, **options):
        self.compute(groups)
        return self.cache.store(keys, self.memory, groups, **options)

    def check_load(self, lease, groups, written=None):
        """Compares every byte of the rank, so that a stray write shows too."""
        expected = self.image(written or groups)
        load = self.cache.load(lease, self.memory, groups)
        assert (load.wait(), load.reason) == (lease.count, "")
        assert self.image() == expected


def model_block(group, index):
    return random.Random(f"{group} {index}").randbytes(PART_BYTES)


def model_chunks(count):
    return [model_block(0, 2 * at) + model_block(0, 2 * at + 1) for at in range(count)]


def scattered(count, seed):
    return random.Random(seed).sample(range(BLOCKS), count)


def is_idle(daemon):
    status = daemon.status()
    return status["leases"] == status["transfers_in_flight"] == 0


def stored(rank, count):
    keys = rank.cache.keys(range(count))
    assert rank.cache.put(keys, model_chunks(count)) == count
    return keys


@pytest.mark.parametrize("skew", [8, 2, 1])
def test_a_transfer_of_many_parts_is_exact_at_any_alignment(daemon, skew):
    rank = Rank(daemon, skew=skew)
    keys = rank.cache.keys(range(25))
    assert rank.store(keys, [scattered(50, 1)]).wait() == 25
    assert rank.cache.get(keys) == model_chunks(25)
    rank.fill(seed=9)
    rank.check_load(rank.cache.lookup(keys).share(), [scattered(50, 2)])
    assert is_idle(daemon)
    assert daemon.status()["hit_tokens"] == 2 * 25  # With those of the get.


class TestLongLoadsInOnePart(LongLoads):
    copy_path = "staged"

    @pytest.fixture(autouse=True)
    def small_buffer(self):
        """The buffer keeps its usual size, which holds the whole load."""


class TestLongLoadsInManyParts(LongLoads):
    copy_path = "staged"

    @pytest.fixture(autouse=True)
    def small_buffer(self, monkeypatch):
        monkeypatch.setattr(_staging, "PART_BYTES", 1 << 20)


def test_auto_stages_only_what_the_daemon_cannot_map_and_status_says_why(daemon):
    private, shared = Rank(daemon, path="auto"), Rank(daemon, path="direct")
    shared.register("auto")
    assert (shared.memory.copy_path, shared.memory.copy_path_reason) == ("host", "")
    assert private.memory.copy_path == "staged"
    reason = private.memory.copy_path_reason
    assert "private host memory" in reason
    engines = [(each["copy_path"], each["copy_path_reason"]) for each in daemon.status()["engines"]]
    assert engines == [("staged", reason), ("host", "")]
    assert f"staged because: {reason}" in daemon.run("status").stdout
    with pytest.raises(kvloft.InvalidArgument, match="private host memory"):
        private.register("direct")
    with pytest.raises(kvloft.InvalidArgument, match="auto, direct or staged"):
        private.register("fast")


def test_auto_asks_each_run_of_the_daemon_anew(daemon, client):
    """A daemon that is short of descriptors cannot take these tensors, but can take a buffer."""
    cache = client.open("model", chunk_bytes=200 * 64, chunk_tokens=1)
    layers = [torch.frombuffer(kvloft.SharedMemory(128), dtype=torch.uint8) for _ in range(200)]
    memory = cache.register([layer.view(2, 64) for layer in layers], copy_path="auto")
    for number, path in enumerate(["host", "staged", "host"]):
        if number:
            daemon.restart()
        if path == "staged":
            resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (128, 128))
        for index, layer in enumerate(layers):
            layer.fill_(index + number)
        keys = cache.keys([number])
        assert cache.store(keys, memory, [1]).wait() == 1
        assert cache.get(keys) == [b"".join(bytes([i + number]) * 64 for i in range(200))]
        assert memory.copy_path == daemon.status()["engines"][0]["copy_path"] == path
        assert ("open file limit" in memory.copy_path_reason) == (path == "staged")


def test_an_engine_s_own_tensors_need_no_layout(client):
    with torch.inference_mode():
        layers = [torch.randn(8, 2, 16, 64).bfloat16() for _ in range(3)]
    cache = client.open("model", chunk_bytes=3 * 4096, chunk_tokens=1)
    memory, keys = cache.register(layers, copy_path="staged"), cache.keys([1, 2])
    expected = [layer[[0, 1, 6, 3, 3, 5, 6, 7]] for layer in layers]
    assert cache.store(keys, memory, [6, 3]).wait() == 2
    assert cache.lookup(keys).load(memory, [2, 4]).wait() == 2
    assert all(map(torch.equal, layers, expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset_bytes": 1200}, "runs past the end of tensor 0"),
        ({"tensor": 1}, "names tensor 1 of 1"),
        ({"block_stride_bytes": 8}, "blocks would overlap"),
        ({"size_bytes": 0}, "size is 0"),
        ({"part_stride_bytes": 8}, "two pieces overlap"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(daemon, change, message):
    rank = Rank(daemon, heads=[0])
    pieces = [dataclasses.replace(rank.layouts[0].pieces[0], **change)]
    rank.layouts = [dataclasses.replace(rank.layouts[0], pieces=pieces)]
    with pytest.raises(kvloft.InvalidArgument, match=message):
        rank.register("auto")


@pytest.mark.parametrize("paths", [("staged", "direct"), ("direct", "staged"), ("staged",) * 2])
def test_ranks_on_any_paths_share_a_sparse_store_and_a_lease(daemon, paths):
    ranks = [Rank(daemon, [head], "hybrid", path) for head, path in enumerate(paths)]
    cache = ranks[0].cache
    keys, window = cache.keys(range(12)), [None] * 3 + [7, 8] + [None] * 5 + [40, 3]
    for rank in ranks:
        assert cache.lookup(keys).count == 0
        assert rank.store(keys, [scattered(24, 1), window], slices=2, store_id="s").wait() == 12
    with cache.lookup(keys, limit=9) as shorter:
        assert shorter.count == 5

    readers = [*ranks, Rank(daemon, model="hybrid"), Rank(daemon, model="hybrid", path="direct")]
    lease = cache.lookup(keys, readers=len(readers)).share()
    for rank in readers:
        rank.fill(seed=9)
        full, states = scattered(24, 2), scattered(12, 3)  # Only the last two are in the window.
        full[0] = full[7] = None  # The engine has these blocks already.
        rank.check_load(lease, [full, states], written=[full, [None] * 10 + states[10:]])
    assert is_idle(daemon)
    assert daemon.status()["hit_tokens"] == 12


def test_replicated_bytes_are_stored_by_one_rank_and_loaded_by_all(daemon):
    ranks = [Rank(daemon), Rank(daemon)]
    keys, blocks = ranks[0].cache.keys(range(8)), [scattered(16, 1)]
    for number, rank in enumerate(ranks):
        both = rank.layouts[0]
        rank.layouts[0] = dataclasses.replace(both, pieces=[both.pieces[number]])
        rank.compute(blocks)  # So the other head holds noise.
        pieces = list(both.pieces)
        pieces[1 - number] = dataclasses.replace(pieces[1 - number], load_only=True)
        rank.layouts[0] = dataclasses.replace(both, pieces=pieces)
        rank.register("staged")
        assert rank.cache.store(keys, rank.memory, blocks, slices=2, store_id="s").wait() == 8
    assert ranks[0].cache.get(keys) == model_chunks(8)
    ranks[1].check_load(ranks[1].cache.lookup(keys).share(), [scattered(16, 2)])


def test_a_rank_with_no_share_takes_part_in_a_store_and_a_lease(daemon):
    ranks = [Rank(daemon, [], "hybrid"), Rank(daemon, [0, 1], "hybrid")]
    keys, groups = ranks[0].cache.keys(range(5)), [scattered(10, 1), [None] * 3 + [4, 2]]
    for rank in ranks:
        assert rank.store(keys, groups, slices=2, store_id="s").wait() == 5
    lease = ranks[0].cache.lookup(keys, readers=2).share()
    for rank in ranks:
        rank.fill(seed=9)
        rank.check_load(lease, groups)
    assert is_idle(daemon)


def test_a_store_of_held_chunks_reads_no_block(daemon, pause):
    rank, (reached, _) = Rank(daemon), pause("gather", call=1)
    assert rank.cache.store(stored(rank, 9), rank.memory, scattered(18, 1)).wait() == 9
    assert not reached.is_set()


def test_a_store_waits_for_its_event(daemon):
    rank, queries, fired = Rank(daemon), [], threading.Event()
    event = type("Event", (), {"query": lambda _: queries.append(1) or fired.is_set()})()
    keys, blocks = rank.cache.keys(range(4)), [scattered(8, 1)]
    store = rank.cache.store(keys, rank.memory, blocks, event=event)
    wait_until(lambda: len(queries) > 20)
    rank.compute(blocks)
    fired.set()
    assert store.wait() == 4
    assert rank.cache.get(keys) == model_chunks(4)


def test_blocks_reused_after_a_cancel_are_not_published(daemon, pause):
    rank, (reached, resume) = Rank(daemon), pause("gather", call=4)
    keys = rank.cache.keys(range(4))  # One chunk to a part, so the last is being read.
    store = rank.store(keys, [scattered(8, 1)])
    assert reached.wait(20)
    assert store.cancel()
    rank.fill(seed=9)
    resume.set()
    wait_until(lambda: is_idle(daemon))
    assert rank.cache.get(keys) == []
    assert rank.store(keys, [scattered(8, 2)]).wait() == 4
    assert rank.cache.get(keys) == model_chunks(4)


@pytest.mark.parametrize("model", GROUPS)
def test_a_cancelled_load_keeps_its_blocks_until_its_copy_ends_and_leaves_no_lease(
    daemon, pause, model
):
    rank, (reached, resume) = Rank(daemon, model=model), pause("scatter", call=1)
    keys, groups = rank.cache.keys(range(12)), [scattered(24, 1), scattered(12, 2)]
    groups = groups[: len(GROUPS[model])]
    assert rank.store(keys, groups).wait() == 12
    load = rank.cache.load(rank.cache.lookup(keys).share(), rank.memory, groups)
    assert reached.wait(20)
    assert not load.cancel() and not load.done()
    resume.set()
    with pytest.raises(kvloft.Cancelled):
        load.wait()
    rank.fill(seed=9)
    reused = rank.image()
    wait_until(lambda: is_idle(daemon))
    assert rank.image() == reused
    assert load.arrived == 0
    assert daemon.status()["hit_tokens"] < 12


def test_close_waits_for_the_copy_under_way_and_registering_again_works(daemon, pause):
    rank, (reached, resume) = Rank(daemon), pause("gather", call=2)
    keys = rank.cache.keys(range(8))
    store = rank.store(keys, [scattered(16, 1)])
    assert reached.wait(20)
    closing = threading.Thread(target=rank.memory.close)
    closing.start()
    closing.join(1)  # Longer than close waits for the daemon alone.
    assert closing.is_alive()
    resume.set()
    closing.join()
    with pytest.raises(kvloft.Cancelled):
        store.wait()
    assert daemon.status()["engines"][0]["registered_bytes"] == 0
    rank.register("staged")
    assert rank.store(keys, [scattered(16, 1)]).wait() == 8


@pytest.mark.parametrize(("model", "count"), [("plain", 7), ("hybrid", 0)])
def test_a_damaged_chunk_ends_a_load_where_a_direct_one_would_end(
    daemon, monkeypatch, model, count
):
    monkeypatch.setattr(_staging, "PART_BYTES", 6 * PART_BYTES)  # So it ends within a part.
    rank = Rank(daemon, [0, 1], model)
    keys, groups = rank.cache.keys(range(12)), [scattered(24, 1), scattered(12, 2)]
    groups = groups[: len(GROUPS[model])]
    assert rank.store(keys, groups).wait() == 12
    daemon.kill()
    with (daemon.memory_path / "kvloft.data").open("r+b") as pool:
        os.pwrite(pool.fileno(), b"damage", pool.read().index(model_block(0, 14)[:64]))
    daemon.start()

    rank.fill(seed=9)
    groups[0][12] = None
    expected = rank.image([groups[0][: 2 * 7]])
    load = rank.cache.load(rank.cache.lookup(keys).share(), rank.memory, groups)
    assert (load.wait(), load.reason, load.arrived) == (count, "damaged", 7)
    assert rank.image() == expected
    assert is_idle(daemon)
    assert daemon.status()["hit_tokens"] == 7


@pytest.mark.parametrize("method", ["gather", "scatter"])
def test_a_frozen_daemon_holds_no_block_and_serves_again_when_it_wakes(daemon, pause, method):
    rank, (reached, resume) = Rank(daemon, timeout=3), pause(method, call=2)
    keys, blocks = rank.cache.keys(range(12)), [scattered(24, 1)]
    if method == "gather":
        transfer = rank.store(keys, blocks)
    else:
        transfer = rank.cache.lookup(stored(rank, 12)).load(rank.memory, blocks)
    assert reached.wait(20)
    daemon.freeze()
    resume.set()
    with pytest.raises(kvloft.Unavailable):
        transfer.wait()
    rank.fill(seed=9)
    reused = rank.image()
    daemon.thaw()
    wait_until(lambda: is_idle(daemon))
    assert rank.image() == reused
    assert rank.cache.get(keys) == ([] if method == "gather" else model_chunks(12))
    assert rank.store(keys, blocks).wait() == 12
    rank.check_load(rank.cache.lookup(keys).share(), [scattered(24, 2)])


def test_no_load_uses_the_buffer_while_the_daemon_may_still_write_to_it(daemon, pause):
    """The test plays a daemon that froze in the middle of a copy, by setting its claim."""
    rank, (reached, resume) = Rank(daemon), pause("scatter", call=1)
    keys, blocks = stored(rank, 4), [scattered(8, 1)]
    leases = [rank.cache.lookup(keys).share() for _ in range(2)]
    words = rank.client._connection.current().fence._words
    daemon.freeze()
    first = rank.cache.load(leases[0], rank.memory, blocks)
    wait_until(lambda: rank.memory._route._staging._transfers.copy().pop()._last)
    words[1] += 1  # Of the first slot.
    assert first.cancel()
    wait_until(lambda: words[0] == 0)
    daemon.thaw()

    expected, second = rank.image(blocks), rank.cache.load(leases[1], rank.memory, blocks)
    wait_until(lambda: daemon.status()["leases"] == 1)
    assert not reached.wait(0.5)
    words[1] -= 1
    resume.set()
    assert second.wait() == 4
    assert rank.image() == expected


def test_a_store_starts_again_with_the_daemon_that_follows_a_killed_one(daemon, pause):
    rank, (reached, resume) = Rank(daemon, timeout=60), pause("gather", call=3)
    keys = rank.cache.keys(range(12))
    store = rank.store(keys, [scattered(24, 1)])
    assert reached.wait(20)
    daemon.restart()
    resume.set()
    assert store.wait() == 12
    assert rank.cache.get(keys) == model_chunks(12)


def test_a_load_fails_with_a_killed_daemon_and_the_next_one_works(daemon, pause):
    rank, (reached, resume) = Rank(daemon), pause("scatter", call=2)
    keys = stored(rank, 12)
    load = rank.cache.lookup(keys).load(rank.memory, scattered(24, 1))
    assert reached.wait(20)
    daemon.kill()
    resume.set()
    with pytest.raises(kvloft.Unavailable):
        load.wait()
    daemon.start()
    rank.check_load(rank.cache.lookup(keys).share(), [scattered(24, 2)])
