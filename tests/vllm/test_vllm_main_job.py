"""`vllm serve`, set up as the README says, under AIPerf's conversations and a fleet's mishaps.

Transformers scores every answer with the weights that the engine had at the time.
"""

import collections
import concurrent.futures
import functools
import json
import re
import subprocess

import pytest
import torch
import transformers
from daemon import ROOT, http_get, wait_until
from vllm_server import MODEL, REVISION, VLLM, VllmServer

AIPERF = ROOT / "build" / "aiperf" / "bin" / "aiperf"
CONVERSATIONS, TURNS = 3, 3
# The engine's own cache holds one conversation. In float32 a wrong chunk cannot pass for rounding.
FLAGS = f"""--revision {REVISION} --host 127.0.0.1 --enforce-eager --dtype float32
    --max-model-len 1024 --kv-cache-memory-bytes 56M --enable-prompt-tokens-details""".split()
TRAFFIC = f"""--model {MODEL} --tokenizer-revision {REVISION} --endpoint-type chat --random-seed 1
    --conversation-num {CONVERSATIONS} --num-dataset-entries {CONVERSATIONS} --concurrency 3
    --conversation-turn-mean {TURNS} --conversation-turn-stddev 0 --isl 260 --osl 6
    --extra-inputs temperature:0 logprobs:true return_token_ids:true ignore_eos:true
    --export-level raw --ui-type none --workers-max 1 --record-processors 1
    --no-gpu-telemetry --no-server-metrics""".split()


def transfer_config_of_the_readme():
    return re.search(r"--kv-transfer-config\s*\\?\s*'(.*?)'", (ROOT / "README.md").read_text())[1]


def play(server, folder):
    """Returns the server's answers."""
    url = f"http://127.0.0.1:{server.port}"
    command = [AIPERF, "profile", "--url", url, "--artifact-dir", folder, *TRAFFIC]
    run = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    records = [json.loads(line) for line in (folder / "profile_export_raw.jsonl").open()]
    assert [record["status"] for record in records] == [200] * CONVERSATIONS * TURNS
    return [json.loads(record["responses"][0]["text"]) for record in records]


@functools.cache
def score(model, prompt, answer):
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
    return logits.log_softmax(-1)[range(len(answer)), list(answer)].tolist()


def assert_right(answers, model):
    for answer in answers:
        (choice,) = answer["choices"]
        expected = score(model, tuple(answer["prompt_token_ids"]), tuple(choice["token_ids"]))
        found = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert found == pytest.approx(expected, abs=2e-3)


def tokens_by_source(server):
    text = http_get(f"http://127.0.0.1:{server.port}/metrics")
    samples = re.findall(
        r'^vllm:prompt_tokens_cached_by_source_total{.*source="(\w+)".*} (\S+)', text, re.M
    )
    return collections.Counter({source: float(value) for source, value in samples})


def test_every_answer_is_right(start_daemon, tmp_path, monkeypatch):
    daemon = start_daemon(memory="512MiB", disk="1GiB")
    monkeypatch.setenv("KVLOFT_ADDRESS", daemon.address)
    monkeypatch.delenv("KVLOFT_AUDIT")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, revision=REVISION, dtype=torch.float32
    )
    command = (VLLM, "serve", MODEL, *FLAGS, "--kv-transfer-config")
    with VllmServer(command=(*command, transfer_config_of_the_readme())) as server:

        def phase(name):
            """Returns how many tokens came from where, by vLLM's own count."""
            before = tokens_by_source(server)
            assert_right(play(server, tmp_path / name), model)
            sources = tokens_by_source(server) - before
            print(name, dict(sources))
            return sources

        first = phase("first")
        assert first["host"] > 0

        server.post("/sleep", {}).close()
        server.post("/wake_up", {}).close()
        assert phase("after a sleep")["host"] > first["host"]

        assert daemon.run("drain").returncode == 0
        daemon.kill()
        daemon.wipe_pool()
        daemon.start()
        server.forget()
        assert phase("after a reboot of the daemon")["disk"] > 0

        with concurrent.futures.ThreadPoolExecutor() as pool:
            hit_tokens = daemon.status()["hit_tokens"]
            traffic = pool.submit(phase, "through a kill")
            wait_until(lambda: daemon.status()["hit_tokens"] > hit_tokens, "a hit", timeout_s=600)
            daemon.restart()
            traffic.result()

        torch.manual_seed(0)
        for weight in model.parameters():  # As a step of training would.
            weight.data *= 1 + 0.03 * torch.randn_like(weight)
        score.cache_clear()
        model.save_pretrained(tmp_path / "trained")
        update = {"method": "reload_weights", "kwargs": {"weights_path": str(tmp_path / "trained")}}
        server.post("/collective_rpc", update).close()
        assert phase("after an update without a reset")["host"] > 0
        assert daemon.metrics()['kvloft_audits_total{result="failed"}'] == 0
        assert "an audit could not" not in server.log() and "differs from" not in server.log()
