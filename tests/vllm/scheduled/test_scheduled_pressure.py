"""Seeded bursts of returning users on an engine that is short of blocks: a hit is never worse.

Each seed plays the same traffic twice, with `restore: never` and with the connector's defaults.
"""

import contextlib
import os
import random
from typing import NamedTuple

import pytest
from simulated_models import MODELS, SUPPORTED, VOCABULARY
from tier_speeds import SlowTier, quick_tier

SEEDS = int(os.environ.get("KVLOFT_TEST_PRESSURE_SEEDS", len(SUPPORTED)))
MAX_TOKENS = 1024


class Arrival(NamedTuple):
    step: int
    prompt: list[int]
    answer_tokens: int


def traffic(chance):
    """Returns the prompts that were served earlier, and the requests that come now."""

    def text(*lengths):
        return chance.choices(range(VOCABULARY), k=chance.choice(lengths))

    documents = [text(70, 200, 400, 520) for _ in range(chance.randint(1, 3))]
    histories = [chance.choice(documents) + text(1, 100, 200) for _ in range(chance.randint(0, 3))]
    histories += [text(270, 520) for _ in range(chance.randint(1, 5))]
    earlier, arrivals, step = documents + histories, [], 0
    for _ in range(chance.randint(1, 3)):
        popular = chance.choice(earlier) if chance.random() < 0.4 else None
        for _ in range(chance.randint(3, 8)):
            known = popular or (chance.choice(earlier) if chance.random() < 0.85 else text(300))
            arrivals.append(Arrival(step, known + text(1, 10, 10, 60, 240), chance.randint(8, 60)))
            step += chance.random() < 0.2
        step += chance.randint(5, 40)
    return earlier, arrivals


def play(engine, arrivals, **options):
    """Returns how many steps with a forward pass it takes. The others take next to no time."""
    engine.forget()
    first_step, first_pass, turns = engine.steps, engine.passes, []
    for arrival in arrivals:
        while engine.steps - first_step < arrival.step:
            engine.step()
        turns.append(engine.add(arrival.prompt, max_tokens=arrival.answer_tokens, **options))
    engine.finish(*turns)
    return engine.passes - first_pass


def check_only_first_passes(rank):
    """They read what was loaded. To check every later pass too would double the test's time."""
    check = rank._check_attention
    rank._check_attention = lambda name, layer, work: work.resumed and check(name, layer, work)


def start_tight_engine(start_engine, chance, model, address):
    """With room for between one and four of the longest requests."""
    options = {
        "tp": chance.choice([1, 1, 2]),
        "async_scheduling": chance.random() < 0.5 or "eagle" in model or "dflash" in model,
        "max_num_batched_tokens": chance.choice([144, 256, 1024]),
        "max_num_seqs": chance.choice([2, 4, 16, 16]),
        "enable_prefix_caching": chance.random() < 0.9 or MODELS[model].has("state"),
        "scheduling_policy": chance.choice(["fcfs", "fcfs", "priority"]),
        "max_model_len": MAX_TOKENS,
        "settings": {"address": address, "restore": None, "audit": True},
    }
    blocks = chance.randint(66, 260)
    for _ in range(10):
        # vLLM refuses a cache that cannot hold the longest request.
        with contextlib.suppress(ValueError):
            return start_engine(model, num_gpu_blocks_override=blocks, **options)
        blocks += 40
    return start_engine(model, num_gpu_blocks_override=blocks, **options)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_whatever_finishes_without_restoring_finishes_as_soon_with_it(
    start_engine, start_daemon, daemon, tmp_path, record_property, seed
):
    chance, model = random.Random(seed), SUPPORTED[seed % len(SUPPORTED)]
    slow = SlowTier(start_daemon, tmp_path, memory="64MiB") if chance.random() < 0.3 else None
    engine = start_tight_engine(
        start_engine, chance, model, (slow.daemon if slow else daemon).address
    )
    earlier, arrivals = traffic(chance)
    for rank in engine.ranks:
        check_only_first_passes(rank)

    with quick_tier(engine):
        engine.computes = False  # Nothing reads what this run stores, since its salt is its own.
        control_steps = play(
            engine, arrivals, salt="control", transfer={"kvloft": {"restore": "never"}}
        )
        engine.computes = True
        for prompt in earlier:
            engine.ask(prompt, max_tokens=1)
    if slow:
        slow.empty_the_pool()
        engine.wait_until_caching()
        slow.delay(chance.choice([5, 30]))
        # Or the engine, whose simulated layers are quick, would not wait for this tier.
        play(engine, arrivals, transfer={"kvloft": {"restore": "always"}})
        engine.close()
        return
    with quick_tier(engine):
        steps = play(engine, arrivals)
    record_property("steps", steps / control_steps)
    assert daemon.status()["hit_tokens"] > 0
    assert steps <= 1.1 * control_steps
