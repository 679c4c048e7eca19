"""The Python client with torch, over a stand-in driver that is slow, fails or hangs."""

import contextlib
import json
import logging
import mmap
import os
import random
import threading
from pathlib import Path

import torch
from daemon import Daemon, wait_until
from driver_round_trip import SIZE_BYTES, Gpu
from stand_in_controls import BATCH, COPY_CALLS, SINGLE, STRIDED_BATCH, TWO_D, share_settings
from sticky_error import CUDA_ERROR_ILLEGAL_ADDRESS, health

import kvloft
from kvloft import _staging, _staging_trial

CUDA_ERROR_UNKNOWN = 999
LAYERS, BLOCKS, PIECE_BYTES = 4, 32, 2048
LAYOUT = kvloft.Layout(
    block_count=BLOCKS,
    pieces=[
        kvloft.Piece(
            block_stride_bytes=PIECE_BYTES,
            size_bytes=PIECE_BYTES,
            repeat=LAYERS,
            repeat_stride_bytes=BLOCKS * PIECE_BYTES,
            part_stride_bytes=PIECE_BYTES,
        )
    ],
)


def tensor_on(gpu):
    """Torch copies it as host memory, while kvloft sees the same bytes at their device address."""

    class OnGpu(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        is_cpu = False

        def data_ptr(self):
            return gpu.pointer.value

    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:cuda-stand-in" in os.readlink(link):
                memory = mmap.mmap(int(link.name), SIZE_BYTES)
                return torch.frombuffer(memory, dtype=torch.uint8).as_subclass(OnGpu)
    raise AssertionError("the stand-in has no allocation")


class Engine:
    def __init__(self, daemon, client, tensor, copy_path):
        self.daemon = daemon
        self.cache = client.open("model", LAYERS * PIECE_BYTES, 1)
        self.memory = self.cache.register([tensor], LAYOUT, copy_path=copy_path)
        self.kv = tensor[: LAYERS * BLOCKS * PIECE_BYTES].view(LAYERS, BLOCKS, PIECE_BYTES)

    def compute(self, seed):
        """Fills blocks 0 to 3, and returns their keys."""
        self.kv[:, :4] = self.kv_of(seed)
        return self.cache.keys([seed] * 4)

    def kv_of(self, seed):
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(256, (LAYERS, 4, PIECE_BYTES), dtype=torch.uint8, generator=generator)

    def store(self, seed):
        return self.cache.store(self.compute(seed), self.memory, range(4))

    def load(self, seed, first=8):
        self.kv[:, first : first + 4] = 0
        hit = self.cache.lookup(self.cache.keys([seed] * 4))
        return hit.load(self.memory, range(first, first + 4))

    def check_load(self, seed):
        load = self.load(seed)
        assert (load.wait(), load.reason) == (4, "")
        assert torch.equal(self.kv[:, 8:12], self.kv_of(seed))

    def check_round_trip(self, seed):
        store = self.store(seed)
        assert (store.wait(), store.reason) == (4, "")
        self.check_load(seed)

    def queued_bytes(self):
        """Returns what the daemon has given to the driver, for loads and for stores."""
        copies = self.daemon.status()["gpus"][0]["copies"]
        return [sum(each["copied_bytes"].values()) for each in copies]


@contextlib.contextmanager
def engine_on(tensor, settings, *flags, copy_path="auto"):
    with Daemon(*flags, memory="4MiB") as daemon, kvloft.connect(daemon.address, 60) as client:
        try:
            yield Engine(daemon, client, tensor, copy_path)
        finally:
            settings.reset()


def forced_engine_on(tensor, settings):
    """With a forced way nothing is timed, so only a fault can turn it to staging."""
    return engine_on(tensor, settings, "--gpu-copy", "strided-batch")


def failed_batches_fall_back_to_plain_copies_and_then_to_staging(tensor, settings):
    with forced_engine_on(tensor, settings) as engine:
        for call in (STRIDED_BATCH, BATCH, TWO_D):
            settings.fail(call, CUDA_ERROR_UNKNOWN)
        engine.check_round_trip(1)
        assert engine.memory.copy_path == "cuda-ipc"
        settings.fail(SINGLE, CUDA_ERROR_UNKNOWN)
        engine.check_load(1)
        assert engine.memory.copy_path == "staged"
        engine.check_round_trip(2)
        status = engine.daemon.status()
        assert (status["leases"], status["hit_tokens"]) == (0, 12)

        settings.reset()
        engine.daemon.restart()
        engine.check_round_trip(3)
        assert engine.memory.copy_path == "cuda-ipc"


def a_store_that_meets_a_sticky_error_is_staged(tensor, settings):
    with forced_engine_on(tensor, settings) as engine:
        settings.fault = CUDA_ERROR_ILLEGAL_ADDRESS
        engine.check_round_trip(1)
        assert engine.memory.copy_path == "staged"


def start_copies_that_hang(engine, settings):
    engine.check_round_trip(1)
    before = engine.queued_bytes()
    settings.paused = True
    load, store = engine.load(1, first=16), engine.store(2)
    wait_until(lambda: engine.queued_bytes() == [2 * each for each in before], "both copies")
    return load, store


def a_hang_fails_the_health_check_and_damages_nothing(tensor, settings):
    with forced_engine_on(tensor, settings) as engine:
        daemon, cache = engine.daemon, engine.cache
        load, store = start_copies_that_hang(engine, settings)
        wait_until(lambda: daemon.log().count("hangs in the CUDA driver") == 2, "the hangs", 120)
        wait_until(lambda: health(daemon).startswith("503"), "the health check to fail")
        assert "FAILING" in daemon.run("status").stdout
        findings = json.loads(daemon.run("doctor", "--json").stdout)["findings"]
        assert "gpu_failed" in [each["check"] for each in findings]
        assert store.cancel()
        assert not load.cancel(), "the load may still write to its blocks"
        engine.check_round_trip(3)
        assert engine.memory.copy_path == "staged"

        # Other chunks take every page of the pool that is free or can be freed.
        chunks = {seed: random.randbytes(LAYERS * PIECE_BYTES) for seed in range(100, 1200)}
        for seed, chunk in chunks.items():
            cache.put(cache.keys([seed]), [chunk])
        settings.paused = False
        wait_until(load.cancel, "the load's blocks to be free")
        wait_until(lambda: daemon.status()["transfers_in_flight"] == 0, "the copies to end")
        wait_until(lambda: health(daemon) == "ok\n", "the health check to pass")
        assert torch.equal(engine.kv[:, 16:20], engine.kv_of(1))
        assert cache.lookup(cache.keys([2] * 4)).count == 0
        held = {seed: got for seed in chunks if (got := cache.get(cache.keys([seed])))}
        assert len(held) > 100
        assert all(got == [chunks[seed]] for seed, got in held.items())
        assert daemon.tier("memory")["checksum_failures"] == 0


def the_daemon_stops_while_copies_hang(tensor, settings):
    with forced_engine_on(tensor, settings) as engine:
        load, _ = start_copies_that_hang(engine, settings)
        assert engine.daemon.terminate() == 0
        wait_until(load.cancel, "the load's blocks to be free")


@contextlib.contextmanager
def replaced(owner, name, value):
    real = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, real)


