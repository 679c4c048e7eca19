"""Times the first token by prefill, and after a restore from the pool and from disk.

A restore is timed from the prompt's tokens to the first token: the keys, the lookup, the load into
shuffled blocks, and a forward pass over the tokens behind the last whole chunk. Its logits must
equal, bit for bit, those of the same pass over KV that never left the GPU.
"""

import os
import random
import statistics
import time
from typing import Any

import device
import torch
from daemon import Daemon
from findings import STAND_IN, case, finish, report
from qwen import BLOCK_TOKENS, Qwen, Shape
from torch.nn.attention import SDPBackend, sdpa_kernel

import kvloft

SHAPE = Shape(2, 128, 4, 2, 32, 256, 512) if STAND_IN else Shape()
LENGTHS = (320, 640, 960, 2000) if STAND_IN else (8000, 16000, 24000, 50000)
CHUNK_TOKENS = 64  # The connector's default for this model.
CHUNK_BLOCKS = CHUNK_TOKENS // BLOCK_TOKENS
BLOCKS = -(-LENGTHS[-1] // BLOCK_TOKENS)
# Prefill in one pass rounds differently from two passes. Unrelated logits would differ by 1.4.
ROUNDING_ERROR = 0.3


def _hit_chunks(length: int) -> int:
    return (length - 1) // CHUNK_TOKENS


def _error(logits: Any, expected: Any) -> float:
    return float((logits - expected).norm() / expected.norm())


class Prompt:
    """The model and one prompt, whose beginnings are the shorter prompts."""

    def __init__(self) -> None:
        self.model = Qwen(SHAPE, BLOCKS)
        self.ids = random.choices(range(SHAPE.vocabulary), k=LENGTHS[-1])
        self._tokens = torch.tensor(self.ids, device=device.DEVICE)
        self.clear()

    def clear(self) -> None:
        """Zeroes the KV cache, and gives the prompt other blocks."""
        self.model.kv.zero_()
        self.blocks = random.sample(range(BLOCKS), BLOCKS)
        self.table = torch.tensor(self.blocks, device=device.DEVICE)
        device.wait()

    def prefill(self, length: int) -> Any:
        return self.model.logits(self._tokens[:length], 0, self.table)

    def after_hit(self, length: int) -> Any:
        start = _hit_chunks(length) * CHUNK_TOKENS
        return self.model.logits(self._tokens[:length], start, self.table)


def _prefill_seconds(prompt: Prompt, length: int) -> tuple[float, str, Any]:
    """With the quickest attention kernel, since a slow prefill would flatter the restore.

    It also returns that kernel's name and the logits.
    """
    runs = []
    for backend in SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION:
        try:
            with sdpa_kernel(backend):
                logits = prompt.prefill(length)
                runs.append((device.seconds(lambda: prompt.prefill(length)), backend.name, logits))
        except RuntimeError as error:
            print(f"{backend.name} cannot run: {error}")
    return min(runs)


class Baseline:
    """What prefill takes and gives for each length."""

    def __init__(self, prompt: Prompt) -> None:
        self.seconds, kernels, prefilled = {}, {}, {}
        for n in LENGTHS:
            self.seconds[n], kernels[n], prefilled[n] = _prefill_seconds(prompt, n)
        self.kv = prompt.model.kv[prompt.table]
        # The longest goes first, since each pass overwrites the KV behind its own hit.
        self.logits = {length: prompt.after_hit(length) for length in reversed(LENGTHS)}
        for length in LENGTHS:
            error = _error(self.logits[length], prefilled[length])
            report(
                "prefill",
                tokens=length,
                ms=1e3 * self.seconds[length],
                TFLOPs_per_s=SHAPE.prefill_flops(length) / self.seconds[length] / 1e12,
                attention=kernels[length],
                error_of_two_passes=error,
            )
            with case(f"two passes over {length} tokens"):
                assert error < ROUNDING_ERROR, "their logits are not those of one pass"


class Restorer:
    def __init__(self, prompt: Prompt, baseline: Baseline, client: kvloft.Client) -> None:
        self._prompt, self._baseline, self._client = prompt, baseline, client
        self._cache = client.open("qwen", CHUNK_BLOCKS * prompt.model.block_bytes, CHUNK_TOKENS)
        self._memory = self._cache.register([prompt.model.kv], copy_path="auto")

    def _store(self, keys: list[bytes]) -> None:
        blocks = self._prompt.blocks[: len(keys) * CHUNK_BLOCKS]
        store = self._cache.store(keys, self._memory, blocks, event=device.event())
        assert store.wait() == len(keys), f"the store fell short: {store.reason}"
        self._client.drain()

    def store_prompt(self) -> None:
        self._prompt.model.kv[self._prompt.table] = self._baseline.kv
        self._store(self._cache.keys(self._prompt.ids[:-1]))

    def flush_pool(self) -> None:
        """Fills it with other chunks, which also has all of it pinned."""
        for _ in range(2):
            self._store([os.urandom(16) for _ in range(BLOCKS // CHUNK_BLOCKS)])

    def restore(self, length: int, source: str) -> tuple[float, float, float]:
        """Returns the seconds to the load's end and to the first token, and the logits' error."""
        prompt, chunks = self._prompt, _hit_chunks(length)
        blocks = chunks * CHUNK_BLOCKS
        prompt.clear()
        start = time.perf_counter()
        with self._cache.lookup(self._cache.keys(prompt.ids[: length - 1])) as hit:
            assert hit.sources == {source: chunks}, f"the hit lies in {hit.sources}"
            load = hit.load(self._memory, prompt.blocks[:blocks])
            assert load.wait() == chunks, f"the load fell short: {load.reason}"
            loaded = time.perf_counter()
            logits = prompt.after_hit(length)
            logits.argmax().item()
            end = time.perf_counter()
        restored, computed = prompt.model.kv[prompt.table[:blocks]], self._baseline.kv[:blocks]
        assert restored.view(torch.int64).equal(computed.view(torch.int64)), "the KV differs"
        return loaded - start, end - start, self._logits_error(logits, length)

    def _logits_error(self, logits: Any, length: int) -> float:
        return _error(logits, self._baseline.logits[length])

    def measure(self, length: int, source: str, rounds: int) -> None:
        runs = [self.restore(length, source) for _ in range(rounds)]
        *times, errors = zip(*runs, strict=True)
        load_s, first_token_s = map(statistics.median, times)
        # The control: the same comparison must notice the loss of a single block.
        self._prompt.model.kv[self._prompt.blocks[1]] = 0
        control_error = self._logits_error(self._prompt.after_hit(length), length)
        report(
            "first token",
            tokens=length,
            source=source,
            path=self._memory.copy_path,
            prefill_ms=1e3 * self._baseline.seconds[length],
            restore_ms=1e3 * first_token_s,
            times_sooner=self._baseline.seconds[length] / first_token_s,
            load_GBps=_hit_chunks(length) * self._cache.chunk_bytes / load_s / 1e9,
            logits_error=statistics.mean(errors),
            with_a_block_zeroed=control_error,
        )
        assert not any(errors), "the logits differ"
        assert control_error > 0, "the logits do not depend on the restored KV"


def _from_pool(restorer: Restorer, daemon: Daemon) -> None:
    restorer.store_prompt()
    for length in LENGTHS:
        with case(f"{length} tokens from the pool"):
            restorer.measure(length, "memory", rounds=5)


def _from_disk(restorer: Restorer, daemon: Daemon) -> None:
    restorer.store_prompt()
    daemon.terminate()
    daemon.wipe_pool()
    daemon.flags[-1] += ",read-only=true"  # Or the chunks that flush the pool would be written.
    daemon.start()
    for length in LENGTHS:
        with case(f"{length} tokens from disk"):
            restorer.flush_pool()
            restorer.measure(length, "disk", rounds=1)


def main() -> None:
    prompt = Prompt()
    baseline = Baseline(prompt)
    room = f"{prompt.model.kv.nbytes * 5 // 4 >> 10}KiB"
    for stage in _from_pool, _from_disk:
        daemon = Daemon("--policy", "lru", memory=room)
        if stage is _from_disk:
            tier = f"type=disk,path={daemon.disk_path},size={room},admit=all,timeout=60s"
            daemon.flags += ["--tier", tier]
        with case(stage.__name__), daemon, kvloft.connect(daemon.address, timeout=300) as client:
            try:
                stage(Restorer(prompt, baseline, client), daemon)
            finally:
                print(daemon.log())
    finish()


if __name__ == "__main__":
    main()
