"""Crossovers, hit rates, times and the recommendation."""

import html.parser
import json
import shlex

import pytest

import kvloft
from model_shapes import MODELS
from planner import plan, run, write_model, write_trace

TOKEN_BYTES = 144 << 10
CHUNK_BYTES = 512 * TOKEN_BYTES

# docs/internals/planner.md says where each of these comes from.
STUDY = shlex.split("""--users 8 --turns 11 --gpu-kv 19GB --memory 8GB --memory-bandwidth 20GB/s
    --policy lru --tier type=fs,name=nfs,size=200GB,bandwidth=3.55GB/s --restore-overhead 0.12s
    --prefill 25024=2.923s,29161=3.564s""")
BUSY = shlex.split("--users 8 --context 32k --gpu-kv 19GB --prefill 8k=0.8s,32k=4s")


def scenarios(planned):
    return {scenario["name"]: scenario for scenario in planned["scenarios"]}


@pytest.mark.parametrize(
    ("context", "without_s", "with_s"),
    [(16384, 0.595, 0.512), (25024, 2.923, 1.194), (29161, 3.564, 1.501)],
)
def test_the_nfs_study_is_predicted_within_12_percent(qwen, context, without_s, with_s):
    planned = plan(qwen, *STUDY, "--context", context, "--baseline-ttft", without_s)
    predicted_s = scenarios(planned)["memory + nfs"]["mean_ttft_seconds"]
    assert predicted_s == pytest.approx(with_s, rel=0.12)


def test_at_8k_the_study_is_told_not_to_offload(qwen):
    planned = plan(qwen, *STUDY, "--context", "8k", "--baseline-ttft", 0.165)
    assert planned["recommendation"]["text"].startswith("Do not offload: the GPU's own cache")
    assert planned["recommendation"]["config"] is None
    thresholds = planned["thresholds"]
    assert thresholds["first_used_tokens"] == int(19e9 / 8 / TOKEN_BYTES) + 1
    assert thresholds["first_used_tokens"] < thresholds["first_pays_tokens"] < 25024


def test_the_crossover_is_p99_over_the_prefill_time_of_a_token(qwen):
    tiers = ["name=nvme,bandwidth=6GB/s,p99=14ms", "name=slow,bandwidth=1GB/s,p99=451ms"]
    flags = [word for tier in tiers for word in ("--tier", f"type=disk,{tier}")]
    _, nvme, slow = plan(qwen, "--prefill", "10000=1s", *flags)["crossovers"]
    assert nvme["crossover_tokens"] == pytest.approx(140, abs=1)
    assert slow["crossover_tokens"] == pytest.approx(4510, abs=1)
    assert nvme["break_even_tokens"] == pytest.approx(0.034 / (1e-4 - TOKEN_BYTES / 6e9), abs=1)
    assert slow["break_even_tokens"] is None  # The engine makes KV faster than it reads.


@pytest.mark.parametrize(
    ("memory", "bandwidth", "chosen"),
    [
        ("64GiB", "6GB/s", "memory"),
        ("4GiB", "6GB/s", "memory + disk"),
        ("4GiB", "100MB/s", "no offload"),
    ],
)
def test_the_simplest_that_pays_is_recommended(qwen, memory, bandwidth, chosen):
    tier = f"type=disk,size=1TB,bandwidth={bandwidth}"
    planned = plan(qwen, *BUSY, "--policy", "lru", "--memory", memory, "--tier", tier)
    assert planned["recommendation"]["scenario"] == chosen


def test_a_long_queue_does_not_hide_the_gain(qwen):
    planned = plan(qwen, *BUSY, "--baseline-ttft", "60s")
    assert planned["recommendation"]["scenario"] == "memory"
    assert "Prefill explains only" in " ".join(planned["notes"])


def test_a_tier_is_not_recommended_below_its_break_even(qwen):
    tier = "type=fs,size=1TB,bandwidth=6GB/s,p99=5s"
    planned = plan(qwen, *BUSY, "--policy", "lru", "--memory", "4GiB", "--tier", tier)
    assert planned["crossovers"][1]["break_even_tokens"] > 32 << 10
    assert planned["recommendation"]["scenario"] == "no offload"


