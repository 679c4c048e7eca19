"""Blocks that hold all layers, which vLLM before 0.29 makes only for a connector that asks."""

import itertools

import pytest
from scheduled_engine import HIT_TOKENS, kvloft_connector, new_prompt
from simulated_layers import FlashBackend
from simulated_models import MODELS
from simulated_platform import VERSION

pytestmark = pytest.mark.skipif(VERSION >= (0, 29), reason="the layout's name says it all")

HEAD_BYTES = 16 * 2 * 32 * 2  # K and V of one head in one layer of a block.


def allocations(engine):
    return len({each.untyped_storage().data_ptr() for each in engine.ranks[0].tensors.values()})


def assert_loads(writer, reader):
    prompt = new_prompt()
    assert writer.loaded(prompt) == 0
    assert reader.loaded(prompt) == HIT_TOKENS


@pytest.mark.parametrize("layout", ["BHLNC", "BLNHC"])
@pytest.mark.parametrize(
    ("model", "tp", "layers", "heads"),
    [("grouped", 1, 4, 4), ("grouped", 2, 4, 2), ("grouped", 4, 4, 1), ("shared_kv", 2, 3, 2)],
)
def test_a_rank_s_share_of_a_block_is_one_piece(start_engine, layout, model, tp, layers, heads):
    engine = start_engine(model, tp, layout=layout)
    assert_loads(engine, engine)
    for rank in engine.ranks:
        (registered,) = rank.connector._worker._set_up.layouts[rank.index]
        assert [piece.size_bytes for piece in registered.pieces] == [layers * heads * HEAD_BYTES]


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_dtype": "fp8"},
        {"block_size": 64, "kernel_block_tokens": 16},
        {"settings": {"copy_path": "staged"}},
    ],
    ids=["fp8", "split", "staged"],
)
def test_other_caches_in_one_allocation_load(start_engine, options):
    engine = start_engine(tp=2, layout="BHLNC", **options)
    assert allocations(engine) == 1
    assert_loads(engine, engine)


def test_pipeline_stages_load_what_one_stage_stored_and_back(start_engine):
    one, two = start_engine(layout="BHLNC"), start_engine(tp=2, pp=2, layout="BHLNC")
    assert allocations(one) == allocations(two) == 1
    assert_loads(one, two)
    assert_loads(two, one)


@pytest.mark.parametrize("model", ["two_heads", "one_head"])
def test_engines_with_and_without_them_get_exact_bytes_or_a_miss(start_engine, model):
    prompt = new_prompt()
    for layout, split in itertools.product(["LBHNC", "LBNHC", "BHLNC", "BLNHC"], [None, 16]):
        engine = start_engine(model, layout=layout, block_size=32, kernel_block_tokens=split)
        assert allocations(engine) == (1 if layout.startswith("B") else 4)
        engine.loaded(prompt)
        assert engine.loaded(prompt) == HIT_TOKENS


def test_layers_of_different_sizes_stay_apart(start_engine):
    engine = start_engine("uneven", layout="BHLNC")
    assert allocations(engine) == 4
    assert_loads(engine, engine)


def test_they_are_not_asked_of_another_backend(start_engine, monkeypatch):
    monkeypatch.setattr(FlashBackend, "get_name", staticmethod(lambda: "TRITON_ATTN"))
    assert allocations(start_engine(layout="BHLNC")) == 4


def test_they_are_not_asked_of_another_maker_s_gpu(start_engine):
    assert not start_engine().ranks[0].connector.prefer_cross_layer_blocks


@pytest.mark.parametrize("agrees", [False, True])
def test_under_multi_connector_the_other_one_decides(start_engine, daemon, monkeypatch, agrees):
    monkeypatch.setattr("transfer_connector.TransferConnector.prefer_cross_layer_blocks", agrees)
    other = {
        "kv_connector": "TransferConnector",
        "kv_connector_module_path": "transfer_connector",
        "kv_role": "kv_both",
    }
    children = [kvloft_connector(MODELS["grouped"], daemon.address), other]
    connector = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": children},
    }
    engine = start_engine(tp=2, connector=connector, layout="BLNHC")
    engine.wait_until_caching()
    assert allocations(engine) == (1 if agrees else 4)
    assert_loads(engine, engine)
