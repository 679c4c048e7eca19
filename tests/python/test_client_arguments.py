"""A wrong argument raises InvalidArgument with its cause, and the client goes on."""

import concurrent.futures
import os
import types

import pytest
from chunks import CHUNK_BYTES, chunk, open_cache, stored
from daemon import Daemon

import kvloft
from kvloft import _address

TWO_GROUPS = [kvloft.Group(4096), kvloft.Group(4096, window_chunks=1)]


@pytest.fixture(scope="module")
def given():
    with Daemon() as daemon, kvloft.connect(daemon.address, timeout=20) as client:
        cache = open_cache(client)
        keys = stored(cache, 2)
        hybrid = client.open("hybrid", groups=TWO_GROUPS)
        closed, released = cache.host_buffer(1), cache.lookup(keys)
        closed.close()
        released.release()
        yield types.SimpleNamespace(
            client=client,
            cache=cache,
            keys=keys,
            buffer=cache.host_buffer(4),
            hit=cache.lookup(keys, lease_seconds=600),
            hybrid=hybrid,
            hybrid_buffer=hybrid.host_buffer(4),
            closed=closed,
            released=released,
        )


def too_large_a_layout(g):
    piece = kvloft.Piece(block_stride_bytes=CHUNK_BYTES, size_bytes=CHUNK_BYTES)
    layout = kvloft.Layout(block_count=2, pieces=[piece])
    g.cache.register([kvloft.SharedMemory(CHUNK_BYTES)], layout)


CASES = {
    "key 1 has 15 bytes": lambda g: g.cache.lookup([g.keys[0], bytes(15), bytes(17)]),
    "key 0 must be bytes-like": lambda g: g.cache.get(["0123456789abcdef"]),
    "keys must be a list": lambda g: g.cache.get(g.keys[0]),
    "at most 131072 keys": lambda g: g.cache.lookup(g.keys * 70_000),
    "token ids must be integers": lambda g: g.cache.keys([1, -1]),
    "slot must be from 0 to 3, not 4": lambda g: g.cache.store(g.keys, g.buffer, [0, 4]),
    "slot must be from 0 to 3, not -1": lambda g: g.hit.load(g.buffer, [-1]),
    "slot must be from -4 to 3": lambda g: g.buffer[4],
    "slot must be an integer": lambda g: g.cache.store(g.keys, g.buffer, [0.5]),
    "slot 2 more than once": lambda g: g.hit.load(g.buffer, [2, 2]),
    "more slots than keys": lambda g: g.cache.store(g.keys, g.buffer, [0, 1], start=1),
    "more chunks than keys": lambda g: g.cache.put(g.keys, [bytes(CHUNK_BYTES)] * 3),
    "the hit has 2": lambda g: g.hit.load(g.buffer, [0, 1, 2]),
    "only 2 keys": lambda g: g.cache.lookup(g.keys, start=3),
    "chunk 1 has 3 bytes": lambda g: g.cache.put(g.keys, [bytes(CHUNK_BYTES), b"abc"]),
    "chunk_bytes must be from 4096": lambda g: g.client.open("m", chunk_bytes=0),
    "chunk_tokens must be from 1": lambda g: g.client.open("m", 4096, chunk_tokens=0),
    "either chunk_bytes or": lambda g: g.client.open("m"),
    "fingerprint field x": lambda g: g.client.open("m", 4096, fingerprint={"x": object()}),
    "number of slots": lambda g: g.cache.host_buffer(0),
    "another cache": lambda g: g.cache.store(g.keys, g.hybrid_buffer, [0]),
    "from host_buffer or register": lambda g: g.cache.store(g.keys, bytearray(8), [0]),
    "buffer is closed": lambda g: g.hit.load(g.closed, [0]),
    "hit was released": lambda g: g.released.load(g.buffer, [0]),
    "needs a store_id": lambda g: g.cache.store(g.keys, g.buffer, [0], slices=2),
    "query method": lambda g: g.cache.store(g.keys, g.buffer, [0], event="soon"),
    "as many chunks": lambda g: g.hybrid.store(g.keys, g.hybrid_buffer, [[0, 1], [0]]),
    "one group without a window": lambda g: g.hybrid.get(g.keys),
    "private host memory": lambda g: g.cache.register(
        [memoryview(bytearray(64)).cast("B", (2, 32))]
    ),
    "region": too_large_a_layout,
    "timeout must be a positive": lambda g: kvloft.connect(g.client.address, timeout=0),
    "not an address": lambda g: kvloft.connect("/run/kvloft.sock"),
    "names no socket file": lambda g: kvloft.connect("unix://"),
    "too long": lambda g: kvloft.connect("unix:///" + "a" * 200),
}


@pytest.mark.parametrize("cause", CASES)
def test_a_wrong_argument_names_its_cause(given, cause):
    with pytest.raises(kvloft.InvalidArgument, match=cause):
        CASES[cause](given)
    assert given.cache.get(given.keys) == [chunk(key) for key in given.keys]


def test_the_environment_names_the_default_address(given, monkeypatch):
    monkeypatch.setenv("KVLOFT_ADDRESS", given.client.address)
    with kvloft.connect() as client:
        assert open_cache(client).lookup(given.keys).count == 2


def test_an_absolute_address_needs_no_working_directory(given, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with kvloft.connect(given.client.address) as client:
        assert open_cache(client).lookup(given.keys).count == 2


def test_a_pipe_is_no_token_file(given, tmp_path):
    """It is read again as calls start, on the engine's thread, where a pipe would block."""
    os.mkfifo(pipe := tmp_path / "token")
    with open(pipe, "r+b", buffering=0) as writer, concurrent.futures.ThreadPoolExecutor() as pool:
        connecting = pool.submit(kvloft.connect, given.client.address, token_file=pipe)
        try:
            with pytest.raises(kvloft.InvalidArgument, match="not a regular file"):
                connecting.result(timeout=10)
        finally:
            writer.close()


def test_the_default_socket_is_not_used_in_another_user_s_folder(monkeypatch, tmp_path_factory):
    root, stranger = tmp_path_factory.mktemp("a"), os.geteuid() + 1
    (root / str(stranger)).mkdir()
    monkeypatch.delenv("KVLOFT_ADDRESS", raising=False)
    monkeypatch.setattr(_address, "_SYSTEM_FOLDER", f"{root}/absent")
    monkeypatch.setattr(_address, "_USER_FOLDER", f"{root}/{{uid}}")
    monkeypatch.setattr(os, "geteuid", lambda: stranger)
    with pytest.raises(kvloft.PermissionDenied, match=f"{root}/{stranger} belongs to user"):
        kvloft.connect()
