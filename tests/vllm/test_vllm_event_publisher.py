"""The connector's KV events, from a real daemon and vLLM's real requests and block pool."""

import functools
import itertools
import random
import types

import msgspec
import pytest
import torch
from daemon import wait_until
from kv_router import Router, held_prefixes
from vllm import SamplingParams
from vllm.distributed.kv_events import BlockStored
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

import kvloft
from kvloft.vllm import _events

BLOCK_TOKENS = 16
CHUNK_TOKENS = 64
CHUNK_BYTES = 64 << 10


def attention(manager=managers.FullAttentionManager, block_size=BLOCK_TOKENS, **params):
    spec = specs.AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=8, dtype=torch.half)
    config = specs.ManagerConfig(manager, manager.Params(**params))
    return specs.KVCacheGroup({f"{manager.__name__} {block_size}": spec}, config, block_size)


def recurrent(block_size):
    spec = specs.MambaSpec(block_size=block_size, shapes=((8,),), dtypes=(torch.half,))
    params = managers.MambaManager.Params(enable_prefix_caching=True)
    config = specs.ManagerConfig(managers.MambaManager, params)
    return specs.KVCacheGroup({"state": spec}, config, block_size)


class Engine:
    """A publisher, with the part of vLLM that reports the GPU's blocks, and a router."""

    def __init__(self, client, groups=None, windows=(0,), lookahead=0):
        self.groups = groups or [attention()]
        self.lookahead = lookahead
        config = types.SimpleNamespace(
            cache_config=types.SimpleNamespace(
                block_size=BLOCK_TOKENS, prefix_match_unit=None, enable_prefix_caching=True
            ),
            parallel_config=types.SimpleNamespace(decode_context_parallel_size=1),
            kv_transfer_config=object(),
            num_hash_lookahead_tokens=lookahead,
        )
        kv_cache = specs.KVCacheConfig(256, [], self.groups)
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(kv_cache, config)
        self.manager = KVCacheManager(
            kv_cache, 4096, *sizes, enable_kv_cache_events=True, num_hash_lookahead_tokens=lookahead
        )
        self.client = client
        self.open = functools.partial(
            client.open,
            chunk_tokens=CHUNK_TOKENS,
            groups=[kvloft.Group(CHUNK_BYTES, window) for window in windows],
        )
        self.cache = self.open("model")
        self.publisher = _events.KvEventPublisher(config, kv_cache, self.manager.block_pool)
        self.router, self.heard, self.prompts = Router(), [], []

    def meet(self, tokens, **options):
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK_TOKENS, sha256, self.lookahead)
        request = Request("id", tokens, SamplingParams(), None, block_hasher=hasher, **options)
        self.prompts.append(tokens)
        self.publisher.describe(request, self.cache.keys(tokens))
        return request

    def store(self, tokens, start=0):
        keys = self.cache.keys(tokens)
        with self.cache.host_buffer(len(keys)) as buffer:
            slots = list(range(len(keys) - start))
            slots = slots if len(self.groups) == 1 else [slots] * len(self.groups)
            assert self.cache.store(keys, buffer, slots, start).wait() == len(keys) - start
        self.client.drain()

    def step(self):
        events = [*self.manager.take_events(), *self.publisher.take()]
        self.heard += events
        self.router.hear(events)
        return {medium: self.router.prefixes(medium) for medium in ("CPU", "STORAGE")}

    def agree(self, prompts=None):
        """Waits until the router has what the daemon has, and returns how many chunks that is."""
        held = held_prefixes(self.cache, prompts or self.prompts, CHUNK_TOKENS, BLOCK_TOKENS)
        wait_until(lambda: self.step() == held, "the router to agree with the daemon")
        return [len(prefixes) * BLOCK_TOKENS // CHUNK_TOKENS for prefixes in held.values()]

    def wait_until_nothing_is_told(self):
        wait_until(lambda: not any(self.step().values()), "the removals")


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--policy", "lru", memory=f"{8 * CHUNK_BYTES}", disk=f"{24 * CHUNK_BYTES}")


@pytest.fixture
def start_engine(client):
    kv_cache_utils.init_none_hash(sha256)
    engines = []

    def start(watch=True, **options):
        engines.append(engine := Engine(client, **options))
        if watch:
            engine.publisher.watch(engine.cache)
        return engine

    yield start
    for engine in engines:
        engine.publisher.close()


_seeds = itertools.count()


def new_prompt(chunks):
    return random.Random(next(_seeds)).choices(range(50_000), k=chunks * CHUNK_TOKENS + 5)


def image(identifier, offset, length):
    return MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(offset, length))


def block_by_block(events, group):
    """Each block of the group's stores, as an event of its own without a medium."""
    blocks = []
    for event in events:
        if not isinstance(event, BlockStored) or event.group_idx != group:
            continue
        chain, size = [event.parent_block_hash, *event.block_hashes], event.block_size
        for i, block in enumerate(event.block_hashes):
            own = {"block_hashes": block, "parent_block_hash": chain[i], "medium": None}
            own["token_ids"] = event.token_ids[i * size :][:size]
            for name in ("extra_keys", "lookahead_token_ids"):
                own[name] = getattr(event, name) and getattr(event, name)[i]
            blocks.append(msgspec.structs.asdict(event) | own)
    return blocks


