"""Purges, the TTL and quotas, through the daemon's commands and the client."""

import queue
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
from daemon import wait_until
from wire import TIMEOUT_S, Wire

import kvloft
from kvloft.v1 import kvloft_pb2 as pb
from tenants import OWN_USER_AS_ADMIN

CHUNK_BYTES = 60_000  # Not whole pages.
MARKER = b"<the secret prompt>"
KEYS = oracle.chain("prompt", 8)


def marked(size_bytes=CHUNK_BYTES):
    return (MARKER * (size_bytes // len(MARKER) + 1))[:size_bytes]


def open_model(client, name, chunk_bytes=CHUNK_BYTES, **options):
    return client.open(name, chunk_bytes=chunk_bytes, chunk_tokens=oracle.CHUNK_TOKENS, **options)


def put_secret(client, keys=KEYS, **options):
    cache = open_model(client, "secret", **options)
    assert cache.put(keys, [marked()] * len(keys)) == len(keys)
    client.drain()
    return cache


def files(daemon):
    folders = {daemon.folder, daemon.memory_path}
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}


def files_with_marker(daemon):
    return [path for path in files(daemon) if MARKER in path.read_bytes()]


def purge(daemon, *arguments):
    result = daemon.run("purge", *arguments)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("scope", [["--namespace", "secret"], ["--tenant", "default"], ["--all"]])
def test_after_a_purge_a_marker_is_in_no_file_of_any_tier(start_daemon, scope):
    daemon = start_daemon(memory="2MiB", disk="3MiB")
    drives = f"path={daemon.folder}/one,path={daemon.folder}/two"
    daemon.flags += ["--tier", f"type=disk,{drives},size=6MiB,admit=all"]
    daemon.restart()
    with kvloft.connect(daemon.address, timeout=TIMEOUT_S) as client:
        for number in range(16):  # More than any tier holds, and of two fingerprints.
            keys = oracle.chain(number, 8)
            secret = put_secret(client, keys, fingerprint={"weights": str(number % 2)})
        other = open_model(client, "other", chunk_bytes=4097)
        oracle.store_on_every_tier(client, other, KEYS)
        assert all(tier["evicted_chunks"] for tier in daemon.status()["tiers"])
        assert len(files_with_marker(daemon)) == 4

        purge(daemon, *scope)
        assert files_with_marker(daemon) == []
        for _ in range(2):
            assert secret.get(keys) == []
            assert oracle.get(other, KEYS) == (8 if scope[0] == "--namespace" else 0)
            oracle.reboot(daemon)
        assert oracle.put(secret, keys) == oracle.get(secret, keys) == 8


def test_a_name_that_no_client_has_opened_since_the_restart_can_be_purged(start_daemon):
    daemon = start_daemon(memory="4MiB", disk="4MiB")
    with kvloft.connect(daemon.address, timeout=TIMEOUT_S) as client:
        put_secret(client)
    daemon.restart()
    assert daemon.status()["namespaces"] == []
    purge(daemon, "--namespace", "secret")
    daemon.kill()
    assert files_with_marker(daemon) == []
    ours = [path for path in files(daemon) if path.name.startswith("kvloft.")]
    assert sum(path.name == "kvloft.purges" for path in ours) == 2
    for path in [*ours, daemon.disk_path]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o007 == 0, path


def test_a_purge_ends_a_put_that_is_still_sending(daemon):
    chunk = marked(4 * oracle.MIB)
    messages = queue.SimpleQueue()

    def send(chunks):
        for at in range(0, chunks * len(chunk), oracle.MIB):
            messages.put(pb.PutRequest(data=chunk[at % len(chunk) :][: oracle.MIB]))

    with Wire(daemon.address) as wire:
        namespace = wire.open("secret", len(chunk))
        messages.put(pb.PutRequest(namespace_id=namespace, keys=b"".join(KEYS[:3])))
        put = wire.stubs["Put"].future(iter(messages.get, None), timeout=TIMEOUT_S)
        send(2)
        wait_until(lambda: daemon.tier("memory")["chunks"] == 1, "the first chunk")
        purge(daemon, "--all")
        send(1)
        messages.put(None)
        assert put.result().reason == "purged"
    assert files_with_marker(daemon) == []


def test_purges_among_stores_and_loads_leave_no_wrong_byte_and_cost_others_nothing(start_daemon):
    daemon = start_daemon(memory="8MiB", disk="16MiB")
    stop = threading.Event()
    rounds = []

    def work(cache):
        while not stop.is_set():
            keys = oracle.chain(len(rounds) % 30, 8)
            oracle.store(cache, keys)
            rounds.append(oracle.load(cache, oracle.chain((len(rounds) + 10) % 30, 8)))

    with kvloft.connect(daemon.address, timeout=TIMEOUT_S) as client:
        busy = open_model(client, "busy")
        with ThreadPoolExecutor(1) as pool:
            worker = pool.submit(work, busy)
            try:
                for number in range(10):
                    secret = put_secret(client)
                    client.purge(namespace="secret")
                    assert files_with_marker(daemon) == []
                    assert secret.get(KEYS) == []
                    if number % 5 == 0:
                        client.purge(namespace="busy")
                wait_until(lambda: worker.done() or 8 in rounds, "a whole hit")
            finally:
                stop.set()
            worker.result()
    assert not any(tier["checksum_failures"] for tier in oracle.wait_until_idle(daemon)["tiers"])


def test_a_tier_that_cannot_take_the_purge_is_named(start_daemon):
    daemon = start_daemon(memory="4MiB", disk="4MiB")
    (daemon.disk_path / "kvloft.purges.new").mkdir()
    result = daemon.run("purge", "--all")
    assert (result.returncode, "tier disk: cannot create" in result.stderr) == (1, True), result
    assert [tier["purge_pending"] for tier in daemon.status()["tiers"]] == [False, True]
    (daemon.disk_path / "kvloft.purges.new").rmdir()
    purge(daemon, "--all")
    assert daemon.metrics()['kvloft_tier_purge_pending{tier="disk"}'] == 0


def test_a_purge_must_say_what_it_is_for(daemon, client):
    secret = put_secret(client)
    for arguments in ([], ["--all", "--tenant", "a"], ["--namespace", ""], ["--tenant", "--all"]):
        assert daemon.run("purge", *arguments).returncode == 2, arguments
    for options in (
        {},
        {"all": True, "tenant": "a"},
        {"namespace": "", "tenant": "default"},
    ):
        with pytest.raises(kvloft.InvalidArgument):
            client.purge(**options)
    assert len(secret.get(KEYS)) == 8


@pytest.fixture
def tenants(start_daemon, tmp_path):
    """A daemon, and a client each of Alice, who has a quota, and of Bob."""
    flags = list(OWN_USER_AS_ADMIN)
    for name, keys in (("alice", ",quota=25%,quota=memory:1MiB"), ("bob", "")):
        (tmp_path / name).write_text(name * 16)
        (tmp_path / name).chmod(0o600)
        flags += ["--tenant", f"name={name},token-file={tmp_path / name}{keys}"]
    daemon = start_daemon(*flags, memory="2MiB", disk="8MiB")
    with (
        kvloft.connect(daemon.address, timeout=TIMEOUT_S, token_file=tmp_path / "alice") as alice,
        kvloft.connect(daemon.address, timeout=TIMEOUT_S, token_file=tmp_path / "bob") as bob,
    ):
        yield daemon, alice, bob


def test_a_tenant_purges_only_its_own_chunks(tenants):
    daemon, alice, bob = tenants
    hers, his = put_secret(alice), put_secret(bob)
    for options in ({"all": True}, {"tenant": "bob"}, {"tenant": "bob", "namespace": "x"}):
        with pytest.raises(kvloft.PermissionDenied):
            alice.purge(**options)
    alice.purge(namespace="secret")
    assert (len(hers.get(KEYS)), len(his.get(KEYS))) == (0, 8)
    purge(daemon, "--tenant", "bob")
    assert his.get(KEYS) == []


def test_a_tenant_stays_within_its_quota_of_each_tier(tenants):
    daemon, alice, bob = tenants
    his = put_secret(bob)
    flood = open_model(alice, "flood", chunk_bytes=64 * oracle.KIB)
    for number in range(40):
        oracle.store_on_every_tier(alice, flood, oracle.chain(number, 4))
    assert len(his.get(KEYS)) == 8
    assert daemon.tier("memory")["hit_tokens"] == 8 * oracle.CHUNK_TOKENS
    for tier, size_bytes in zip(alice.status()["tiers"], [oracle.MIB, 2 * oracle.MIB], strict=True):
        assert tier["tenants"] == [
            {"name": "alice", "used_bytes": size_bytes, "quota_bytes": size_bytes}
        ]
    assert daemon.metrics()['kvloft_tenant_used_bytes{tier="disk",tenant="bob"}'] == 8 * 61440


def test_the_ttl_erases_chunks_unasked_and_after_a_restart(start_daemon):
    daemon = start_daemon(memory="4MiB", disk="4MiB")
    with kvloft.connect(daemon.address, timeout=TIMEOUT_S) as client:
        secret = put_secret(client)
        assert len(files_with_marker(daemon)) == 2
        daemon.flags += ["--ttl", "2s"]
        daemon.restart()
        wait_until(lambda: not files_with_marker(daemon), "the chunks to be erased")
        assert [tier["expired_chunks"] for tier in daemon.status()["tiers"]] == [8, 8]
        assert secret.get(KEYS) == []