def path_after_a_trial(tensor, settings, copy_path="auto"):
    """A direct copy takes two seconds a row by the stand-in's events, and no time in fact."""
    for call in COPY_CALLS:
        settings.quirks[call].extra_row_nanoseconds = 2 * 10**9
    with engine_on(tensor, settings, copy_path=copy_path) as engine:
        assert engine.memory.copy_path == "cuda-ipc"
        engine.check_round_trip(1)
        for thread in threading.enumerate():
            if thread.name == "kvloft-staging-trial":
                thread.join()
        before = engine.queued_bytes()
        engine.check_round_trip(2)
        (shown,) = engine.daemon.status()["engines"]
        assert shown["copy_path"] == engine.memory.copy_path
        assert (engine.queued_bytes() == before) == (shown["copy_path"] == "staged")
        return shown["copy_path"], shown["copy_path_reason"]


def small_pieces_are_staged_only_if_that_is_quicker(tensor, settings):
    def out_of_memory(_):
        raise torch.OutOfMemoryError("no memory")

    path, reason = path_after_a_trial(tensor, settings)
    assert path == "staged" and "GB/s staged and 0.0 GB/s direct" in reason
    assert path_after_a_trial(tensor, settings, "direct") == ("cuda-ipc", "")
    # The direct speed is 1,024 bytes a second, and this is 1.28 times that.
    with replaced(_staging_trial, "_quickest_s", lambda _: 200):
        assert path_after_a_trial(tensor, settings) == ("cuda-ipc", "")
    with replaced(_staging.Staging, "allocate", out_of_memory):
        assert path_after_a_trial(tensor, settings) == ("cuda-ipc", "")


def main():
    logging.basicConfig(level=logging.INFO)
    settings = share_settings()
    tensor = tensor_on(Gpu())
    for check in (
        failed_batches_fall_back_to_plain_copies_and_then_to_staging,
        a_store_that_meets_a_sticky_error_is_staged,
        a_hang_fails_the_health_check_and_damages_nothing,
        the_daemon_stops_while_copies_hang,
        small_pieces_are_staged_only_if_that_is_quicker,
    ):
        check(tensor, settings)
    print("every transfer was exact")


if __name__ == "__main__":
    main()
