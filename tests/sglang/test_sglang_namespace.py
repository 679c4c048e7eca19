"""Which engines share pages, and which are refused."""

import dataclasses
import json
import re
import time
from pathlib import Path

import pytest
import sglang
import torch
from daemon import wait_until
from hicache_rank import BACKEND, new_run_id, prompt, write_model
from huggingface_hub import constants
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

from kvloft.sglang import _fingerprint, _kernel_settings

PROMPT = prompt(3)


def shares(start_rank, first, second):
    assert start_rank(**first).back_up(PROMPT) == 3
    return start_rank(**second).fetch(PROMPT) == 3


def test_a_copy_of_the_model_under_another_name_hits(start_rank, tmp_path):
    copy = {"model": write_model(tmp_path / "copy"), "served_model_name": "other", "port": 1234}
    assert shares(start_rank, {}, copy)


@pytest.mark.parametrize("change", [{"weights": b"tuned"}, {"rope_theta": 5e5}], ids=str)
def test_another_model_at_the_same_path_misses(start_rank, model, change):
    start_rank().back_up(PROMPT)
    write_model(model, **change)
    assert start_rank().fetch(PROMPT) == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"dtype": "float16"}),
        ({}, {"kv_dtype": torch.float16}),
        ({"kv_dtype": torch.float8_e4m3fn}, {"kv_dtype": torch.float8_e5m2}),
        ({}, {"hicache_mem_layout": "page_head"}),
        ({}, {"json_model_override_args": '{"rope_theta": 7.0}'}),
        ({}, {"mamba_ssm_dtype": "bfloat16"}),
        ({}, {"model_impl": "transformers"}),
        ({"tp_size": 2}, {"tp_size": 4}),
        ({}, {"settings": {"namespace": "other"}}),
        ({"settings": {"weights_id": "1"}}, {"settings": {"weights_id": "2"}}),
    ],
    ids=str,
)
def test_an_engine_with_other_bytes_misses(start_rank, first, second):
    assert not shares(start_rank, first, second)


def test_a_format_chosen_in_the_environment_misses(start_rank, monkeypatch):
    start_rank().back_up(PROMPT)
    monkeypatch.setenv("SGLANG_DSV4_KV_LAYOUT", "v41")
    assert start_rank().fetch(PROMPT) == 0


@pytest.mark.parametrize(
    "setting",
    [
        {"moe_runner_backend": "triton"},
        {"linear_attn_prefill_backend": "triton"},
        {"enable_tf32_matmul": True},
        {"mm_attention_backend": "sdpa"},
        {"disable_shared_experts_fusion": True},
    ],
    ids=str,
)
def test_an_engine_with_other_kernels_misses(start_rank, setting):
    assert not shares(start_rank, {}, setting)


@pytest.mark.parametrize(
    ("name", "value", "hits"),
    [
        ("SGLANG_ENABLE_JIT_DEEPGEMM", "0", False),
        ("SGLANG_SKIP_SOFTMAX_PREFILL_THRESHOLD_SCALE_FACTOR", "10", False),
        ("NVIDIA_TF32_OVERRIDE", "1", False),
        ("SGLANG_ENABLE_JIT_DEEPGEMM", "1", True),
        ("SGLANG_FLASHINFER_WORKSPACE_SIZE", "1000000", True),
        ("SGLANG_OPT_USE_TOPK_V2", "0", True),  # SGLang sets this by itself, on some GPUs.
    ],
)
def test_a_variable_counts_if_it_changes_kernels(start_rank, monkeypatch, name, value, hits):
    start_rank().back_up(PROMPT)
    monkeypatch.setenv(name, value)
    assert (start_rank().fetch(PROMPT) == 3) == hits


