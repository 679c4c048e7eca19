"""Prints real vLLM's mean TTFT over a slowed tier, restoring always, never and automatically.

    PYTHONPATH=tests build/vllm/bin/python tests/vllm/bench_restore.py [ROUNDS]

One engine serves all three in turn, by the request's own hint. Before each turn the prompts are on
an fs tier alone. `slow_drive` gives each read of a chunk its time.
"""

import conftest  # noqa: F401  # isort: skip

import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import vllm
from daemon import BIN_DIR, Daemon
from stepped_engine import transfer_config
from vllm_server import MODEL, REVISION

import kvloft

READ_MS = (14, 451, 1133)
MODES = ("always", "never", "auto")
CHUNK_TOKENS = 128  # 5.9 MB.
PROMPT_CHUNKS = (2, 12, 1, 6, 3, 9)
PROMPTS = [
    random.Random(chunks).choices(range(100, 40000), k=chunks * CHUNK_TOKENS + 20)
    for chunks in PROMPT_CHUNKS
]
POOL_MIB = 512


class Bench:
    def __init__(self, daemon, client):
        self._client = client
        self._llm = vllm.LLM(
            MODEL,
            revision=REVISION,
            kv_transfer_config=transfer_config(address=daemon.address, chunk_tokens=CHUNK_TOKENS),
            enforce_eager=True,
            dtype="float32",
            max_model_len=2048,
            kv_cache_memory_bytes=512 << 20,
        )
        self._engine = self._llm.llm_engine
        self._filler = client.open("filler", 8 << 20)
        self._buffer = self._filler.host_buffer(POOL_MIB // 8)

    def _step(self):
        began, outputs = time.perf_counter(), self._engine.step()
        if time.perf_counter() - began < 0.005:
            time.sleep(0.001)  # As vLLM's loop does while it computes nothing.
        return outputs

    def serve(self, prompts, mode):
        """Sends them at once. Returns each one's TTFT, and how many tokens it was spared."""
        hints = {"kv_transfer_params": {"kvloft": {"restore": mode}}}
        began, results = time.perf_counter(), []
        for prompt in prompts:
            sampling = vllm.SamplingParams(max_tokens=1, temperature=0, extra_args=hints)
            self._engine.add_request(os.urandom(8).hex(), {"prompt_token_ids": prompt}, sampling)
        while len(results) < len(prompts):
            for output in self._step():
                results.append((time.perf_counter() - began, output.num_cached_tokens))
        while self._engine.engine_core.engine_core.scheduler.has_requests():
            self._step()
        return results

    def leave_on_tier(self):
        assert self._llm.reset_prefix_cache()
        self._client.drain()
        keys = [os.urandom(16) for _ in range(len(self._buffer))]
        while self._filler.store(keys, self._buffer, range(len(keys))).wait() < len(keys):
            time.sleep(0.05)  # A probe still has its room.

    def turn(self, mode, at_once):
        self.leave_on_tier()
        batches = [PROMPTS] if at_once else [[prompt] for prompt in PROMPTS]
        return [result for batch in batches for result in self.serve(batch, mode)]


def compare(bench, at_once, rounds):
    results = {mode: [] for mode in MODES}
    for number in range(rounds):
        for mode in MODES[number % 3 :] + MODES[: number % 3]:
            results[mode] += bench.turn(mode, at_once)
    held_tokens = rounds * sum(PROMPT_CHUNKS) * CHUNK_TOKENS
    restored = {mode: sum(tokens for _, tokens in results[mode]) / held_tokens for mode in MODES}
    assert (restored["always"], restored["never"]) == (1, 0), restored
    always, never, auto = (statistics.mean(ttft for ttft, _ in results[mode]) for mode in MODES)
    times = " | ".join(f"{1000 * seconds:.0f}" for seconds in (always, never, auto))
    return f"{times} | {auto / min(always, never):.2f} | {restored['auto']:.0%}"


def main(rounds=3):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tier, read_ms_file = f"type=fs,path={folder / 'tier'},size=2GiB", folder / "read_ms"
        env = {
            "LD_PRELOAD": str(BIN_DIR / "libslow_drive.so"),
            "SLOW_DRIVE_FILE": str(read_ms_file),
        }
        daemon = Daemon("--policy", "lru", "--tier", tier, memory=f"{POOL_MIB}MiB", env=env)
        stack.enter_context(daemon)
        client = stack.enter_context(kvloft.connect(daemon.address, timeout=60))
        bench = Bench(daemon, client)
        for prompt in PROMPTS:
            bench.serve([prompt], "never")
        client.drain()
        daemon.flags[-1] += ",read-only=true"  # Or the filler would be written too.
        daemon.terminate()
        daemon.start()
        while not bench.turn("always", at_once=True)[-1][1]:
            pass  # The engine is attaching again.

        print("| Read | Requests | Always, ms | Never | Auto | Auto / better | Auto restores |")
        for read_ms in READ_MS:
            read_ms_file.write_text(str(read_ms))
            bench.turn("auto", at_once=False)  # In which the daemon finds the tier changed.
            for at_once in (False, True):
                row = compare(bench, at_once, rounds)
                load = "Six at once" if at_once else "One at a time"
                print(f"| {read_ms} ms | {load} | {row} |", flush=True)
        print(daemon.run("status").stdout)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
