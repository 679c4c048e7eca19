"""Loads from a tier that is slow or hangs. A class for each copy path derives from `LongLoads`."""

import contextlib
import functools
import time

import pytest
from daemon import wait_until

import kvloft
from e2e import oracle
from e2e.oracle import KIB
from shared.stores import Folder

CHUNK_BYTES, CHUNKS, HEAD = 256 * KIB, 32, 6
KEYS = oracle.chain("long", CHUNKS)
TIMEOUT_S = 3
FULL, WINDOW = kvloft.Group(CHUNK_BYTES), kvloft.Group(4 * KIB, window_chunks=2)
MODELS = {"plain": [FULL], "hybrid": [WINDOW, FULL], "windows": [WINDOW]}


class Engine:
    """Has a tensor for each group, in which block i is for chunk i."""

    def __init__(self, client, model, copy_path):
        self.cache = client.open(model, chunk_tokens=1, groups=MODELS[model])
        sizes = [group.chunk_bytes for group in self.cache.groups]
        self.tensors = [kvloft.SharedMemory(CHUNKS * size_bytes) for size_bytes in sizes]
        pieces = [
            kvloft.Piece(tensor=index, block_stride_bytes=size_bytes, size_bytes=size_bytes)
            for index, size_bytes in enumerate(sizes)
        ]
        layouts = [kvloft.Layout(block_count=CHUNKS, pieces=[piece]) for piece in pieces]
        self.memory = self.cache.register(self.tensors, layouts, copy_path=copy_path)

    def blocks(self, count=CHUNKS):
        return [list(range(count))] * len(self.tensors)

    def store(self):
        for tensor, group in zip(self.tensors, self.cache.groups, strict=True):
            tensor[:] = b"".join(oracle.pattern(key, group.chunk_bytes) for key in KEYS)
        assert self.cache.store(KEYS, self.memory, self.blocks()).wait() == CHUNKS

    def load(self, count=CHUNKS):
        hit = self.cache.lookup(KEYS, limit=count)
        assert hit.count == count
        return self.cache.load(hit.share(), self.memory, self.blocks(count))

    def wipe(self):
        for tensor in self.tensors:
            tensor[:] = bytes(len(tensor))

    def holds(self, count):
        """Whether the last group, which has no window, has exactly the leading chunks."""
        expected = b"".join(oracle.pattern(key, CHUNK_BYTES) for key in KEYS[:count])
        return self.tensors[-1][:] == expected.ljust(CHUNKS * CHUNK_BYTES, b"\0")


def counted_chunks(daemon):
    def status_if_settled():
        status = daemon.status()
        return status["leases"] == status["transfers_in_flight"] == 0 and status

    status = wait_until(status_if_settled, "the load to be counted")
    return status["hit_tokens"], oracle.nonzero(status["missed_tokens"])


