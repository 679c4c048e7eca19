"""Plays conversations against `vllm serve` on the CPU, with each kind of offload in turn."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from suite import conversations, table
from suite.daemons import kvloft_disk_tier, start_kvloft, start_lmcache
from suite.peers import LMCACHE, VLLM, install_peers
from suite.processes import (
    CORES,
    ENVIRONMENT,
    Failure,
    exit_on_signals,
    free_port,
    leave_the_network,
    scratch_folder,
    server,
)
from suite.work import Places

_MODEL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
# The conversations have 140 MiB of KV. vLLM's own cache and the small pool hold two of the six.
_FLAGS = """--host 127.0.0.1 --enforce-eager --dtype float32 --block-size 32 --max-model-len 640
    --max-num-seqs 4 --kv-cache-memory-bytes 52M --enable-prompt-tokens-details"""
_LARGE_BYTES, _SMALL_BYTES = 512 << 20, 48 << 20
_CHUNK_TOKENS = 64  # What kvloft's connector chooses for this model.
_LOAD = 0.6
_VLLM_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": str(min(CORES, 8)),
}

_Config = dict[str, object]


def _kvloft(stack: contextlib.ExitStack, places: Places, size_bytes: int, *flags: str) -> _Config:
    _, address = start_kvloft(stack, places.memory_path, size_bytes, *flags)
    return {
        "kv_connector": "KvloftConnector",
        "kv_connector_module_path": "kvloft.vllm",
        "kv_connector_extra_config": {"address": address},
    }


def _kvloft_with_disk(stack: contextlib.ExitStack, places: Places) -> _Config:
    folder = stack.enter_context(scratch_folder(places.disk_path))
    return _kvloft(stack, places, _SMALL_BYTES, kvloft_disk_tier(folder, _LARGE_BYTES))


def _lmcache(stack: contextlib.ExitStack, _: Places) -> _Config:
    if reason := LMCACHE.why_missing():
        raise Failure(reason)
    port = start_lmcache(stack, _LARGE_BYTES, _CHUNK_TOKENS, None)[1]
    return {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": port,
        },
    }


_OFFLOADS: dict[str, Callable[[contextlib.ExitStack, Places], _Config]] = {
    "none": lambda *_: {},
    "kvloft-pool": lambda stack, places: _kvloft(stack, places, _LARGE_BYTES),
    "kvloft-disk": _kvloft_with_disk,
    "lmcache": _lmcache,
    "vllm-offloading": lambda *_: {
        "kv_connector": "OffloadingConnector",
        "kv_connector_extra_config": {"cpu_bytes_to_use": _LARGE_BYTES},
    },
}


@dataclass(frozen=True)
class Result:
    requests_per_second: float
    paced_requests_per_second: float
    hit_rate: float
    mean_ttft_seconds: float
    p95_ttft_seconds: float

    def cells(self) -> list[str]:
        rates = (self.requests_per_second, self.paced_requests_per_second)
        times = (self.mean_ttft_seconds, self.p95_ttft_seconds)
        return [
            *(f"{rate:.2f}/s" for rate in rates),
            f"{self.hit_rate:.0%}",
            *(table.quantity(seconds, "s") for seconds in times),
        ]


def _download_model() -> str:
    script = (
        "import huggingface_hub, sys; print(huggingface_hub.snapshot_download(sys.argv[1], "
        "revision=sys.argv[2], allow_patterns=['*.json', '*.txt', 'model.safetensors'], "
        "ignore_patterns=['*/*']))"
    )
    command = [str(VLLM.python), "-c", script, *_MODEL]
    return subprocess.check_output(command, env=os.environ | ENVIRONMENT, text=True).strip()


def _measure(offload: str, model: str, places: Places, rate: float | None) -> Result:
    with contextlib.ExitStack() as stack:
        port = free_port()
        python = LMCACHE.python if offload == "lmcache" else VLLM.python
        command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model]
        command += [*_FLAGS.split(), f"--port={port}"]
        if config := _OFFLOADS[offload](stack, places):
            config |= {"kv_role": "kv_both"}
            command += ["--kv-transfer-config", json.dumps(config)]
        stack.enter_context(server("vLLM", command, port, _VLLM_ENVIRONMENT))
        for prompt in conversations.prompts(seed=0)[:2]:  # The first passes are slower.
            conversations.ask(port, prompt, time.monotonic())
        throughput = conversations.throughput(port, seed=1)
        rate = rate or _LOAD * throughput
        answers = conversations.play(port, seed=2, rate=rate)
    times = [answer.ttft_s for answer in answers]
    hit_rate = sum(a.cached_tokens for a in answers) / sum(a.prompt_tokens for a in answers)
    p95 = statistics.quantiles(times, n=20, method="inclusive")[-1]
    return Result(throughput, rate, hit_rate, statistics.mean(times), p95)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench vllm", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_OFFLOADS, default=list(_OFFLOADS))
    parser.add_argument(
        "--rate", type=float, help=f"requests a second (default: {_LOAD} of the first throughput)"
    )
    parser.add_argument("--memory-path", type=Path, default="/dev/shm", help="a folder on tmpfs")
    parser.add_argument("--disk-path", type=Path, default="/var/tmp", help="a folder on the drive")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    return parser.parse_args()


def main() -> int:
    options = _parse_options()
    exit_on_signals()
    install_peers()
    if reason := VLLM.why_missing():
        raise Failure(f"vLLM cannot run: {reason}")
    model, places = _download_model(), Places(options.memory_path, options.disk_path)
    leave_the_network()
    results, failures, rate = {}, {}, options.rate
    for offload in options.only:
        print(f"==> Measuring: {offload}", file=sys.stderr)
        try:
            results[offload] = _measure(offload, model, places, rate)
            rate = results[offload].paced_requests_per_second
        except Failure as failure:
            failures[offload] = str(failure)
    if options.json:
        fields = {name: dataclasses.asdict(result) for name, result in results.items()}
        print(json.dumps({"results": fields, "not_run": failures}))
    else:
        headings = ("Offload", "Throughput", "Pace", "Hit rate", "Mean TTFT", "p95 TTFT")
        print(table.markdown(headings, [[name, *each.cells()] for name, each in results.items()]))
        for name, reason in failures.items():
            print(f"{name} did not run: {reason}")
    return int(any(name == "none" or name.startswith("kvloft") for name in failures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"./dev bench vllm: {failure}")