def test_a_read_only_tier_is_not_measured(qwen, tmp_path):
    tier = f"type=fs,path={tmp_path},read-only=true"
    result = run("kvloft", "plan", "--model", qwen, "--tier", tier)
    assert (result.returncode, "would write to it" in result.stderr) == (2, True)


def test_a_read_only_tier_is_refused(qwen):
    tier = "type=fs,size=1TB,bandwidth=6GB/s,read-only=true"
    result = run("kvloft", "plan", "--model", qwen, *BUSY, "--tier", tier)
    assert (result.returncode, "is read-only" in result.stderr) == (2, True)


def test_the_users_of_a_trace_are_the_requests_between_two_uses(qwen, tmp_path):
    trace = write_trace(tmp_path / "t", [([user, 100 + user], 0) for user in range(8)] * 10)
    planned = plan(qwen, "--trace", trace, "--gpu-kv", "1GB", "--prefill", "512=1s")
    assert planned["thresholds"]["users"] == 8


def test_weak_inputs_get_a_note(qwen, tmp_path):
    trace = write_trace(tmp_path / "t", [([1], 500)] * 4)
    planned = plan(qwen, "--trace", trace, "--gpu-kv", "1GB", "--prefill", "8k=4s,32k=0.8s")
    notes = " ".join(planned["notes"])
    assert "49.4% of the trace's tokens" in notes
    assert "fit no rising curve" in notes
    assert [note[:21] for note in plan(qwen, *BUSY)["notes"]] == ["Given only by default"]


def test_a_prompt_beyond_the_known_prefill_or_the_gpu_gets_a_note(qwen):
    flags = ["--users", 2, "--context", 700, "--gpu-kv", "64MiB", "--prefill", "256=1s"]
    _, extrapolated, too_large = plan(qwen, *flags)["notes"]
    assert "known up to 256 tokens, and extrapolated to 700" in extrapolated
    assert "more than --gpu-kv" in too_large


def test_a_configuration_is_left_alone_when_no_daemon_is_recommended(qwen, tmp_path):
    config = tmp_path / "kvloft.yaml"
    config.write_text("memory: 1GiB\n")
    flags = [*STUDY, "--context", "8k", "--write-config", config]
    assert "was not written" in run("kvloft", "plan", "--model", qwen, *flags).stderr
    assert config.read_text() == "memory: 1GiB\n"


def test_only_a_shared_tier_serves_another_replica(qwen):
    tiers = [f"--tier=type={kind},size=1TB,bandwidth=6GB/s" for kind in ("disk", "fs")]
    found = scenarios(plan(qwen, *BUSY, "--replicas", 8, *tiers))
    assert found["memory + fs"]["hit_rate"] == pytest.approx(0.9, abs=0.01)
    assert found["memory + disk"]["hit_rate"] < 0.55


def test_the_gpu_loses_the_tail_of_the_oldest_prompt(qwen, tmp_path):
    first, second = [1, 2, 3, 4], [5, 6, 7, 8]
    trace = write_trace(tmp_path / "t", [(first, 0), (second, 0), ([*first, 9], 0)])
    flags = ["--trace", trace, "--gpu-kv", 7 * CHUNK_BYTES, "--prefill", "512=1s"]
    found = scenarios(plan(qwen, *flags, "--memory-bandwidth", 2 * CHUNK_BYTES))
    assert found["no offload"]["hit_rate"] == pytest.approx(3 / 13)
    assert found["no offload"]["mean_ttft_seconds"] == pytest.approx(10 / 3)
    assert found["memory"]["memory_hit_rate"] == pytest.approx(1 / 13)
    assert found["memory"]["mean_ttft_seconds"] == pytest.approx((9 + 0.5 + 0.02) / 3)


