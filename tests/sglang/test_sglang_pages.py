"""Pages go from one rank's host pools through the daemon into another's. `fetch` checks them."""

import json
import re

import pytest
import torch
from daemon import ROOT, wait_until
from hicache_rank import BACKEND, PAGE, WINDOW_PAGES, page_hashes, prompt
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, LogicalHostPool
from sglang.srt.mem_cache.storage import StorageBackendFactory


@pytest.mark.parametrize(
    ("kind", "layout", "io"),
    [
        ("mha", "page_first", "kernel"),
        ("mha", "page_first_direct", "direct"),
        ("mha", "page_head", "kernel"),
        ("mha", "layer_first", "kernel"),
        ("narrow-v", "page_first", "kernel"),
        ("mla", "page_first", "kernel"),
        ("mla", "page_first_direct", "direct"),
        ("mla", "layer_first", "kernel"),
        ("dsa", "page_first", "kernel"),
    ],
)
def test_another_engine_gets_the_exact_pages(start_rank, daemon, kind, layout, io):
    options = {"kind": kind, "hicache_mem_layout": layout, "hicache_io_backend": io}
    writer = start_rank(**options)
    assert writer.pools["kv"].layout == layout
    assert writer.fetch(prompt(9)) == 0
    assert writer.back_up(prompt(5)) == 5
    assert writer.back_up(prompt(9), start=5) == 4

    reader = start_rank(**options)
    assert reader.fetch(prompt(12)) == 9
    assert reader.fetch(prompt(9, first_token=1)) == 0
    assert daemon.status()["hit_tokens"] == 9 * PAGE * len(reader.pools)


def test_a_prompt_of_several_batches_streams_from_disk(start_rank, start_daemon):
    daemon = start_daemon(memory="128MiB", disk="256MiB")
    rank = start_rank({"address": daemon.address}, head_dim=256)  # 21 pages to a staging half.
    assert rank.back_up(prompt(150)) == 150  # SGLang passes 128 at a time.
    assert daemon.run("drain").returncode == 0
    daemon.kill()
    daemon.wipe_pool()
    daemon.memory = "32MiB"
    daemon.start()
    wait_until(lambda: rank.storage.exists(page_hashes(prompt(1))[0]), "the rank to attach")
    assert rank.fetch(prompt(150)) == 150
    assert daemon.tier("disk")["hit_tokens"] > 0


def test_pages_smaller_than_a_chunk_may_be_are_padded(start_rank):
    rank = start_rank(head_dim=2)
    assert len(rank.read("kv", 0)) < 4096
    assert rank.back_up(prompt(7)) == 7
    assert rank.fetch(prompt(7)) == 7


def test_hits_and_misses_are_counted_once_and_leave_no_lease(start_rank, daemon):
    rank = start_rank()
    rank.back_up(prompt(4))
    assert rank.fetch(prompt(10)) == 4
    wanted = {"lookup_tokens": 10 * PAGE, "hit_tokens": 4 * PAGE, "leases": 0}
    wait_until(lambda: wanted.items() <= daemon.status().items(), f"the status to have {wanted}")


def test_tails_are_evicted_before_heads(start_rank, start_daemon):
    daemon = start_daemon("--policy", "lru", memory="8MiB")  # 85 pages.
    rank = start_rank({"address": daemon.address})
    for end in range(10, 61, 10):  # A conversation, turn by turn.
        assert rank.back_up(prompt(end), start=end - 10) == 10
    assert rank.back_up(prompt(50, first_token=1)) == 50
    assert 20 <= rank.fetch(prompt(60)) < 60


def test_a_hit_ends_at_the_last_recurrent_state_that_has_its_attention_pages(start_rank):
    writer = start_rank(kind="mamba")
    writer.back_up(prompt(3), mamba=1)
    writer.back_up(prompt(7), start=3, mamba=1)
    writer.back_up(prompt(100), start=7)
    writer.back_up(prompt(110), start=105, mamba=1)  # After a gap.
    reader = start_rank(kind="mamba")
    assert [reader.fetch(prompt(pages)) for pages in (2, 3, 6, 7, 110)] == [0, 3, 3, 7, 7]


def test_a_hit_ends_where_the_sliding_window_is_whole(start_rank):
    writer = start_rank(kind="swa")
    writer.back_up(prompt(6), swa=WINDOW_PAGES + 1)
    writer.back_up(prompt(20), start=6, swa=WINDOW_PAGES - 1)
    reader = start_rank(kind="swa")
    assert [reader.fetch(prompt(pages)) for pages in (4, 5, 6, 7, 20)] == [0, 5, 6, 6, 6]


