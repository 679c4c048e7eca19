"""Real `vllm serve` with a real model, compared with the same server without kvloft.

In float32 any hit, vLLM's own too, differs from a cold run in the last bits of its logprobs. So a
hit in kvloft is compared with a hit in vLLM's own cache, and a miss with a cold run, both exactly.
"""

import statistics
import types

import pytest
from daemon import Daemon, wait_until
from vllm_server import MODEL, VllmServer, prompt

LONG_PROMPTS = [prompt(seed, 85) for seed in range(5)]
SHORT_PROMPT = prompt(100, 12)


@pytest.fixture(scope="module")
def reference():
    with VllmServer() as server:
        cold, warm = {}, {}
        for text in [SHORT_PROMPT, *LONG_PROMPTS]:
            cold[text], warm[text] = server.ask(text), server.ask(text)
            assert cold[text].cached_tokens == 0
            assert warm[text].cached_tokens == warm[text].reusable_tokens
    return types.SimpleNamespace(cold=cold, warm=warm)


def assert_same(answer, expected):
    assert answer.cached_tokens == expected.cached_tokens
    assert answer.logprobs == expected.logprobs


def ask_long_prompts(server, expected):
    answers = [server.ask(text) for text in LONG_PROMPTS]
    for text, answer in zip(LONG_PROMPTS, answers, strict=True):
        assert_same(answer, expected[text])
    return answers


def hit_tokens(daemon):
    return {tier["type"]: tier["hit_tokens"] for tier in daemon.status()["tiers"]}


def test_a_restarted_engine_gets_its_prefixes_from_memory_and_from_disk(
    reference, start_daemon, record_property
):
    daemon = start_daemon(memory="512MiB", disk="1GiB")
    reusable = sum(reference.cold[text].reusable_tokens for text in LONG_PROMPTS)
    runs = {"without kvloft": [reference.cold[text] for text in LONG_PROMPTS]}

    with VllmServer(daemon) as server:
        runs["kvloft, miss"] = ask_long_prompts(server, reference.cold)
        server.forget()  # Which waits for the stores.
    assert hit_tokens(daemon) == {"memory": 0, "disk": 0}
    wait_until(lambda: daemon.status()["attachments"] == 0, "the engine to detach")

    with VllmServer(daemon) as server:
        runs["kvloft, from memory"] = ask_long_prompts(server, reference.warm)
    assert hit_tokens(daemon) == {"memory": reusable, "disk": 0}

    assert daemon.run("drain").returncode == 0
    daemon.kill()
    daemon.wipe_pool()
    daemon.start()
    with VllmServer(daemon) as server:
        runs["kvloft, from disk"] = ask_long_prompts(server, reference.warm)
        assert daemon.status()["leases"] == 0
    assert hit_tokens(daemon) == {"memory": 0, "disk": reusable}

    runs["vLLM's own cache"] = [reference.warm[text] for text in LONG_PROMPTS]
    tokens = statistics.median(answer.prompt_tokens for answer in runs["without kvloft"])
    record_property("ttft", f"{MODEL} on the CPU, {len(LONG_PROMPTS)} prompts of {tokens} tokens")
    for name, answers in runs.items():
        ms = sorted(1000 * answer.ttft_s for answer in answers)
        record_property(
            "ttft",
            f"{name:20} median {statistics.median(ms):6.0f} ms ({ms[0]:.0f} to {ms[-1]:.0f})",
        )


def test_the_engine_starts_without_the_daemon_and_serves_through_its_faults(reference):
    cold, warm = reference.cold[SHORT_PROMPT], reference.warm[SHORT_PROMPT]

    def expect(answer):
        server.forget()
        assert_same(server.ask(SHORT_PROMPT), answer)

    def expect_hits_to_return():
        def hits():
            server.forget()
            return server.ask(SHORT_PROMPT).cached_tokens > 0

        wait_until(hits, "a hit", timeout_s=120)
        before = daemon.status()["hit_tokens"]
        expect(warm)
        assert daemon.status()["hit_tokens"] == before + warm.cached_tokens

    daemon = Daemon()
    try:
        options = {"worker_process": True, "kv_connector_module_path": "kvloft.vllm"}
        with VllmServer(daemon, **options) as server:
            expect(cold)
            assert "serving without the cache" in server.log()
            daemon.start()
            expect_hits_to_return()
            assert daemon.run("drain").returncode == 0

            daemon.restart()
            expect(warm)

            for fault, repair in ((daemon.kill, daemon.start), (daemon.freeze, daemon.thaw)):
                fault()
                expect(cold)
                expect(cold)
                repair()
                expect_hits_to_return()
            wait_until(lambda: daemon.status()["leases"] == 0)
    finally:
        daemon.close()