def test_every_variable_that_sglang_sets_by_itself_is_known():
    """One that is missed would count as the user's choice, and separate default engines."""
    sources = (path.read_text() for path in Path(sglang.__file__).parent.glob("srt/**/*.py"))
    names = {name for text in sources for name in re.findall(r"envs\.(\w+)\.set\(", text)}
    counted = {name.removeprefix("SGLANG_") for name in names if _kernel_settings.counts(name)}
    assert counted - _kernel_settings.SET_BY_SGLANG.keys() == set()


@pytest.mark.parametrize("options", [{}, {"tp_size": 2, "chunked_prefill_size": 512}], ids=str)
def test_default_settings_keep_the_fingerprint_under_which_pages_are_stored(start_rank, options):
    """Any change to these values loses every page that a fleet has stored."""
    start_rank(**options)
    assert _fingerprint.fingerprint("1") == {
        "weights": "id 1",
        "additions": "none",
        "config": "c609d8d37e56c9e3dc08255056d30ffd0fd1a75eff8b35ca24527af38e5fdc5d",
        "dtype": "torch.bfloat16",
        "arguments": "8a1db247e15973fe4b776012037939102a37c307cd90b43d91e3f0b442f689aa",
        "environment": {},
        "sglang": "1.0.1",
        "keys": "SHA-256 of SGLang's page hash",
    }


def test_weights_id_stands_for_the_weights(start_rank, tmp_path):
    settings = {"weights_id": "1"}
    other = {"settings": settings, "model": write_model(tmp_path / "resaved", b"other bytes")}
    assert shares(start_rank, {"settings": settings}, other)


def test_a_model_from_the_hub_is_known_by_its_commit(start_rank, daemon, tmp_path, monkeypatch):
    repository = tmp_path / "models--org--tiny"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    write_model(repository / "snapshots" / ("a" * 40))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert start_rank(model="org/tiny").back_up(PROMPT) == 3
    assert f"commit {'a' * 40}" in json.dumps(daemon.status()["namespaces"])


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_config.json"])
def test_another_adapter_under_the_same_name_and_path_misses(start_rank, tmp_path, file):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_model.safetensors").write_text("1")
    (adapter / "adapter_config.json").write_text("1")
    options = {
        "settings": {"weights_id": "1"},
        "lora_paths": [LoRARef(lora_name="a", lora_path=str(adapter))],
    }
    assert shares(start_rank, options, options)
    (adapter / file).write_text("2")
    assert start_rank(**options).fetch(PROMPT) == 0


def launch_and_then_write(file, text):
    """Returns the run id of an engine that was launched before `file` came to hold `text`."""
    run, launched_ns = new_run_id(), time.time_ns()
    # The file system's clock is coarse, and may lag.
    wait_until(lambda: file.write_text(text) and file.stat().st_ctime_ns > launched_ns)
    return run


def assert_shares_nothing(start_rank, run, **options):
    """The engine of `run` may have loaded the old files or the new."""
    late = start_rank(run=run, **options)
    late.salts["kv"] = "the old weights"
    assert late.back_up(PROMPT) == 3
    assert late.fetch(PROMPT) == 3
    assert start_rank(**options).fetch(PROMPT) == 0
    assert start_rank(run=run, **options).fetch(PROMPT) == 0  # Such as a data-parallel replica.


@pytest.mark.parametrize("launcher", ["SGLang's", "another"])
def test_weights_that_change_while_the_engine_starts_are_shared_with_nobody(
    start_rank, model, caplog, launcher
):
    run = launch_and_then_write(model / "model.safetensors", "tuned")
    assert_shares_nothing(start_rank, run if launcher == "SGLang's" else "an id without a time")
    assert "has changed since the engine was launched" in caplog.text


def test_an_adapter_that_changes_while_the_engine_starts_is_shared_with_nobody(
    start_rank, tmp_path
):
    (tmp_path / "adapter").mkdir()
    run = launch_and_then_write(tmp_path / "adapter" / "adapter_model.safetensors", "tuned")
    adapters = [LoRARef(lora_name="a", lora_path=str(tmp_path / "adapter"))]
    assert_shares_nothing(start_rank, run, settings={"weights_id": "1"}, lora_paths=adapters)


