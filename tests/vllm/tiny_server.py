"""`vllm serve` with a tiny model, whose answers are checked against Transformers."""

import dataclasses
import json
import sys
import time

import forked_engine
import pytest
import torch
import transformers
from daemon import http_get
from vllm_server import VLLM, VllmServer

_FLAGS = """--host 127.0.0.1 --skip-tokenizer-init --enforce-eager --dtype float32 --block-size 32
    --max-model-len 640 --max-num-seqs 8 --max-num-batched-tokens 128 --kv-cache-memory-bytes 64M
    --enable-prompt-tokens-details --generation-config vllm"""


@dataclasses.dataclass
class Completion:
    prompt: list
    tokens: list
    logprobs: list
    cached_tokens: int
    took_s: float


class TinyServer(VllmServer):
    """With `forked` it starts faster and may schedule asynchronously; without, it is stock."""

    def __init__(self, model, daemon, settings, flags="", forked=False):
        launcher = [sys.executable, forked_engine.__file__] if forked else [VLLM]
        super().__init__(
            daemon,
            worker_process=True,
            command=[*launcher, "serve", model, *_FLAGS.split(), *flags.split()],
            kv_connector_module_path="kvloft.vllm",
            kv_connector_extra_config={"address": daemon.address} | settings,
        )
        self.env["OMP_NUM_THREADS"] = "1"
        self._model = model

    def _warm_up(self):
        self.complete([0])

    def complete(self, prompt, max_tokens=8, replica=None):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        began = time.monotonic()
        with self.post("/v1/completions", body, headers) as response:
            answer = json.load(response)
        (choice,) = answer["choices"]
        assert len(choice["token_ids"]) == max_tokens
        return Completion(
            prompt,
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
            (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
            time.monotonic() - began,
        )

    def metric(self, name):
        """The sum of its series."""
        lines = http_get(f"http://127.0.0.1:{self.port}/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    @torch.no_grad()
    def check(self, completions):
        """Each token is the likeliest and has its logprob, to within what batching rounds."""
        reference = transformers.AutoModelForCausalLM.from_pretrained(self._model)
        for each in completions:
            logits = reference(torch.tensor([each.prompt + each.tokens[:-1]])).logits
            expected = logits[0, len(each.prompt) - 1 :].log_softmax(-1)
            chosen = expected[range(len(each.tokens)), each.tokens]
            for logprobs in (chosen, expected.amax(-1)):
                assert each.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)
