"""`vllm serve` with a real model, as a child process."""

import contextlib
import dataclasses
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from daemon import free_port, http_get, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
BLOCK_TOKENS = 32

# float32, because a CPU without bfloat16 instructions is several times slower in that.
FLAGS = f"""--revision {REVISION} --host 127.0.0.1 --enforce-eager --dtype float32
    --block-size {BLOCK_TOKENS} --max-model-len 2048 --max-num-seqs 4
    --kv-cache-memory-bytes 256M --enable-prompt-tokens-details""".split()
VLLM = Path(sys.executable).with_name("vllm")
COMMAND = (VLLM, "serve", MODEL, *FLAGS)


def prompt(seed, lines):
    """Text of 12 tokens a line. No two seeds share their first block."""
    rng = random.Random(seed)
    boxes = (
        f"Box {rng.randint(10, 99)} holds {rng.randint(10, 99)} red apples." for _ in range(lines)
    )
    return f"Stock list {seed}. " + " ".join(boxes) + " In short,"


@dataclasses.dataclass
class Answer:
    logprobs: list  # Each generated token, its logprob, and the five likeliest with theirs.
    prompt_tokens: int
    cached_tokens: int
    ttft_s: float

    @property
    def tokens(self):
        return [token for token, _, _ in self.logprobs]

    @property
    def reusable_tokens(self):
        """The prompt's whole blocks, short of its last token."""
        return (self.prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS


class VllmServer:
    def __init__(self, daemon=None, worker_process=False, command=COMMAND, **transfer_config):
        self.port = free_port()
        self.command = [*command, "--port", str(self.port)]
        if daemon is not None:
            transfer_config = {
                "kv_connector": "KvloftConnector",
                "kv_role": "kv_both",
                # Long enough that a busy machine causes no miss.
                "kv_connector_extra_config": {
                    "address": daemon.address,
                    "lookup_timeout_seconds": 3,
                    "chunk_tokens": BLOCK_TOKENS,  # So that a hit is as long as vLLM's own.
                },
            } | transfer_config
            self.command += ["--kv-transfer-config", json.dumps(transfer_config)]
        self.env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(worker_process))}

    def __enter__(self):
        self.output = tempfile.NamedTemporaryFile(prefix="kvloft-vllm-")
        self.process = subprocess.Popen(
            self.command,
            env=self.env,
            stdout=self.output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            wait_until(self._healthy, "vLLM to start", timeout_s=600)
            self._warm_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log())  # pytest shows it if the test failed.
        self.output.close()

    def _warm_up(self):
        for seed in (-1, -2):  # The first passes of a shape are slower.
            self.ask(prompt(seed, 1))

    def _healthy(self):
        assert self.process.poll() is None, "vLLM exited"
        try:
            http_get(f"http://127.0.0.1:{self.port}/health")
        except OSError:
            time.sleep(0.2)
            return False
        return True

    def log(self):
        return Path(self.output.name).read_text(errors="replace")

    def post(self, path, body, headers=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"} | (headers or {}),
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(request, timeout=300)

    def ask(self, text):
        body = {"prompt": text, "max_tokens": 8, "temperature": 0, "logprobs": 5, "stream": True}
        body |= {"ignore_eos": True, "stream_options": {"include_usage": True}}
        began, ttft_s, logprobs = time.perf_counter(), None, []
        with self.post("/v1/completions", body) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                assert "error" not in event, event
                for choice in event["choices"]:
                    ttft_s = ttft_s or time.perf_counter() - began
                    names = ("tokens", "token_logprobs", "top_logprobs")
                    logprobs += zip(*(choice["logprobs"][name] for name in names), strict=True)
        assert len(logprobs) == body["max_tokens"]
        details = event["usage"].get("prompt_tokens_details") or {}
        return Answer(
            logprobs, event["usage"]["prompt_tokens"], details.get("cached_tokens", 0), ttft_s
        )

    def forget(self):
        """Empties vLLM's own prefix cache, and not kvloft. It refuses while a store has blocks."""

        def reset():
            with self.post("/reset_prefix_cache", {}) as response:
                return json.load(response)["success"]

        wait_until(reset, "vLLM's blocks to be free", timeout_s=60)
