"""What must hit, and what only looks the same."""

import dataclasses
import threading
from types import SimpleNamespace

import pytest
import torch
from daemon import wait_until
from scheduled_engine import CHUNK_TOKENS, HIT_TOKENS, Image, media_item, new_prompt
from simulated_models import MODELS
from vllm.config import ECTransferConfig
from vllm.lora.request import LoRARequest

from kvloft.vllm import _media


def write_adapter(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 16}')
    (folder / "adapter_model.safetensors").write_text(weights)
    return str(folder)


def store_with(engine, prompt, **options):
    """Returns once such a request hits: an adapter may take a while to be identified."""
    assert engine.loaded(prompt, **options) == 0
    for _ in range(100):
        if engine.loaded(prompt, **options) == HIT_TOKENS:
            return
    raise AssertionError("the request never hit")


def test_a_cache_salt_hits_only_itself(start_engine):
    engine, prompt = start_engine(), new_prompt()
    for salt in ("a", None, "b"):
        store_with(engine, prompt, salt=salt)


def test_an_adapter_hits_only_itself(start_engine, tmp_path):
    engine, prompt = start_engine(enable_lora=True), new_prompt()
    store_with(engine, prompt, lora=LoRARequest("a", 1, write_adapter(tmp_path / "a", "one")))
    store_with(engine, prompt)
    store_with(engine, prompt, lora=LoRARequest("b", 2, write_adapter(tmp_path / "b", "two")))


@pytest.mark.parametrize("reloaded", [{"lora_int_id": 2}, {"lora_int_id": 1, "load_inplace": True}])
def test_other_weights_under_an_adapter_s_name_and_path_miss(start_engine, tmp_path, reloaded):
    engine, prompt = start_engine(enable_lora=True), new_prompt()
    store_with(engine, prompt, lora=LoRARequest("a", 1, write_adapter(tmp_path / "a", "one")))
    path = write_adapter(tmp_path / "a", "two")
    assert engine.loaded(prompt, lora=LoRARequest("a", lora_path=path, **reloaded)) == 0


def test_an_adapter_hits_under_another_name_in_another_engine(start_engine, tmp_path):
    adapter, copy = write_adapter(tmp_path / "a", "one"), write_adapter(tmp_path / "b", "one")
    first, second, prompt = (
        start_engine(enable_lora=True),
        start_engine(enable_lora=True),
        new_prompt(),
    )
    store_with(first, prompt, lora=LoRARequest("a", 1, adapter))
    same = LoRARequest("b", 7, copy)
    store_with(second, new_prompt(), lora=same)
    assert second.loaded(prompt, lora=same) == HIT_TOKENS


@pytest.mark.parametrize("other", [[("dog", 140, 100)], [("cat", 141, 100)], []], ids=str)
def test_another_image_hits_only_the_text_before_it(start_engine, other):
    engine, prompt = start_engine(), new_prompt()
    store_with(engine, prompt, images=[("cat", 140, 100)])
    assert 2 * CHUNK_TOKENS <= engine.loaded(prompt, images=other) <= 3 * CHUNK_TOKENS


CAT, DOG = (Image(content, 140, 100, uuid="photo") for content in ("cat", "dog"))


def test_another_image_under_the_same_uuid_misses_on_another_engine(start_engine):
    prompt = new_prompt()
    store_with(start_engine(), prompt, images=[CAT])
    assert start_engine().loaded(prompt, images=[DOG]) == 2 * CHUNK_TOKENS
    assert start_engine().loaded(prompt, images=[CAT]) == HIT_TOKENS


def test_a_uuid_that_names_two_images_on_one_engine_bypasses_the_cache_there(start_engine):
    """vLLM's own caches go by the uuid, so they may give the second image the first one's KV."""
    engine, prompt = start_engine(), new_prompt()
    store_with(engine, new_prompt(), images=[CAT])
    engine.ask(prompt, images=[DOG])
    assert start_engine().loaded(prompt, images=[DOG]) == 0


def test_nothing_is_stored_while_another_image_under_the_uuid_is_being_hashed(
    start_engine, monkeypatch
):
    engine, prompt = start_engine(settings={"restore": "never"}), new_prompt()
    resume = threading.Event()
    content_digest, digests = _media._content_digest, []

    def second_is_slow(item):
        if digests:
            resume.wait(60)
        digests.append(content_digest(item))
        return digests[-1]

    monkeypatch.setattr(_media, "_content_digest", second_is_slow)
    try:
        cat = engine.add(prompt, images=[CAT])
        wait_until(lambda: digests, "the first image to be hashed")
        engine.finish(cat, engine.add(new_prompt(), images=[DOG]))
    finally:
        resume.set()
    engine.settle()
    assert start_engine().loaded(prompt, images=[CAT]) == 0


