"""Weights and blocks that change where no hook of the connector sees it."""

import dataclasses

import pytest
from scheduled_engine import new_prompt
from simulated_models import MODELS
from simulated_platform import VERSION
from test_scheduled_identity import store_with, write_adapter
from vllm.lora.request import LoRARequest

from kvloft.vllm import KvloftConnector


def test_weights_replaced_while_the_engine_starts_are_not_shared(start_engine, tmp_path):
    folder, prompt = tmp_path / "model", new_prompt()
    second = dataclasses.replace(MODELS["grouped"], weights="second")
    store_with(start_engine(folder=folder, prepare_rank=lambda _: second.write(folder)), prompt)
    assert start_engine(second).loaded(prompt) == 0


def test_an_adapter_whose_link_was_turned_is_not_shared(start_engine, tmp_path):
    old, new = (write_adapter(tmp_path / name, name) for name in ("old", "new"))
    link = tmp_path / "current"
    link.symlink_to(old)
    engine, replica = start_engine(enable_lora=True), start_engine(enable_lora=True)
    link.unlink()
    link.symlink_to(new)  # The engine may have read either.
    prompt, named = new_prompt(), LoRARequest("a", 1, new)
    store_with(engine, prompt, lora=LoRARequest("a", 1, str(link)))
    store_with(replica, new_prompt(), lora=named)
    assert replica.loaded(prompt, lora=named) == 0


def test_adapters_that_may_be_replaced_at_run_time_are_not_shared(
    start_engine, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    adapter, prompt = LoRARequest("a", 1, write_adapter(tmp_path / "a", "one")), new_prompt()
    engine, replica = start_engine(enable_lora=True), start_engine(enable_lora=True)
    store_with(engine, prompt, lora=adapter)
    store_with(replica, new_prompt(), lora=adapter)
    assert replica.loaded(prompt, lora=adapter) == 0


@pytest.mark.parametrize(("block_size", "wish"), [(None, "BHLNC"), (128, "LBHNC")])
def test_a_chosen_block_size_gets_a_layout_whose_blocks_can_be_split(
    start_engine, block_size, wish
):
    config = start_engine(block_size=block_size, settings={"chunk_tokens": None}).config
    config.device_config.device_type = "cuda"
    expected = wish if VERSION >= (0, 29) else "HND"
    assert KvloftConnector.get_required_kvcache_layout(config) == expected
