"""Every distinct shape of KV cache that the survey of real models has found comes back exactly."""

import math

import pytest
import recorded_shapes
from scheduled_engine import HIT_TOKENS, new_prompt
from simulated_platform import VERSION

pytestmark = pytest.mark.skipif(VERSION < (0, 36), reason="they are the shapes of vLLM 0.36")

SHAPES = recorded_shapes.read()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(memory="256MiB")


def start(start_engine, shape, ranks):
    """Returns the engine, and a length of prefix at which it can resume."""
    from declared_layers import declaration_of  # An older vLLM cannot import it.

    model, recorded = recorded_shapes.model_of(shape, ranks), shape[str(ranks)]
    block_sizes = [layer.declaration["spec"]["block_size"] for layer in model.layers]
    hit_tokens = 2 * math.lcm(*block_sizes) if model.has("state") else HIT_TOKENS
    max_tokens = hit_tokens + 16
    engine = start_engine(
        model,
        ranks,
        settings={"chunk_tokens": None},
        layout=recorded["layout"],
        block_size=recorded["block_size"],
        mamba_block_size=recorded["block_size"] if model.has("state") else None,
        max_model_len=max_tokens,
        max_num_batched_tokens=max_tokens,
        num_gpu_blocks_override=sum(
            4 + (0 if layer.kind == "ring" else max_tokens // size)
            for layer, size in zip(model.layers, block_sizes, strict=True)
        ),
    )
    rank = engine.ranks[0]
    modules = rank.vllm_config.compilation_config.static_forward_context
    for group in rank.cache_config.kv_cache_groups:
        for name in group.layer_names:
            planned = declaration_of(name, modules[name], group)["spec"]
            assert planned in [layer["spec"] for layer in recorded["layers"]]
    return engine, hit_tokens


def loaded(engine, client, prompt):
    """As `ScheduledEngine.loaded`, but it allows for the tokens that a replay runs again."""
    engine.forget()
    before = client.status()["hit_tokens"]
    spared = engine.ask(prompt, max_tokens=2)
    delivered = client.status()["hit_tokens"] - before
    assert spared == max(delivered - engine.model.replay_tokens, 0)
    return delivered


@pytest.mark.parametrize("name", SHAPES)
def test_a_stored_prompt_loads_at_one_rank_and_at_eight(start_engine, client, name):
    earlier = None
    for ranks in map(int, SHAPES[name]):
        engine, hit_tokens = start(start_engine, SHAPES[name], ranks)
        prompt = new_prompt(hit_tokens + 5)
        assert loaded(engine, client, prompt) == 0
        assert loaded(engine, client, prompt) == hit_tokens
        if earlier and len(earlier) == len(
            prompt
        ):  # Exact bytes, which the ranks check, or a miss.
            assert loaded(engine, client, earlier) in (0, hit_tokens)
        earlier = prompt
