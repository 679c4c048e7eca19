"""Every answer is that of the weights in the engine, and equal weights share their chunks."""

import contextlib
import itertools
import shutil

import pytest
import torch
from daemon import Daemon
from safetensors.torch import load_file, save_file
from tiny_models import random_tokens, write_tiny_model
from updated_engine import start_engine

# A prompt takes two steps to prefill, and all but its last token can be a hit.
HIT_TOKENS = 512
_seeds = itertools.count()


def new_prompt():
    return random_tokens(next(_seeds), HIT_TOKENS + 1)


def write_changed(source, folder, change):
    weights = load_file(shutil.copytree(source, folder) / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def scale_a_norm(weights):
    weights["model.layers.0.input_layernorm.weight"] *= 1.5


def nudge_one_element(weights):
    """It is in the second half of the rows, which only the last of two ranks holds."""
    weights["model.layers.1.self_attn.k_proj.weight"][-1, -1] *= 1 + 2**-7


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    first = write_tiny_model(folder / "first", "gqa")
    return {
        "first": first,
        "second": write_tiny_model(folder / "second", "gqa", seed=1),
        "norms": write_changed(first, folder / "norms", scale_a_norm),
        "nudged": write_changed(first, folder / "nudged", nudge_one_element),
    }


@pytest.fixture(scope="module")
def daemon():
    with Daemon(memory="512MiB") as daemon:
        yield daemon


@pytest.fixture(scope="module")
def cached(models):
    """Checks an engine's answer against that of an engine with no cache and the named weights.

    Returns how many tokens were a hit.
    """
    with start_engine(models["first"], None, enable_prefix_caching=False) as reference:

        def cached(engine, tokens, weights):
            reference.update("reload_weights", models[weights])
            answer, expected = engine.ask(tokens), reference.ask(tokens)
            assert answer.tokens == expected.tokens
            for step, expected_step in zip(answer.logprobs, expected.logprobs, strict=True):
                assert step == pytest.approx(expected_step, abs=1e-3)
            return answer.cached_tokens

        yield cached


@pytest.fixture(scope="module")
def running_engines(models, daemon):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(start_engine(models["first"], daemon)) for _ in range(2)]


@pytest.fixture
def engines(running_engines, models):
    yield running_engines
    for engine in running_engines:
        engine.update("reload_weights", models["first"])
        engine.forget()


@pytest.mark.parametrize(
    ("how", "weights", "resets"),
    [
        ("reload_weights", "second", True),
        ("reload_weights", "second", False),
        ("reload_weights", "nudged", False),
        ("load_weights", "norms", False),
        ("apply_model", "norms", False),
        ("directly", "norms", True),
    ],
)
def test_replicas_share_exactly_when_their_weights_are_equal(
    engines, models, cached, how, weights, resets
):
    engine, replica = engines
    old, new, newer = new_prompt(), new_prompt(), new_prompt()
    assert cached(engine, old, "first") == 0
    engine.update(how, models[weights])
    if resets:
        engine.reset()
    assert [cached(engine, each, weights) for each in (old, new, newer)] == [0, 0, 0]
    assert [cached(replica, each, "first") for each in (old, new)] == [HIT_TOKENS, 0]

    replica.update("reload_weights", models[weights])
    assert cached(replica, newer, weights) == HIT_TOKENS

    engine.update("reload_weights", models["first"])
    assert [cached(engine, each, "first") for each in (new, newer)] == [HIT_TOKENS, 0]


@pytest.mark.parametrize("computed_tokens", [1, HIT_TOKENS + 10], ids=["prefill", "decode"])
def test_what_is_computed_across_an_update_is_served_under_neither_weights(
    engines, models, cached, computed_tokens
):
    engine, replica = engines
    turn = engine.ask_across_an_update(new_prompt(), computed_tokens, models["second"])
    # The steps before the update may have been stored, under the weights that computed them.
    assert cached(replica, turn, "first") <= max(computed_tokens, 384)
    assert cached(engine, turn, "second") == 0
    replica.update("reload_weights", models["second"])
    assert cached(replica, turn, "second") >= HIT_TOKENS


@pytest.mark.parametrize("event", ["reset", "sleep", "pause", "reload"])
def test_what_changes_no_weight_keeps_the_hits(engines, models, cached, event):
    engine, prompt = engines[0], new_prompt()
    engine.ask(prompt)
    engine.forget()
    {
        "reset": lambda: engine.reset(reset_connector=True),
        "sleep": engine.sleep_and_wake,
        "pause": engine.pause_and_resume,
        "reload": lambda: engine.update("reload_weights", models["first"]),
    }[event]()
    assert cached(engine, prompt, "first") == HIT_TOKENS


def test_two_ranks_move_together_though_only_one_s_weights_change(engines, models, daemon, cached):
    old, new = new_prompt(), new_prompt()
    engines[0].ask(old)
    with start_engine(models["first"], daemon, tensor_parallel_size=2) as engine:
        before = engine.digests()
        for weights, expected in ("nudged", 0), ("second", 0), ("first", HIT_TOKENS):
            engine.update("reload_weights", models[weights])
            assert [cached(engine, each, weights) for each in (old, new)] == [expected, 0]
        engine.update("reload_weights", models["nudged"])
        assert cached(engine, new, "nudged") == HIT_TOKENS
        assert [a == b for a, b in zip(before, engine.digests(), strict=True)] == [True, False]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_digest_covers_the_matrices_that_the_cpu_packs(models, daemon, tmp_path, dtype):
    def add_a_negative_zero(weights):
        weights["model.layers.0.mlp.down_proj.weight"][0, 0] = torch.tensor(-0.0)

    with start_engine(models["first"], daemon, dtype=dtype) as engine:
        before = engine.digests()
        assert engine.digests(read_back=True) == before
        engine.update("reload_weights", models["nudged"])
        assert engine.digests() != before
        engine.update("reload_weights", models["first"])
        assert engine.digests() == before

        signed = write_changed(models["first"], tmp_path / "signed", add_a_negative_zero)
        engine.update("reload_weights", signed)
        assert engine.digests() == engine.digests(read_back=True) != before
