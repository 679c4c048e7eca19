"""With the connector, vLLM's KV cache is as large as without, less room for the daemon."""

from typing import NamedTuple
from unittest import mock

import pytest
from scheduled_engine import HIT_TOKENS, new_prompt
from simulated_models import FULL, Layer, Model
from simulated_platform import VERSION

if VERSION < (0, 35):
    pytest.skip("the connector keeps the extensible KV cache from 0.35", allow_module_level=True)

from sized_gpu import ACTIVATION_BYTES, UUID, Sized, SizedGpu
from vllm.utils.vmm_driver import MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
from vllm.v1.core import kv_cache_planning
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.engine import core
from vllm.v1.worker.extensible_kv_cache import (
    KV_CACHE_MARGIN_FLOOR_BYTES,
    KV_CACHE_NON_TORCH_RESERVE_BYTES,
)

import kvloft
from kvloft.vllm._gpu_memory import CONTEXT_BYTES

KINDS = ["grouped", "latent", "indexer", "sliding", "uneven_sliding", "state", "eagle", "dflash"]
AS_IN_SERVICE = {"num_gpu_blocks_override": None, "block_size": None}
WITHOUT_CONNECTOR = {"kv_transfer_config": None}


class Capacity(NamedTuple):
    groups: int
    blocks: int
    tokens: int
    is_extensible: bool
    layout: str


def assert_equal(ours, theirs):
    """Ours may be a hair larger: vLLM rounds its one allocation down, and else each layer's."""
    if ours.groups == theirs.groups:  # Other groups have blocks of another size.
        assert theirs.blocks <= ours.blocks < 1.001 * theirs.blocks
    assert theirs.tokens <= ours.tokens < 1.001 * theirs.tokens
    assert ours.is_extensible == theirs.is_extensible


@pytest.fixture
def gpu(monkeypatch):
    return SizedGpu(monkeypatch)


@pytest.fixture
def room_bytes(daemon):
    return CONTEXT_BYTES + daemon.tier("memory")["capacity_bytes"] // 512


@pytest.fixture
def capacity(start_engine, gpu):
    """Starts an engine until its cache has its size, while other processes hold `others_bytes`."""

    def measure(model="grouped", others_bytes=0, **options):
        gpu.others_bytes = others_bytes
        with (
            mock.patch.object(core, "update_kv_cache_capacity", record := mock.Mock()),
            mock.patch.object(kv_cache_planning, "update_kv_cache_capacity", record),
            pytest.raises(Sized),
        ):
            start_engine(model, **AS_IN_SERVICE | options)
        config, planned = record.call_args.args
        return Capacity(
            len(planned.kv_cache_groups),
            planned.num_blocks,
            get_kv_cache_capacity(config, planned)[0],
            config.cache_config.enable_extensible_kv_cache,
            planned.kv_cache_layout,
        )

    return measure


@pytest.mark.parametrize("model", KINDS)
def test_the_cache_is_as_large_as_beside_any_process_of_the_daemon_s_size(
    capacity, room_bytes, model
):
    assert_equal(capacity(model), capacity(model, room_bytes, **WITHOUT_CONNECTOR))


@pytest.mark.parametrize(("full_layers", "layout"), [(4, "BLHNC"), (5, "LBHNC")])
def test_layers_share_their_blocks_unless_that_pads_them(capacity, room_bytes, full_layers, layout):
    """As in Gemma 4, five sliding layers with pages of twice the size come before each full one."""
    model = Model(((Layer("sliding", heads=8, reach=72),) * 5 + (FULL,)) * full_layers)
    ours = capacity(model)
    assert_equal(ours, capacity(model, room_bytes, **WITHOUT_CONNECTOR))
    assert ours.layout == layout


@pytest.mark.parametrize(
    "options",
    [
        {"gpu_memory_utilization": 0.9},
        {"kv_cache_memory_bytes": 4 << 30},
        {"num_gpu_blocks_override": 1000},
        {"enable_extensible_kv_cache": False},
        {"settings": {"copy_path": "staged"}},
    ],
    ids=str,
)
def test_nothing_is_lost_where_the_daemon_has_room_or_needs_none(capacity, options):
    assert_equal(capacity(**options), capacity(**options | WITHOUT_CONNECTOR))


def test_room_is_left_for_a_daemon_that_comes_later(capacity, daemon):
    daemon.kill()
    assert_equal(capacity(), capacity(others_bytes=CONTEXT_BYTES, **WITHOUT_CONNECTOR))


@pytest.mark.parametrize("is_on_this_gpu", [True, False])
def test_a_context_that_the_daemon_has_already_counts_once(
    capacity, room_bytes, monkeypatch, is_on_this_gpu
):
    status, gpus = kvloft.Client.status, [{"uuid": f"GPU-{UUID if is_on_this_gpu else 'other'}"}]
    monkeypatch.setattr(kvloft.Client, "status", lambda self: status(self) | {"gpus": gpus})
    ours = capacity(others_bytes=room_bytes * is_on_this_gpu)
    assert_equal(ours, capacity(others_bytes=room_bytes, **WITHOUT_CONNECTOR))


@pytest.mark.parametrize("cause", ["the setting", "the driver"])
def test_an_engine_starts_with_the_ordinary_cache_if_the_other_is_not_to_be_mapped(
    capacity, gpu, cause
):
    gpu.can_export = cause != "the driver"
    settings = {"extensible_kv_cache": False} if cause == "the setting" else {}
    ordinary = capacity(enable_extensible_kv_cache=False, **WITHOUT_CONNECTOR)
    assert_equal(capacity(settings=settings), ordinary)


def test_a_layout_that_the_extensible_cache_forbids_turns_it_off(capacity):
    assert not capacity(layout="BHLNC").is_extensible


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_cache_that_weight_updates_reallocate_is_mapped_only_if_the_user_asks(
    capacity, room_bytes, is_asked
):
    options = {"weight_transfer_config": {"backend": "nccl"}}
    ours = capacity(settings={"extensible_kv_cache": True} if is_asked else {}, **options)
    assert_equal(ours, capacity(others_bytes=room_bytes * is_asked, **options | WITHOUT_CONNECTOR))


@pytest.mark.parametrize("model", ["grouped", "latent", "sliding", "state"])
def test_an_extensible_cache_is_exportable_leaves_the_room_and_loads(
    start_engine, gpu, room_bytes, model
):
    kept_bytes = ACTIVATION_BYTES + KV_CACHE_MARGIN_FLOOR_BYTES + room_bytes
    gpu.allocates, gpu.total_bytes = True, gpu.model_bytes + kept_bytes + (16 << 20)
    engine = start_engine(model, **AS_IN_SERVICE)
    assert {types for _, types in gpu.allocations.values()} == {
        MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    }
    # Torch takes all that it may, the daemon makes its context, and vLLM still has its reserve.
    gpu.model_bytes, gpu.others_bytes = gpu.torch_limit_bytes, room_bytes
    assert gpu.free_bytes == KV_CACHE_NON_TORCH_RESERVE_BYTES

    prompt = new_prompt()
    engine.ask(prompt)
    assert engine.loaded(prompt) == HIT_TOKENS