def test_an_image_from_the_processor_s_cache_is_hashed_once(start_engine, monkeypatch):
    cached, hashed, content_digest = CAT.data(), [], _media._content_digest
    monkeypatch.setattr(Image, "data", lambda _: cached)
    monkeypatch.setattr(
        _media, "_content_digest", lambda item: hashed.append(item) or content_digest(item)
    )
    store_with(start_engine(), new_prompt(), images=[CAT])
    assert len(hashed) == 1


@pytest.mark.parametrize(
    "data", [None, {"address": 4096, "monotonic_id": 1}], ids=["absent", "in shared memory"]
)
def test_an_image_whose_content_the_scheduler_cannot_see_bypasses_the_cache(
    start_engine, monkeypatch, data
):
    monkeypatch.setattr(Image, "data", lambda _: data and media_item(**data))
    prompt = new_prompt()
    start_engine().ask(prompt, images=[CAT])
    assert start_engine().loaded(prompt, images=[DOG]) == 0


def test_a_media_item_s_digest_follows_its_values_and_not_their_strides():
    def digest(value):
        return _media._content_digest(media_item(pixel_values=value))

    pixels = torch.arange(6.0).view(2, 3)
    for view in pixels.t(), pixels[1:, 1], pixels[1, 1], pixels[:0]:
        assert digest(view) == digest(torch.tensor(view.tolist()).view(view.shape))
    others = [pixels, pixels + 1, pixels.view(3, 2), pixels.view(torch.int32), list(pixels)]
    assert len(set(map(digest, others))) == len(others)


def test_an_engine_that_fetches_the_encoder_s_output_by_uuid_trusts_no_image():
    request = SimpleNamespace(mm_features=[CAT.feature()])
    for role, is_keyed in ("ec_producer", True), ("ec_consumer", False):
        transfer = ECTransferConfig(ec_connector="ECExampleConnector", ec_role=role)
        digests = _media.MediaDigests(SimpleNamespace(ec_transfer_config=transfer), 1)
        media = digests.identify(request)
        wait_until(lambda media=media: media.is_hashed)
        assert (media.digests() is not None) == is_keyed
        digests.close()


def test_prompt_logprobs_get_no_hit_and_no_lookup(start_engine, client):
    engine, prompt = start_engine(), new_prompt()
    engine.ask(prompt)
    before = client.status()["lookup_tokens"]
    assert engine.loaded(prompt, prompt_logprobs=1) == 0
    assert client.status()["lookup_tokens"] == before
    assert engine.loaded(prompt) == HIT_TOKENS


def changed(**changes):
    return {"model": dataclasses.replace(MODELS["grouped"], **changes)}


@pytest.mark.parametrize(
    "other",
    [
        changed(weights="second"),
        changed(config={"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        {
            "hf_overrides": {
                "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
            }
        },
        {"dtype": "float16"},
        {"kv_cache_dtype": "fp8"},
        {"settings": {"namespace": "other"}},
    ],
    ids=["weights", "rope", "rope override", "dtype", "kv dtype", "namespace"],
)
def test_another_model_at_the_same_path_misses(start_engine, tmp_path, other):
    prompt = new_prompt()
    start_engine(folder=tmp_path / "model").ask(prompt)
    assert start_engine(folder=tmp_path / "model").loaded(prompt) == HIT_TOKENS
    store_with(start_engine(folder=tmp_path / "model", **other), prompt)


def test_two_kinds_of_fp8_do_not_mix(start_engine):
    prompt = new_prompt()
    store_with(start_engine(kv_cache_dtype="fp8_e4m3"), prompt)
    store_with(start_engine(kv_cache_dtype="fp8_e5m2"), prompt)


def test_another_drafter_misses(start_engine):
    prompt = new_prompt()
    store_with(start_engine("eagle"), prompt)
    store_with(start_engine(dataclasses.replace(MODELS["eagle"], draft_weights="second")), prompt)


@pytest.mark.parametrize("model", ["grouped", "sliding", "state"])
def test_replicas_agree_on_keys_whatever_their_path_size_and_hash(start_engine, model):
    defaults = {"chunk_tokens": None}
    first = start_engine(model, settings=defaults)
    second = start_engine(
        model,
        settings=defaults,
        num_gpu_blocks_override=300,
        max_model_len=900,
        max_num_batched_tokens=128,
        prefix_caching_hash_algo="sha256_cbor",
        seed=7,
    )
    prompt = new_prompt()
    first.ask(prompt)
    assert second.loaded(prompt) == HIT_TOKENS


def test_a_request_whose_positions_are_shifted_is_kept_from_all_others(start_engine):
    engine, prompt = start_engine(), new_prompt()
    shifted = {"transfer": {"mrope_position_delta": 1000}}
    engine.ask(prompt, **shifted)
    assert engine.ask(prompt) == 0
    assert engine.loaded(prompt, **shifted) == 0
