"""A ZMQ subscriber rebuilds what is cached from the event stream of a real `vllm serve` alone."""

import itertools
import json
import random

import msgspec
import pytest
import zmq
from daemon import wait_until
from kv_router import Router, held_prefixes
from vllm.distributed.kv_events import KVEventBatch
from vllm_server import BLOCK_TOKENS, VllmServer

CHUNK_TOKENS = 64  # The default for this model: two blocks, and 2.8 MiB.
POOL_CHUNKS, DISK_CHUNKS = 4, 10
TOPIC = "kv@pod@model"


class Subscriber:
    def __init__(self, socket):
        self.router = Router()
        self._socket = socket
        self._numbers = itertools.count()

    def read(self):
        while self._socket.poll(0):
            topic, number, payload = self._socket.recv_multipart()
            assert (topic.decode(), int.from_bytes(number, "big")) == (TOPIC, next(self._numbers))
            self.router.hear(msgspec.msgpack.decode(payload, type=KVEventBatch).events)
        return {medium: self.router.prefixes(medium) for medium in ("CPU", "STORAGE")}


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--policy", "lru", memory="12MiB", disk="30MiB")


@pytest.fixture
def subscriber(daemon):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(TOPIC)
        socket.connect(f"ipc://{daemon.folder}/events")
        yield Subscriber(socket)


def test_a_subscriber_knows_what_each_medium_holds(daemon, client, subscriber):
    rng = random.Random(0)
    prompts = [rng.choices(range(1000, 9000), k=2 * CHUNK_TOKENS + 9) for _ in range(7)]

    def agree():
        """Waits until the subscriber has what the daemon has, and returns how many chunks."""

        def agreed():
            status = client.status()
            if status["transfers_in_flight"] or status["leases"]:
                return None
            client.drain()
            held = held_prefixes(client, prompts, CHUNK_TOKENS, BLOCK_TOKENS)
            return subscriber.read() == held and held

        held = wait_until(agreed, "the subscriber to agree with the daemon", timeout_s=60)
        return [len(prefixes) * BLOCK_TOKENS // CHUNK_TOKENS for prefixes in held.values()]

    def hits(tokens):
        server.forget()
        return server.ask(tokens).cached_tokens == 2 * CHUNK_TOKENS

    settings = {"address": daemon.address, "lookup_timeout_seconds": 3}
    server = VllmServer(daemon, kv_connector_extra_config=settings)
    events = {"endpoint": f"ipc://{daemon.folder}/events", "topic": TOPIC}
    server.command += ["--kv-events-config", json.dumps(events | {"enable_kv_cache_events": True})]
    with server:
        for count, tokens in enumerate(prompts, start=1):
            server.ask(tokens)
            assert agree() == [min(2 * count, POOL_CHUNKS), min(2 * count, DISK_CHUNKS)]
        last = tuple(prompts[-1][: 2 * CHUNK_TOKENS])
        assert all(last in subscriber.router.prefixes(each) for each in ("GPU", "CPU", "STORAGE"))

        # The reset clears every medium of the subscriber, and the hit promotes.
        promoted = tuple(prompts[3][:CHUNK_TOKENS])
        assert promoted not in subscriber.router.prefixes("CPU")
        assert hits(prompts[3])
        assert agree() == [POOL_CHUNKS, DISK_CHUNKS]
        assert promoted in subscriber.router.prefixes("CPU")
        assert last not in subscriber.router.prefixes("GPU")

        daemon.kill()
        short = prompts[0][:BLOCK_TOKENS]  # An idle engine publishes nothing.
        wait_until(
            lambda: server.ask(short) and not any(subscriber.read().values()), "the removals", 60
        )
        daemon.wipe_pool()
        daemon.start()
        wait_until(lambda: hits(prompts[4]), "a hit", timeout_s=120)
        assert agree() == [2, DISK_CHUNKS]
