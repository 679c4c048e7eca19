"""Prints the benchmark's GPU rows as JSON, or the same rows with the reason why they cannot run.

`--device cpu` rehearses the script without a GPU, and its figures mean nothing.
"""

import argparse
import contextlib
import ctypes
import importlib.util
import json
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from daemon import Daemon

import kvloft

# Llama 3.1 70B in bf16.
LAYERS, LAYER_BYTES, BLOCKS_PER_CHUNK = 80, 64 << 10, 4
CHUNK_BYTES = BLOCKS_PER_CHUNK * LAYERS * LAYER_BYTES
CASES = {
    "1 rank, cross-layer": (1, False),
    "1 rank, per-layer": (1, True),
    "8 ranks, cross-layer": (8, False),
    "8 ranks, per-layer": (8, True),
}
COPY_ROW = {"unit": "B/s", "baseline_name": "pinned cudaMemcpy", "at_least": 0.9}
MATMUL_ROW = {
    "name": "GPU matmul beside transfers",
    "unit": "s",
    "baseline_name": "alone",
    "at_most": 1.02,
}


def reason_not_to_run():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    if driver.cuInit(0) != 0:
        return "the NVIDIA driver finds no GPU"
    if importlib.util.find_spec("torch") is None:
        return f"{sys.executable} has no torch"
    return None


def layout_of(rank, ranks, per_layer, blocks):
    """As the vLLM connector registers BHLNC and LBHNC. All ranks share one tensor."""
    share = LAYER_BYTES // ranks
    first = rank * blocks * LAYERS * share
    if per_layer:
        piece = kvloft.Piece(
            offset_bytes=first,
            block_stride_bytes=share,
            size_bytes=share,
            part_offset_bytes=rank * share,
            repeat=LAYERS,
            repeat_stride_bytes=blocks * share,
            part_stride_bytes=LAYER_BYTES,
        )
    else:
        piece = kvloft.Piece(
            offset_bytes=first,
            block_stride_bytes=LAYERS * share,
            size_bytes=LAYERS * share,
            part_offset_bytes=rank * LAYERS * share,
        )
    return kvloft.Layout(block_count=blocks, pieces=[piece], blocks_per_chunk=BLOCKS_PER_CHUNK)


class Device:
    """The KV cache of twice a prefix, and the work that kvloft is compared with."""

    def __init__(self, name, chunks):
        import torch

        self.torch, self.chunks = torch, chunks
        self.size_bytes = chunks * CHUNK_BYTES
        self._on_gpu = name != "cpu"
        if self._on_gpu:
            torch.cuda.set_device(name)
            self.kv = torch.empty(2 * self.size_bytes, dtype=torch.uint8, device=name)
        else:
            self.kv = torch.frombuffer(kvloft.SharedMemory(2 * self.size_bytes), dtype=torch.uint8)
        self._host = torch.zeros(self.size_bytes, dtype=torch.uint8, pin_memory=self._on_gpu)
        side, dtype = (8192, torch.bfloat16) if self._on_gpu else (256, torch.float32)
        self._matrix = torch.randn(side, side, dtype=dtype, device=name)

    def wait(self):
        if self._on_gpu:
            self.torch.cuda.synchronize()

    def _timed(self, work):
        self.wait()
        start = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - start

    def copy_in(self):
        return self._timed(lambda: self.kv[: self.size_bytes].copy_(self._host, non_blocking=True))

    def copy_out(self):
        return self._timed(lambda: self._host.copy_(self.kv[: self.size_bytes], non_blocking=True))

    def multiply(self):
        product = self.torch.empty_like(self._matrix)
        return self._timed(
            lambda: [self.torch.mm(self._matrix, self._matrix, out=product) for _ in range(200)]
        )