class LongLoads:
    copy_path: str

    @pytest.fixture
    def storage(self, tmp_path):
        with contextlib.closing(Folder(tmp_path)) as folder:
            yield folder

    @pytest.fixture
    def start(self, start_daemon, storage):
        """Gives a daemon that has the prompt only in its tier, and an engine."""
        with contextlib.ExitStack() as stack:
            yield functools.partial(self._start, start_daemon, storage, stack)

    def _start(self, start_daemon, storage, stack, model, memory="32MiB", timeout_s=60):
        tier = storage.tier(size="64MiB", admit="all", timeout="1h")
        daemon = start_daemon("--tier", tier, env=storage.env)
        with oracle.connect(daemon) as client:
            Engine(client, model, "direct").store()
            client.drain()
        daemon.memory = memory
        oracle.reboot(daemon)
        chunks = CHUNKS * len(MODELS[model])
        wait_until(lambda: daemon.tier("fs")["chunks"] == chunks, "the tier's chunks")
        client = stack.enter_context(kvloft.connect(daemon.address, timeout=timeout_s))
        return daemon, Engine(client, model, self.copy_path)

    @staticmethod
    def _hang_behind_the_head(storage, engine):
        """Returns a load of which the leading chunks have arrived, and no others can."""
        assert engine.load(HEAD).wait() == HEAD
        engine.wipe()
        storage.hang()
        load = engine.load()
        wait_until(lambda: load.arrived == HEAD, "the chunks of the pool to arrive")
        return load

    @pytest.mark.parametrize("model", ["plain", "hybrid"])
    def test_a_load_that_makes_progress_outlasts_the_timeout(self, start, storage, model):
        # This pool has room for two reads at a time, so the load takes 16 delays or more.
        daemon, engine = start(model, memory="1MiB", timeout_s=TIMEOUT_S)
        storage.delay(250)
        began, load = time.monotonic(), engine.load()
        assert (load.wait(), load.reason, load.arrived) == (CHUNKS, "", CHUNKS)
        assert time.monotonic() - began > TIMEOUT_S, "the tier was too quick to show anything"
        assert engine.holds(CHUNKS)
        assert counted_chunks(daemon) == (CHUNKS, {})

    def test_a_load_behind_a_long_one_does_not_time_out(self, start, storage):
        _, engine = start("plain", memory="1MiB", timeout_s=TIMEOUT_S)
        storage.delay(250)
        loads = engine.load(), engine.load(1)
        wait_until(loads[1].done, timeout_s=120)
        assert [load.wait() for load in loads] == [CHUNKS, 1]

    @pytest.mark.parametrize(("model", "count"), [("plain", HEAD), ("hybrid", 0)])
    def test_a_hung_tier_ends_a_load_with_what_has_arrived(self, start, storage, model, count):
        daemon, engine = start(model, timeout_s=TIMEOUT_S)
        load = self._hang_behind_the_head(storage, engine)
        # On a busy machine, the client may run out of patience just before the daemon answers.
        with contextlib.suppress(kvloft.Unavailable):
            assert (load.wait(), load.reason) == (count, "deadline")
        assert load.arrived == HEAD
        assert engine.holds(HEAD)
        hit_chunks, missed = counted_chunks(daemon)
        assert (hit_chunks, sum(missed.values())) == (2 * HEAD, CHUNKS - HEAD)

    @pytest.mark.parametrize("model", ["plain", "hybrid"])
    def test_a_cancelled_load_keeps_what_has_arrived_and_counts_it(self, start, storage, model):
        daemon, engine = start(model)
        load = self._hang_behind_the_head(storage, engine)
        load.cancel()
        with pytest.raises(kvloft.Cancelled):
            load.wait()
        storage.heal()
        assert counted_chunks(daemon) == (2 * HEAD, {"cancelled": CHUNKS - HEAD})
        assert load.arrived == HEAD
        assert engine.holds(HEAD)

    @pytest.mark.parametrize("fault", ["freeze", "restart"])
    def test_a_daemon_that_stops_ends_a_load_with_what_has_arrived(self, start, storage, fault):
        daemon, engine = start("hybrid", timeout_s=TIMEOUT_S)
        load = self._hang_behind_the_head(storage, engine)
        daemon.storage_hangs = True
        getattr(daemon, fault)()
        with contextlib.suppress(kvloft.Unavailable):
            assert (load.wait(), load.reason) == (0, "deadline")  # If it stalled before the fault.
        assert load.arrived == HEAD
        assert engine.holds(HEAD)

    def test_with_only_windows_nothing_has_arrived_until_all_has(self, start, storage):
        daemon, engine = start("windows")
        assert engine.load(CHUNKS - 1).wait() == CHUNKS - 1
        engine.wipe()
        storage.hang()
        copied_bytes, load = daemon.tier("memory")["read_bytes"], engine.load()
        wait_until(lambda: daemon.tier("memory")["read_bytes"] > copied_bytes, "half the window")
        assert load.arrived == 0
        storage.heal()
        assert (load.wait(), load.arrived) == (CHUNKS, CHUNKS)
