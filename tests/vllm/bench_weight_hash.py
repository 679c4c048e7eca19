"""Measures what the digest of the weights costs a real engine, at its start and in a decode step.

    PYTHONPATH=client/python:tests build/vllm/bin/python tests/vllm/bench_weight_hash.py [DTYPE]

Two starts differ by more than the hash takes, so this times the hashing within one start, from the
process's first import to its first answer. It counts the process's CPU time, which a busy machine
does not distort, and runs on one thread.
"""

import functools
import os
import statistics
import sys
import time
import timeit

import conftest  # noqa: F401 (It sets the engine's environment.)

os.environ["OMP_NUM_THREADS"] = "1"

import vllm
from daemon import Daemon
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm_server import MODEL, REVISION

from kvloft.vllm import _hidden_weights
from kvloft.vllm._weight_watch import WeightWatch

CALLS = 100_000


def timed(function, spent_s):
    @functools.wraps(function)
    def call(*arguments):
        began = time.process_time()
        try:
            return function(*arguments)
        finally:
            spent_s.append(time.process_time() - began)

    return call


def main(dtype="bfloat16"):
    hashing_s, steps_s = [], []
    WeightWatch.__init__ = timed(WeightWatch.__init__, hashing_s)
    _hidden_weights._matrix_hash = timed(_hidden_weights._matrix_hash, hashing_s)
    with Daemon(memory="256MiB") as daemon:
        transfer = KVTransferConfig(
            kv_connector="KvloftConnector",
            kv_connector_module_path="kvloft.vllm",
            kv_role="kv_both",
            kv_connector_extra_config={"address": daemon.address},
        )
        llm = vllm.LLM(
            MODEL,
            revision=REVISION,
            dtype=dtype,
            enforce_eager=True,
            max_model_len=1024,
            kv_cache_memory_bytes=256 << 20,
            kv_transfer_config=transfer,
        )
        llm.generate("Hello", vllm.SamplingParams(max_tokens=1), use_tqdm=False)
        start_s, hash_s = time.process_time(), sum(hashing_s)

        llm.llm_engine.step = timed(llm.llm_engine.step, steps_s)
        llm.generate("Hello", vllm.SamplingParams(max_tokens=64, ignore_eos=True), use_tqdm=False)
        watch = get_kv_transfer_group()._worker._watch
        call_s = timeit.timeit(watch.digest, number=CALLS, timer=time.process_time) / CALLS
        watch.invalidate()
        again_s = timeit.timeit(watch.digest, number=1, timer=time.process_time)
        llm.llm_engine.engine_core.shutdown()

    step_s = statistics.median(steps_s)
    print(f"start: {start_s:.1f} s, of which hashing {hash_s:.3f} s ({hash_s / start_s:.2%})")
    print(f"decode step: {step_s * 1e3:.1f} ms, of which the digest {call_s * 1e6:.2f} us")
    print(f"hashing again, after a reset: {again_s * 1e3:.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