class Engine:
    """All ranks on one device, so that together they move whole chunks over one link."""

    def __init__(self, client, device, name, stack):
        self._client, self._device = client, device
        self._ranks, self._per_layer = CASES[name]
        self._block_count = 2 * device.chunks * BLOCKS_PER_CHUNK
        self._cache = client.open(name, CHUNK_BYTES, 16 * BLOCKS_PER_CHUNK)
        self._memories = [
            stack.enter_context(
                self._cache.register(
                    [device.kv], layout_of(rank, self._ranks, self._per_layer, self._block_count)
                )
            )
            for rank in range(self._ranks)
        ]
        self._keys, self._blocks = [], []

    def _scatter(self):
        self._blocks = random.sample(range(self._block_count), self._block_count // 2)

    def _finish(self, transfers):
        if any(transfer.wait() != self._device.chunks for transfer in transfers):
            raise RuntimeError("a transfer fell short")

    def store(self):
        self._scatter()
        self._keys = [os.urandom(16) for _ in range(self._device.chunks)]
        options = {"store_id": os.urandom(8).hex(), "slices": self._ranks}
        start = time.perf_counter()
        self._finish(
            [
                self._cache.store(self._keys, each, self._blocks, **options)
                for each in self._memories
            ]
        )
        seconds = time.perf_counter() - start
        self._client.drain()
        return seconds

    def load(self):
        self._scatter()
        start = time.perf_counter()
        with self._cache.lookup(self._keys, readers=self._ranks) as hit:
            self._finish([hit.load(each, self._blocks) for each in self._memories])
            return time.perf_counter() - start

    def _prefix(self):
        outer = (self._ranks, LAYERS if self._per_layer else 1, self._block_count)
        return self._device.kv.view(*outer, -1)[:, :, self._blocks]

    def check_round_trip(self):
        self._device.kv.view(self._device.torch.int64).random_()
        self._device.wait()
        self.store()
        stored = self._prefix()
        self._device.kv.zero_()
        self._device.wait()
        self.load()
        if not stored.equal(self._prefix()):
            raise RuntimeError("the prefix came back with other bytes")

    def multiply_beside_transfers(self):
        began, ended = threading.Event(), threading.Event()

        def transfer():
            began.set()
            while not ended.is_set():
                self.store()
                for _ in range(3):
                    self.load()

        with ThreadPoolExecutor(1) as thread:
            transfers = thread.submit(transfer)
            began.wait()
            try:
                return self._device.multiply()
            finally:
                ended.set()
                transfers.result()


def interleaved(ours, baseline, rounds, size_bytes=None):
    """Seconds, or bytes a second. The order turns, and the first round is not counted."""
    trials = [("ours", ours), ("baseline", baseline), ("control", baseline)]
    series = {name: [] for name, _ in trials}
    for turn in range(rounds + 1):
        for name, trial in trials[turn % 3 :] + trials[: turn % 3]:
            seconds = trial()
            series[name].append(size_bytes / seconds if size_bytes else seconds)
    return {name: values[1:] for name, values in series.items()}


def measure(arguments):
    device = Device(arguments.device, arguments.chunks)
    rounds, rows = arguments.rounds, []
    with (
        Daemon(memory=str(2 * device.size_bytes + (64 << 20))) as daemon,
        kvloft.connect(daemon.address, timeout=120) as client,
    ):
        for case in CASES:
            with contextlib.ExitStack() as stack:
                engine = Engine(client, device, case, stack)
                engine.check_round_trip()
                for name, ours, baseline in (
                    ("GPU store", engine.store, device.copy_out),
                    ("GPU load", engine.load, device.copy_in),
                ):
                    series = interleaved(ours, baseline, rounds, device.size_bytes)
                    rows.append({"name": name, "case": case} | COPY_ROW | series)
                if case.startswith("8"):
                    series = interleaved(engine.multiply_beside_transfers, device.multiply, rounds)
                    rows.append(MATMUL_ROW | {"case": case} | series)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--chunks", type=int, default=64, help="of 20 MiB in a transfer")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--required", action="store_true", help="fail if the rows cannot run")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        rows = [row | {"note": "a rehearsal without a GPU"} for row in measure(arguments)]
    elif (reason := reason_not_to_run()) is None:
        rows = measure(arguments)
    elif arguments.required:
        sys.exit(f"the GPU rows cannot run: {reason}")
    else:
        rows = [{"name": "GPU store"} | COPY_ROW, {"name": "GPU load"} | COPY_ROW, MATMUL_ROW]
        rows = [row | {"case": "", "ours": [], "note": reason} for row in rows]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
