"""Put and Get as any gRPC client may use them."""

import json
import threading

import grpc
import oracle
import pytest
import wire
from daemon import wait_until
from engines import Reader, Remote
from oracle import MIB, chain
from wire import CHUNK_BYTES

from kvloft.v1 import kvloft_pb2 as pb

INVALID = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture
def raw(daemon):
    with wire.Wire(daemon.address) as raw:
        yield raw


@pytest.fixture
def cache(client):
    return client.open("model", CHUNK_BYTES)


def put_messages(raw, keys, data, message_bytes=MIB, start=0):
    parts = [data[at : at + message_bytes] for at in range(0, len(data), message_bytes)] or [b""]
    first = pb.PutRequest(namespace_id=raw.open(), keys=b"".join(keys), start=start, data=parts[0])
    return [first, *(pb.PutRequest(data=part) for part in parts[1:])]


def joined(cache, keys):
    return b"".join(oracle.content(cache, key) for key in keys)


@pytest.mark.parametrize("message_bytes", [9973, CHUNK_BYTES, 3 * MIB + 1, 16 * MIB])
def test_data_may_be_cut_into_messages_anywhere(raw, cache, message_bytes):
    keys = chain("prompt", 150)
    messages = put_messages(raw, keys, joined(cache, keys[10:140]), message_bytes, start=10)
    assert raw.call("Put", iter(messages)).count == 130

    request = pb.GetRequest(namespace_id=raw.open(), keys=b"".join(keys), start=10)
    parts = [message.data for message in raw.call("Get", request)]
    assert max(map(len, parts)) <= MIB
    exact = b"".join(parts) == joined(cache, keys[10:140])
    assert exact


@pytest.mark.parametrize(
    ("size_bytes", "cause"),
    [
        (3 * CHUNK_BYTES - 1, "ends inside a chunk"),
        (1, "ends inside a chunk"),
        (4 * CHUNK_BYTES + 1, "runs past the keys"),
        (5 * CHUNK_BYTES, "runs past the keys"),
    ],
)
def test_a_put_of_the_wrong_length_is_refused_and_stores_nothing(daemon, raw, size_bytes, cause):
    messages = put_messages(raw, chain("prompt", 4), bytes(size_bytes), CHUNK_BYTES)
    with wire.refused(INVALID, cause):
        raw.call("Put", iter(messages))
    assert oracle.wait_until_idle(daemon)["tiers"][0]["chunks"] == 0


def test_a_put_names_one_chain_in_its_first_message(raw):
    keys = chain("prompt", 4)
    with wire.refused(INVALID, "no message"):
        raw.call("Put", iter([]))
    with wire.refused(INVALID, "start is 5"):
        raw.call("Put", iter(put_messages(raw, keys, b"", start=5)))
    with wire.refused(INVALID, "only the first message"):
        raw.call("Put", iter(put_messages(raw, keys, b"") + put_messages(raw, keys[1:], b"")))


def test_a_namespace_with_a_window_has_no_inline_transfers(raw):
    namespace_id = raw.open(window_chunks=2)
    with wire.refused(INVALID, "group"):
        raw.call("Put", iter([pb.PutRequest(namespace_id=namespace_id)]))
    with wire.refused(INVALID, "group"):
        list(raw.call("Get", pb.GetRequest(namespace_id=namespace_id)))


def test_a_put_that_falls_short_says_why_and_is_still_checked_to_its_end(start_daemon):
    daemon = start_daemon(memory="6MiB")
    keys = chain("long", 320)
    with wire.Wire(daemon.address) as raw:
        response = raw.call("Put", iter(put_messages(raw, keys, bytes(320 * CHUNK_BYTES))))
        assert (response.count, bool(response.reason)) == (96, True)
        with wire.refused(INVALID, "ends inside a chunk"):
            raw.call("Put", iter(put_messages(raw, keys, bytes(320 * CHUNK_BYTES - 1))))
    assert oracle.wait_until_idle(daemon)["tiers"][0]["chunks"] == 96


@pytest.mark.parametrize("ending", ["cancel", "kill"])
def test_a_get_that_is_not_read_to_its_end_releases_its_lease(daemon, raw, cache, ending):
    keys = chain("long", 900)
    assert oracle.store(cache, keys) == 900
    with Remote(Reader, daemon.address) as reader:
        assert reader.call("start_get", raw.open(), keys) > 0
        assert daemon.status()["leases"] == 1
        reader.call("cancel") if ending == "cancel" else reader.kill()
        assert oracle.wait_until_idle(daemon)["hit_tokens"] < 900 * oracle.CHUNK_TOKENS


def test_streams_beyond_the_thread_limit_are_refused_and_engines_are_served(daemon, raw, cache):
    keys = chain("prompt", 4)
    first = put_messages(raw, keys, b"")[0]
    finish = threading.Event()

    def stalled():
        yield first
        finish.wait()

    try:
        puts = [raw.stubs["Put"].future(stalled(), timeout=60) for _ in range(280)]
        wait_until(lambda: any(put.done() for put in puts), "a refusal")
        assert oracle.store(cache, keys) == 4
        assert oracle.load(cache, keys) == 4
        assert json.loads(raw.call("Status", pb.StatusRequest()).json)["attachments"] == 1
    finally:
        finish.set()
    assert {put.code() for put in puts} == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert oracle.get(cache, keys) == 4
