"""`vllm serve` with a pool as large as its own cache, with and without `exclusive`."""

import random
import statistics

from daemon import wait_until
from vllm_server import BLOCK_TOKENS, COMMAND, VllmServer, prompt

CACHE_BYTES = 96 << 20  # About six of the prompts.
PROMPTS = [prompt(seed, 28) for seed in range(10)]
ROUNDS = 3


def play(daemon, exclusive):
    """Returns the answers after each prompt's first, and the pool's status before the shutdown."""
    settings = {
        "address": daemon.address,
        "lookup_timeout_seconds": 30,
        "chunk_tokens": BLOCK_TOKENS,
        "timeout_seconds": 30,
        "restore": "always",
        "exclusive": exclusive,
    }
    command = (*COMMAND, "--kv-cache-memory-bytes", str(CACHE_BYTES), "--max-model-len", "512")
    order = random.Random(0).sample(PROMPTS * ROUNDS, len(PROMPTS) * ROUNDS)
    with VllmServer(daemon, command=command, kv_connector_extra_config=settings) as server:
        for text in PROMPTS:
            server.ask(text)
        answers = [server.ask(text) for text in order]
        pool = daemon.tier("memory")
    wait_until(lambda: daemon.status()["attachments"] == 0, "the engine to detach")
    return answers, pool


def hit_rate(answers):
    return sum(each.cached_tokens for each in answers) / sum(each.prompt_tokens for each in answers)


def test_the_pool_adds_its_size_to_vllm_s_own_cache(start_daemon, record_property):
    answers = {}
    for exclusive in (False, True):
        daemon = start_daemon(memory=str(CACHE_BYTES))
        answers[exclusive], pool = play(daemon, exclusive)
        ttft_ms = 1000 * statistics.mean(each.ttft_s for each in answers[exclusive])
        record_property(
            "ttft",
            f"exclusive={exclusive}: {hit_rate(answers[exclusive]):.1%} of the tokens hit, the "
            f"mean is {ttft_ms:.0f} ms, and {pool['written_bytes'] >> 20} MiB left the engine",
        )
    assert [each.tokens for each in answers[True]] == [each.tokens for each in answers[False]]
    assert hit_rate(answers[True]) > hit_rate(answers[False]) + 0.1
    saved_bytes = daemon.tier("memory")["offered_bytes"] - pool["offered_bytes"]
    assert saved_bytes > 0, "the engine offered nothing at its shutdown"
