"""Prefill and decode on two real engines, each with kvloft beside the real NixlConnector."""

import functools
import os

import pytest
from daemon import free_port
from forked_engine import SETTINGS, ForkedEngine
from tiny_models import random_tokens, write_tiny_model
from vllm.config import KVTransferConfig

CHUNK_TOKENS = 64
PROMPT = random_tokens(0, 8 * CHUNK_TOKENS + 9)


def use_loopback(port):
    os.environ.update(
        UCX_TLS="tcp,self",
        UCX_NET_DEVICES="lo",
        VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
        VLLM_NIXL_SIDE_CHANNEL_PORT=str(port),
    )


def start(model, role, daemon=None, first="nixl"):
    config = nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    if daemon is not None:
        settings = SETTINGS | {"address": daemon.address, "chunk_tokens": CHUNK_TOKENS}
        ours = {"kv_connector": "KvloftConnector", "kv_connector_module_path": "kvloft.vllm"}
        ours |= {"kv_role": "kv_both", "kv_connector_extra_config": settings}
        children = [nixl, ours] if first == "nixl" else [ours, nixl]
        config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        config["kv_connector_extra_config"] = {"connectors": children}
    prepare = functools.partial(use_loopback, free_port())
    return ForkedEngine(model, None, prepare=prepare, kv_transfer_config=KVTransferConfig(**config))


def serve(prefiller, decoder):
    """Returns how many tokens the prefiller computed, and the decoder's logprobs."""
    _, transfer, prefilled = prefiller.hand_over(PROMPT, {"do_remote_decode": True}, 1)
    answer, _, decoded = decoder.hand_over(PROMPT, transfer, 4)
    assert decoded == 4
    for engine in prefiller, decoder:
        engine.ask([0])  # Which steps until the blocks are free.
    decoder.forget()
    return prefilled, answer.logprobs


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "gqa")


@pytest.fixture(scope="module")
def without_kvloft(model):
    """A miss, and then a hit in the prefiller's own cache."""
    with start(model, "kv_producer") as prefiller, start(model, "kv_consumer") as decoder:
        return serve(prefiller, decoder), serve(prefiller, decoder)


@pytest.mark.parametrize("first", ["nixl", "kvloft"])
def test_logprobs_are_exact_and_what_nixl_delivers_is_no_miss(
    start_daemon, model, without_kvloft, first
):
    miss, hit = without_kvloft
    prefill_node, decode_node = start_daemon(), start_daemon()
    with (
        start(model, "kv_producer", prefill_node, first) as prefiller,
        start(model, "kv_consumer", decode_node, first) as decoder,
    ):
        assert serve(prefiller, decoder) == miss
        prefiller.forget()
        assert serve(prefiller, decoder) == hit
        assert prefill_node.status()["hit_tokens"] == 8 * CHUNK_TOKENS

        status = decode_node.status()
        assert (status["lookup_tokens"], sum(status["missed_tokens"].values())) == (0, 0)
        # The decoder has stored what NIXL gave it, and serves that without a prefiller.
        assert decoder.ask(PROMPT).cached_tokens == 8 * CHUNK_TOKENS
