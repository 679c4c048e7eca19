"""`kvloft doctor`: each cause of no hits is planted in a real daemon, and must be named alone."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from command_line import run
from daemon import BIN_DIR, ROOT, free_port, wait_until

import kvloft
from minio import without_aws_settings

CHUNK_BYTES, CHUNK_TOKENS = 64 << 10, 16
CHUNK = bytes(CHUNK_BYTES)

# It has the stand-in driver, tries to register GPU memory, and stays attached.
GPU_ENGINE = """
import sys, kvloft
from driver_round_trip import BLOCK_BYTES, Gpu
gpu, client = Gpu(), kvloft.connect(sys.argv[1], 60)
pieces = [kvloft.Piece(block_stride_bytes=0, size_bytes=BLOCK_BYTES)]
try:
    client.open("model", BLOCK_BYTES, 1).register(
        [kvloft.DevicePointer(gpu.pointer.value, BLOCK_BYTES)],
        kvloft.Layout(block_count=1, pieces=pieces),
    )
except kvloft.Error:
    print("refused", flush=True)
sys.stdin.read()
"""


def findings(result):
    report = json.loads(result.stdout)
    problems = [each for each in report["findings"] if each["severity"] == "problem"]
    assert (result.returncode, report["ok"]) == ((1, False) if problems else (0, True))
    assert all(each["fix"] for each in report["findings"] if each["severity"] != "ok")
    return report["findings"]


def causes(daemon):
    """What follows the node's checks and the daemon's summary."""
    found = findings(daemon.run("doctor", "--json"))
    checks = [each["check"] for each in found]
    return {each["check"]: each for each in found[checks.index("daemon") + 1 :]}


def ask(cache, tokens, held_chunks=0, **options):
    """As an engine does: loads what is there, and stores the rest. Returns the chunks that hit."""
    keys = cache.keys(tokens)
    with cache.lookup(keys, held_chunks, **options) as hit:
        found = hit.count - held_chunks
        if found:
            assert hit.load(cache.host_buffer(found), list(range(found))).wait() == found
    if keys:
        cache.put(keys, [CHUNK] * len(keys))
    return found


def prompt(user, chunks=8):
    return [user] * (chunks * CHUNK_TOKENS)


def await_lookups(daemon, count):
    wait_until(lambda: daemon.status()["namespaces"][0]["lookups"] == count, "the lookups")


@pytest.fixture
def cache(client):
    return client.open("model", CHUNK_BYTES, CHUNK_TOKENS, fingerprint={"dtype": "bf16", "tp": 1})


def test_a_daemon_that_hits_has_no_findings(daemon, cache):
    assert [ask(cache, prompt(1)) for _ in range(3)] == [0, 8, 8]
    assert causes(daemon) == {}


def test_no_engine_attached(daemon):
    assert list(causes(daemon)) == ["no_engine"]
    text = daemon.run("doctor").stdout
    assert "problem  no_engine: no engine is attached\n         fix: start vLLM" in text


def test_cuda_ipc_failed(start_daemon):
    daemon = start_daemon(env={"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""})
    paths = [ROOT / "tests", ROOT / "tests" / "cuda", ROOT / "client" / "python"]
    env = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"} | {
        "LD_LIBRARY_PATH": str(BIN_DIR / "cuda-stand-in"),
        "PYTHONPATH": ":".join(map(str, paths)),
    }
    command = [sys.executable, "-c", GPU_ENGINE, daemon.address]
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as engine:
        assert engine.stdout.readline() == b"refused\n"
        assert list(causes(daemon)) == ["cuda_ipc_failed"]


def test_a_changed_fingerprint_field_is_named(daemon, client, cache):
    assert [ask(cache, prompt(1)) for _ in range(3)] == [0, 8, 8]
    changed = client.open("model", CHUNK_BYTES, CHUNK_TOKENS, fingerprint={"dtype": "fp8", "tp": 1})
    assert ask(changed, prompt(1)) == 0
    found = causes(daemon)
    assert list(found) == ["fingerprint_changed"]
    assert "changed in dtype ('bf16' and 'fp8'), and" in found["fingerprint_changed"]["text"]


def test_prompts_shorter_than_a_chunk(daemon, cache):
    for _ in range(3):
        ask(cache, range(CHUNK_TOKENS - 1))
    await_lookups(daemon, 3)
    found = causes(daemon)
    assert list(found) == ["short_prompts"]
    assert "shorter than a chunk of 16 tokens" in found["short_prompts"]["text"]


@pytest.mark.parametrize("new_chunks", [0, 2])
def test_the_gpu_cache_serves_everything(daemon, cache, new_chunks):
    held = 0
    for turn in range(4):
        assert ask(cache, prompt(1, 8 + turn * new_chunks), held) == 0
        held = 8 + turn * new_chunks
    await_lookups(daemon, 4)
    assert list(causes(daemon)) == ["gpu_cache_suffices"]


def test_prompts_that_never_repeat(daemon, cache):
    for user in range(4):
        ask(cache, prompt(user))
    assert list(causes(daemon)) == ["new_prompts"]


def test_restores_declined(start_daemon):
    daemon = start_daemon(memory="1MiB", disk="64MiB")
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", CHUNK_BYTES, CHUNK_TOKENS)
        # The second round has the drive measured, and in the third the engine outruns it.
        for prefill in (None, None, kvloft.PrefillCost(seconds_per_token=1e-9)):
            for user in range(12):
                ask(cache, prompt(user), prefill=prefill)
                client.drain()
        assert list(causes(daemon)) == ["restores_declined"]


def test_a_tier_too_small(start_daemon):
    daemon = start_daemon("--policy", "lru", memory="2MiB")
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", CHUNK_BYTES, CHUNK_TOKENS)
        assert {ask(cache, prompt(user)) for _ in range(3) for user in range(6)} == {0}
        found = causes(daemon)
    assert list(found) == ["tier_too_small"]
    assert "tier memory (2 MiB) is too small" in found["tier_too_small"]["text"]
    assert "at 4 MiB it would hit about 67%" in found["tier_too_small"]["fix"]


def test_a_purge_is_named(daemon, cache):
    assert [ask(cache, prompt(1)) for _ in range(2)] == [0, 8]
    assert daemon.run("purge", "--all").returncode == 0
    assert ask(cache, prompt(1)) == 0
    assert list(causes(daemon)) == ["purged"]


@pytest.fixture
def node(daemon):
    """Takes the daemon's flags, and gives the node's findings by check."""

    def check(*flags):
        found = {}
        for each in findings(daemon.run("doctor", "--json", *flags)):
            found.setdefault(each["check"], []).append(each)
        return found

    return check


def severities(found):
    return [each["severity"] for each in found]


def test_a_pool_that_cannot_fit_is_found_beforehand(node):
    assert {"driver", "cgroup", "io_uring"} <= set(fits := node("--memory", "1MiB"))
    too_large = node("--memory", "900TiB")
    for check in ("shared_memory", "memory"):
        assert (severities(fits[check]), severities(too_large[check])) == (["ok"], ["problem"])


def test_each_tier_is_tried_and_left_as_it_was(node, tmp_path):
    (tmp_path / "file").touch()
    tiers = [f"{tmp_path}/a,size=1MiB", f"{tmp_path}/b,size=900TiB", f"{tmp_path}/file/c"]
    found = node(*(f"--tier=type=disk,path={tier}" for tier in tiers))
    assert severities(found["tier"]) == ["ok", "problem", "problem"]
    assert len(found["o_direct"]) == 2
    assert os.listdir(tmp_path) == ["file"]


def test_a_folder_that_the_daemon_would_refuse_is_a_problem(node, tmp_path):
    (tmp_path / "notes.txt").touch()
    (tier,) = node(f"--tier=type=disk,path={tmp_path}")["tier"]
    (pool,) = node("--memory-path", str(tmp_path))["shared_memory"]
    for found in (tier, pool):
        assert (found["severity"], "is not kvloft's" in found["text"]) == ("problem", True)


def test_free_space_is_counted_once(node, tmp_path):
    size = shutil.disk_usage(tmp_path).free * 2 // 3
    found = node(*(f"--tier=type=disk,path={tmp_path}/{name},size={size}" for name in "ab"))
    assert severities(found["tier"]) == ["ok", "problem"]


def test_the_daemon_is_looked_for_where_its_configuration_listens(daemon, tmp_path):
    (tmp_path / "kvloft.yaml").write_text(f"listen: {daemon.address}\n")
    env = {name: value for name, value in os.environ.items() if name != "KVLOFT_ADDRESS"}
    found = findings(run("doctor", "--json", "--config", str(tmp_path / "kvloft.yaml"), env=env))
    assert found[-1]["check"] == "no_engine"


def test_a_bucket_that_does_not_answer_is_a_problem(daemon, tmp_path):
    tier = f"type=s3,url=s3://bucket/kv,endpoint=http://127.0.0.1:{free_port()},size=1GiB"
    env = os.environ | without_aws_settings(tmp_path)
    env |= {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}
    result = run("doctor", "--json", "--address", daemon.address, "--tier", tier, env=env)
    (found,) = [each for each in findings(result) if each["check"] == "tier"]
    assert (found["severity"], "tier 1 (s3)" in found["text"]) == ("problem", True)


def test_a_daemon_that_was_named_must_answer(tmp_path):
    found = findings(run("doctor", "--json", "--address", f"unix://{tmp_path}/none"))
    assert (found[-1]["check"], found[-1]["severity"]) == ("daemon", "problem")