def test_a_hub_branch_that_moves_while_the_engine_starts_is_shared_with_nobody(
    start_rank, tmp_path, monkeypatch
):
    repository = tmp_path / "models--org--tiny"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))

    def download(commit):
        write_model(repository / "snapshots" / commit)
        return launch_and_then_write(repository / "refs" / "main", commit)

    hub = {"model": "org/tiny"}
    assert shares(start_rank, hub | {"run": download("a" * 40)}, hub)  # There was no other to load.
    assert_shares_nothing(start_rank, download("b" * 40), **hub)


@pytest.mark.parametrize("reset", ["clear", "model_path", "weight_version"])
def test_a_reset_leaves_the_old_pages_to_other_engines(start_rank, model, reset):
    rank = start_rank()
    rank.back_up(PROMPT)
    if reset == "clear":
        assert rank.tree.clear_storage_backend()
    else:  # As SGLang records an update of the weights.
        get_context().override("update", **{reset: str(model)})
    rank.salts["kv"] = "new weights"
    assert rank.fetch(PROMPT) == 0
    assert rank.back_up(prompt(5)) == 5
    assert rank.fetch(prompt(5)) == 5
    assert start_rank().fetch(prompt(5)) == 3


def test_after_a_clear_the_ranks_of_one_run_share_and_other_runs_do_not(start_rank):
    first, second = new_run_id(), new_run_id()

    def cleared(run, rank):
        rank = start_rank(kind="mla", tp_size=2, rank=rank, run=run)
        assert rank.tree.clear_storage_backend()
        return rank

    cleared(first, 0).back_up(PROMPT)
    assert cleared(first, 1).fetch(PROMPT) == 3
    assert cleared(second, 1).fetch(PROMPT) == 0


def test_attaching_at_run_time_needs_weights_id_and_undoes_no_clear(start_rank, daemon):
    rank = start_rank(hicache_storage_backend=None)
    attachment = rank.tree._storage_attachment
    settings = BACKEND | {"address": daemon.address, "lookup_timeout_seconds": 20}
    attached, message = attachment.attach("dynamic", json.dumps(settings))
    assert not attached
    assert "set weights_id" in message

    settings = json.dumps(settings | {"weights_id": "1", "prefetch_threshold": 1})
    assert attachment.attach("dynamic", settings)[0]
    rank.back_up(PROMPT)
    assert rank.fetch(PROMPT) == 3
    assert rank.tree.clear_storage_backend()
    assert attachment.detach()[0]
    assert attachment.attach("dynamic", settings)[0]
    assert rank.fetch(PROMPT) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"adress": "x"}}, "did you mean address"),
        ({"settings": {"timeout_seconds": 0}}, "positive number of seconds"),
        ({"settings": {"interface_v1": 0}}, "needs interface_v1"),
        ({"load_format": "dummy"}, "--load-format dummy loads; set weights_id"),
        ({"kind": "dsa", "hicache_mem_layout": "layer_first"}, "--hicache-mem-layout page_first"),
    ],
    ids=str,
)
def test_start_up_fails_with_the_remedy(start_rank, options, message):
    with pytest.raises(ValueError, match=message):
        start_rank(**options)


def test_a_tcp_address_is_refused(start_rank, start_daemon):
    with pytest.raises(ValueError, match="unix://PATH"):
        start_rank({"address": start_daemon(tcp=True).tcp_address})


def test_a_folder_without_weights_needs_weights_id(start_rank, model):
    (model / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="set weights_id"):
        start_rank()


def test_context_parallelism_is_refused(start_rank):
    config = dataclasses.replace(start_rank().controller.storage_config, attn_cp_size=2)
    with pytest.raises(ValueError, match="context parallelism"):
        StorageBackendFactory.create_backend("dynamic", config, None)