def test_a_window_is_kept_only_for_the_end_of_a_prompt(tmp_path):
    planned = plan(write_model(tmp_path, MODELS["uneven-heads"]), *BUSY)
    tokens = (19e9 / 8 - (800 << 20)) / (80 << 10)
    assert planned["thresholds"]["first_used_tokens"] == pytest.approx(tokens, abs=1)
    assert scenarios(planned)["memory"]["hit_rate"] == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_a_tier_hits_what_a_real_daemon_hits(start_daemon, qwen, tmp_path, policy):
    trace = tmp_path / "chat.jsonl"
    run("kvloft-bench", "generate", "--output", trace, "--conversations", 100)
    # A replay stores whole chunks only.
    ids = [
        request["hash_ids"][: request["input_length"] // 512]
        for request in map(json.loads, trace.read_text().splitlines())
    ]
    write_trace(trace, [(each, 0) for each in ids])
    daemon = start_daemon("--policy", policy, memory=f"{300 * 4}KiB")
    replay = ["replay", "--trace", trace, "--address", daemon.address, "--chunk-bytes", "4KiB"]
    real = json.loads(run("kvloft-bench", *replay, "--json").stdout)["hit_rate"]
    flags = ["--trace", trace, "--gpu-kv", "4KiB", "--prefill", "512=1s", "--policy", policy]
    planned = plan(qwen, *flags, "--memory", 300 * CHUNK_BYTES)
    assert real < planned["thresholds"]["best_hit_rate"] - 0.1, "the pool must be short of room"
    assert scenarios(planned)["memory"]["hit_rate"] == pytest.approx(real, abs=0.03)


def test_the_daemon_serves_the_recommended_configuration(start_daemon, tmp_path):
    tiny = write_model(tmp_path, MODELS["qwen3-8b"] | {"num_hidden_layers": 1})
    folder, config = tmp_path / 'a "b": #c', tmp_path / "kvloft.yaml"
    flags = shlex.split("--users 8 --context 1k --gpu-kv 8MiB --memory 4MiB --prefill 1k=1s")
    tier = f"type=disk,path={folder},size=64MiB,bandwidth=1GB/s,p50=1ms"
    plan(tiny, *flags, "--tier", tier, "--write-config", config)
    assert "memory: 4MiB" in run("kvloft", "serve", "--check", "--config", config).stdout
    with kvloft.connect(start_daemon("--config", str(config)).address, timeout=20) as client:
        disk = client.status()["tiers"][1]
    assert (disk["capacity_bytes"], str(folder) in disk["detail"]) == (64 << 20, True)


def test_storage_that_is_yet_to_be_bought_still_gives_a_valid_configuration(qwen, tmp_path):
    for kind in ("disk", "fs", "s3"):
        tier, config = f"type={kind},size=1TB,bandwidth=6GB/s", tmp_path / "kvloft.yaml"
        plan(qwen, *BUSY, "--memory", "1GiB", "--tier", tier, "--write-config", config)
        assert f"type: {kind}" in run("kvloft", "serve", "--check", "--config", config).stdout


def test_every_row_says_where_its_figures_come_from(qwen):
    flags = [*BUSY, "--tier", "type=disk,size=1TB,bandwidth=6GB/s"]
    text = run("kvloft", "plan", "--model", qwen, *flags).stdout.partition("\nNotes")[0]
    rows = [line for line in text.splitlines() if line.startswith("  ")]
    assert {row.split()[-1] for row in rows} == {"Source", "given", "predicted"}


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_the_page_loads_nothing_and_a_name_stays_text(tmp_path):
    model = write_model(tmp_path / "<script>alert(1)<" / "script>", MODELS["qwen3-8b"])
    tier = "type=disk,path=/<img src=x>,size=1TB,bandwidth=6GB/s"
    plan(model, *BUSY, "--memory", "1GiB", "--tier", tier, "--html", tmp_path / "plan.html")
    page = Page((tmp_path / "plan.html").read_text())
    assert "<script>alert(1)</script>" in page.text
    assert "/<img src=x>" in page.text
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert (page.tags.count("svg"), page.tags.count("polyline")) == (2, 5)
