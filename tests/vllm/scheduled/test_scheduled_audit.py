"""Which hits are audited, and what follows. tests/vllm/test_vllm_audit.py has real models' KV."""

import pytest
import torch
from daemon import wait_until
from scheduled_engine import CHUNK_TOKENS, HIT_TOKENS, new_prompt
from test_scheduled_faults import stored
from test_scheduled_identity import write_adapter
from tier_speeds import quick_tier
from vllm.lora.request import LoRARequest

import kvloft
from kvloft.vllm._kv_difference import difference
from kvloft.vllm._settings import parse_settings

ON = {"audit": True}
AUDITED_HIT = HIT_TOKENS - CHUNK_TOKENS


def audits(daemon):
    metrics = daemon.metrics()
    return tuple(
        metrics[f'kvloft_audits_total{{result="{each}"}}'] for each in ("passed", "failed")
    )


def spared(engine, prompt, **options):
    engine.forget()
    return engine.ask(prompt, **options)


@pytest.mark.parametrize("model", ["grouped", "latent", "sliding", "chunked", "eagle"])
def test_the_first_hits_are_audited_and_later_ones_whole(start_engine, daemon, model):
    engine = start_engine(model, tp=2, settings=ON, async_scheduling=True)
    prompt = stored(engine)
    assert [spared(engine, prompt) for _ in range(10)] == [AUDITED_HIT] * 8 + [HIT_TOKENS] * 2
    wait_until(lambda: audits(daemon) == (8, 0))


def test_later_audits_recompute_a_small_share_of_the_prefill(start_engine, client):
    engine = start_engine(settings=ON, max_num_batched_tokens=1024)
    prompt = stored(engine)
    while spared(engine, prompt) == AUDITED_HIT:
        pass
    audited = 0
    for _ in range(20):
        engine.computes = False
        for _ in range(5):
            engine.ask(new_prompt(1000), max_tokens=1, transfer={"kvloft": {"store": False}})
        engine.computes = True
        audited += spared(engine, prompt) == AUDITED_HIT
    assert 0 < audited * CHUNK_TOKENS < 0.005 * 100_000


def test_a_hit_with_no_point_to_resume_from_near_its_end_is_left_whole(start_engine, daemon):
    engine = start_engine("state", settings=ON)
    prompt = stored(engine)
    assert spared(engine, prompt) == HIT_TOKENS
    size = engine.config.cache_config.block_size
    engine.ask(prompt[: HIT_TOKENS - size + 1], prompt_logprobs=1)  # Which leaves a state there.
    assert spared(engine, prompt) == HIT_TOKENS - size
    wait_until(lambda: audits(daemon) == (1, 0))


def test_keys_that_rest_on_a_client_s_id_are_never_audited(start_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    adapter = LoRARequest("a", 1, write_adapter(tmp_path / "a", "one"))
    engine = start_engine(settings=ON, enable_lora=True)
    for options in {"images": [("a uuid", 70, 20)]}, {"lora": adapter}:
        prompt = new_prompt()
        engine.ask(prompt, **options)
        assert spared(engine, prompt, **options) == HIT_TOKENS


def with_wrong_last_chunks(start_engine, count):
    """Returns prompts of which a faulty engine has stored the last chunk, in the last layer."""
    faulty, prompts = start_engine(tp=2), [new_prompt() for _ in range(count)]
    rank, write = faulty.ranks[1], faulty.ranks[1]._attention_kv

    def wrong_kv(name, layer, work, start, end):
        data = write(name, layer, work, start, end)
        if ".3." in name:
            data[max(AUDITED_HIT - start, 0) :] ^= 0x80
        return data

    rank._attention_kv = wrong_kv
    for prompt in prompts:
        faulty.ask(prompt)
    return prompts


def test_repeated_differences_stop_the_engine_s_loads_and_stores(start_engine, daemon, client):
    prompts = with_wrong_last_chunks(start_engine, 4)
    engine = start_engine(tp=2, settings=ON)
    assert [spared(engine, prompt) for prompt in prompts[:2]] == [AUDITED_HIT] * 2
    wait_until(lambda: audits(daemon) == (0, 2))
    assert daemon.metrics()["kvloft_stopped_engines"] == 0

    assert spared(engine, prompts[2]) == AUDITED_HIT
    wait_until(lambda: daemon.metrics()["kvloft_stopped_engines"] == 1)
    assert "3 of the last 3 audits" in daemon.run("status").stdout
    before = daemon.tier("memory")["written_bytes"]
    assert engine.ask(prompts[2]) == 0  # Nor from vLLM's own cache, into which it was loaded.
    assert (engine.loaded(prompts[3]), engine.loaded(new_prompt())) == (0, 0)
    assert daemon.tier("memory")["written_bytes"] == before

    daemon.restart()
    wait_until(lambda: daemon.metrics()["kvloft_stopped_engines"] == 1)


@pytest.mark.parametrize("steps", range(2, 9))
@pytest.mark.parametrize("event", ["abort", "update", "kill"])
def test_an_audit_that_is_cut_short_leaks_nothing_and_raises_no_alarm(
    start_engine, daemon, steps, event
):
    engine = start_engine("sliding", settings=ON)
    turn = engine.add(stored(engine), max_tokens=20)
    with quick_tier(engine):
        for _ in range(steps):
            engine.step()
    if event == "kill":
        daemon.restart()
    elif event == "update":
        engine.computes = False  # The request may go on with KV of both weights.
        engine.update_weights("second")
        engine.step()
    engine.abort(turn)
    engine.settle()
    assert audits(daemon)[1] == 0


def test_the_environment_gives_the_switch_s_default(monkeypatch):
    monkeypatch.delenv("KVLOFT_AUDIT")
    assert parse_settings({}).audit and not parse_settings({"audit": False}).audit
    monkeypatch.setenv("KVLOFT_AUDIT", "off")
    assert not parse_settings({}).audit and parse_settings(ON).audit
    monkeypatch.setenv("KVLOFT_AUDIT", "of")
    with pytest.raises(kvloft.InvalidArgument, match="KVLOFT_AUDIT must be on or off"):
        parse_settings({})


def test_the_difference_shows_a_wrong_half_and_not_a_few_tokens_or_rounding():
    kv = torch.randn(64, 2, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    wrong_v, few_tokens, padded = kv.clone(), kv.clone(), torch.cat([kv, 0 * kv, 0 * kv, 0 * kv])
    wrong_v[:, 1] = kv[:, 1].roll(1, 0)
    few_tokens[:12] = -kv[:12]
    assert difference(kv.flatten(), wrong_v.flatten()) > 0.6
    assert difference(padded.flatten(), -padded.flatten()) > 0.9
    assert difference(kv.flatten(), few_tokens.flatten()) == 0
    assert difference(kv.flatten(), (kv * 1.01).flatten()) < 0.01