def test_a_hit_ends_where_the_indexer_s_pages_do(start_rank):
    rank = start_rank(kind="dsa")
    rank.back_up(prompt(4))
    keys = page_hashes(prompt(8))
    assert all(rank.storage.batch_set_v1(keys, rank.allocate("kv", 8)))
    found = rank.storage.batch_exists_v2(keys, [PoolTransfer("indexer")])
    assert (found.kv_hit_pages, found.extra_pool_hit_pages) == (4, {"kv": 8, "indexer": 4})
    assert rank.fetch(prompt(8)) == 4


def test_one_of_several_ranks_names_earlier_boundaries_too(start_rank):
    rank = start_rank(kind="mamba", tp_size=2)
    for start, end in [(0, 2), (2, 5), (5, 6)]:
        rank.back_up(prompt(end), start=start, mamba=1)
    state = PoolTransfer("mamba", keys=["any"], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    found = rank.storage.batch_exists_v2(page_hashes(prompt(9)), [state])
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (6, [2, 5, 6])


@pytest.mark.parametrize("parallelism", ["tp_size", "pp_size"])
def test_each_rank_gets_its_own_share(start_rank, parallelism):
    for index in range(2):
        rank = start_rank(rank=index, **{parallelism: 2})
        rank.salts["kv"] = f"rank {index}"
        assert rank.fetch(prompt(4)) == 0
        assert rank.back_up(prompt(4)) == 4
        assert rank.fetch(prompt(4)) == 4


def test_mla_is_stored_once_for_any_number_of_ranks(start_rank, daemon):
    start_rank(kind="mla", tp_size=2, rank=0).back_up(prompt(4))
    for ranks, index in [(2, 1), (4, 3), (1, 0)]:
        assert start_rank(kind="mla", tp_size=ranks, rank=index).fetch(prompt(4)) == 4
    assert daemon.tier("memory")["chunks"] == 4


def test_mla_is_written_on_every_node(start_rank):
    rank = start_rank(kind="mla", tp_size=2, rank=1, nnodes=2, node_rank=1)
    rank.back_up(prompt(4))
    assert rank.fetch(prompt(4)) == 4


def test_a_state_beside_mla_is_stored_rank_by_rank(start_rank, daemon):
    for index in range(2):
        rank = start_rank(kind="mla+mamba", tp_size=2, rank=index)
        rank.salts["mamba"] = f"rank {index}"
        assert rank.fetch(prompt(4)) == 0
        rank.back_up(prompt(4), mamba=1)
        assert rank.fetch(prompt(4)) == 4
    assert daemon.tier("memory")["chunks"] == 4 + 2


def test_an_anchor_without_bytes_leaves_the_hit_to_the_other_pools(start_rank):
    """The pools of DeepSeek V4, without their controller."""
    config = start_rank(kind="mla").controller.storage_config
    anchor = LogicalHostPool(8 * PAGE, PAGE, "page_first")
    layers = [torch.zeros(4, 5000, dtype=torch.uint8) for _ in range(2)]
    pool = DeepSeekV4PagedHostPool("c4", layers, 5000, 8, PAGE, "page_first")
    storage = StorageBackendFactory.create_backend("dynamic", config, anchor)
    storage.register_mem_pool_host(anchor)
    storage.register_mem_host_pool_v2(pool, "c4")
    storage.on_host_pools_registered()
    keys, slots = page_hashes(prompt(4)), torch.arange(6 * PAGE).view(2, -1)
    pool.kv_buffer.random_()
    stored = pool.kv_buffer[:3].clone()

    assert storage.batch_set_v1(keys[:3], slots[0]) == [True] * 3
    assert storage.batch_exists(keys) == 0
    assert storage.batch_set_v2([PoolTransfer("c4", slots[0], keys=keys[:3])]) == {"c4": [True] * 3}
    assert storage.batch_exists_v2(keys, [PoolTransfer("c4")]).kv_hit_pages == 3
    assert storage.batch_get_v1(keys[:3], slots[1]) == [True] * 3
    assert storage.batch_get_v2([PoolTransfer("c4", slots[1], keys=keys[:3])]) == {"c4": [True] * 3}
    assert torch.equal(pool.kv_buffer[3:6], stored)
    storage.close()


def test_slots_that_are_not_the_pages_are_left_alone(start_rank):
    rank = start_rank()
    rank.back_up(prompt(2))
    keys, size = page_hashes(prompt(2)), rank.pools["kv"].size
    for slots in (torch.arange(PAGE), torch.arange(size - PAGE, size + PAGE)):
        assert rank.storage.batch_get_v1(keys, slots) == [False, False]
    assert rank.fetch(prompt(2)) == 2


def test_the_manual_s_configuration_is_the_tested_one():
    manual = (ROOT / "docs" / "sglang.md").read_text()
    assert json.loads(re.search(r"-extra-config '(.*?)'", manual, re.S)[1]) == BACKEND