@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_salt": "salt"},
        {"lora_request": LoRARequest("adapter", 7, "/adapter")},
        {"mm_features": [image("a", 20, 70), image("b", 97, 3), image("c", 129, 30)]},
    ],
    ids=lambda options: "".join(options) or "plain",
)
def test_each_group_s_blocks_are_told_as_vllm_tells_them(start_engine, options, lookahead):
    window = attention(managers.SlidingWindowManager, 2 * BLOCK_TOKENS, sliding_window=48)
    engine = start_engine(groups=[attention(), window], windows=[0, 1], lookahead=lookahead)
    tokens = new_prompt(3)
    request = engine.meet(tokens, **options)
    engine.store(tokens)
    wait_until(lambda: engine.step() and len(engine.heard) == 3 * 2 * 2, "each chunk, twice")

    pool = engine.manager.block_pool
    for index, group in enumerate(engine.groups):
        count = 3 * CHUNK_TOKENS // group.block_size
        blocks = pool.get_new_blocks(count)
        pool.cache_full_blocks(request, blocks, 0, count, group.block_size, index)
        expected = block_by_block(engine.manager.take_events(), index)
        assert len(expected) == count
        for medium in ("CPU", "STORAGE"):
            told = block_by_block([each for each in engine.heard if each.medium == medium], index)
            assert {block["locality"] for block in told} == {"LOCAL" if medium == "CPU" else None}
            told = [block | {"locality": None} for block in told]
            assert sorted(told, key=repr) == sorted(expected, key=repr)


def test_a_recurrent_state_is_told_only_at_its_boundary(start_engine):
    engine = start_engine(groups=[attention(), recurrent(2 * BLOCK_TOKENS)], windows=[0, 1])
    tokens = new_prompt(1)
    hashes = [*map(kv_cache_utils.maybe_convert_block_hash, engine.meet(tokens).block_hashes)]
    engine.store(tokens)
    wait_until(lambda: engine.step() and len(engine.heard) == 4, "both groups, twice")
    state = next(event for event in engine.heard if event.group_idx == 1)
    assert (state.kv_cache_spec_kind, state.token_ids) == ("mamba", [])
    assert (state.parent_block_hash, state.block_hashes) == (hashes[1], [hashes[3]])


def test_a_router_follows_stores_evictions_and_promotions(start_engine):
    engine = start_engine()
    shared = new_prompt(1)[:CHUNK_TOKENS]
    for _ in range(12):
        engine.meet(tokens := shared + new_prompt(3))
        engine.store(tokens)
        engine.step()
    assert engine.agree() == [8, 24]
    before = engine.router.prefixes("CPU")
    assert len(engine.cache.get(engine.cache.keys(engine.prompts[-5]))) == 4
    assert engine.agree() == [8, 24]
    assert engine.router.prefixes("CPU") != before


def test_chunks_held_before_are_told_once_their_prompt_is_met(start_engine):
    engine = start_engine(watch=False)
    early, late, never = new_prompt(2), new_prompt(3), new_prompt(1)
    for tokens in (early, late, never):
        engine.store(tokens)
    engine.meet(early)
    engine.publisher.watch(engine.cache)
    assert engine.agree() == [2, 2]
    engine.meet(late)
    engine.meet(late)
    assert engine.agree() == [5, 5]


def test_a_tail_waits_for_its_head(start_engine):
    engine = start_engine()
    engine.meet(tokens := new_prompt(3))
    engine.store(tokens, start=1)
    engine.meet(later := new_prompt(1))
    engine.store(later)
    assert engine.agree([later]) == [1, 1]
    engine.store(tokens)
    assert engine.agree() == [4, 4]


def test_a_dead_daemon_s_chunks_are_taken_back_and_the_survivors_told_again(daemon, start_engine):
    engine = start_engine()
    engine.meet(tokens := new_prompt(3))
    engine.store(tokens)
    assert engine.agree() == [3, 3]
    daemon.kill()
    engine.wait_until_nothing_is_told()
    daemon.wipe_pool()
    daemon.start()
    assert engine.agree() == [0, 3]


def test_another_namespace_starts_empty(start_engine):
    engine = start_engine()
    engine.meet(tokens := new_prompt(3))
    engine.store(tokens)
    assert engine.agree() == [3, 3]
    engine.cache = engine.open("model", fingerprint={"reset": "1"})
    engine.publisher.watch(engine.cache)
    engine.wait_until_nothing_is_told()
    engine.store(tokens[:CHUNK_TOKENS])
    assert engine.agree() == [1, 1]


def test_everything_is_told_again_after_vllm_has_cleared_the_routers(start_engine):
    engine = start_engine()
    engine.meet(tokens := new_prompt(3))
    engine.store(tokens)
    assert engine.agree() == [3, 3]
    assert engine.manager.reset_prefix_cache()
    assert not any(engine.step().values())
    assert engine.agree() == [3, 3]


def test_the_oldest_prompts_are_taken_back_when_memory_is_short(start_engine, monkeypatch):
    monkeypatch.setattr(_events, "_LEDGER_BYTES", 4500)  # Four chunks.
    engine = start_engine()
    old, new = new_prompt(3), new_prompt(3)
    for tokens in (old, new):
        engine.meet(tokens)
        engine.store(tokens)
        engine.agree([tokens, old[:CHUNK_TOKENS]])
    assert engine.agree([new, old[:CHUNK_TOKENS]]) == [4, 4]


def test_an_engine_that_does_not_step_keeps_few_events_and_catches_up(start_engine, monkeypatch):
    monkeypatch.setattr(_events, "_MAX_WAITING_EVENTS", 4)
    engine = start_engine()
    for _ in range(20):
        engine.meet(tokens := new_prompt(3))
        engine.store(tokens)
    wait_until(lambda: not engine.publisher._requests, "the prompts to be read")
    assert engine.publisher.pending
    engine.step()
    assert len(engine.heard) <= 5  # A chunk's two events stay together.
    assert engine.agree() == [8, 24]
    wait_until(lambda: engine.step() and not engine.publisher.pending, "the engine to rest")
