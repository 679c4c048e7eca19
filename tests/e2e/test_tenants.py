"""What is one tenant's cannot be told from what does not exist by another, who knows every id."""

import contextlib
import json
import threading

import grpc
import oracle
import pytest
import wire
from daemon import Daemon, wait_until
from oracle import KIB, chain
from test_bad_requests import UNKNOWN_ID, changed
from wire import CHUNK_BYTES, SLOTS

import kvloft
from kvloft.v1 import kvloft_pb2 as pb
from tenants import OWN_USER_AS_ADMIN, token_file, token_of

SECRET = oracle.pattern(b"secret", SLOTS * CHUNK_BYTES)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    return {name: token_file(folder, name) for name in ("owner", "other", "operator")}


@pytest.fixture
def daemon(tokens):
    flags = list(OWN_USER_AS_ADMIN)
    for name, path in tokens.items():
        flags += ["--tenant", f"name={name},token-file={path},admin={name == 'operator'}"]
    with Daemon(*flags, disk="16MiB") as daemon:
        yield daemon


@pytest.fixture
def owner(daemon, tokens):
    """Has stored SECRET, and afterwards must still load it with the lease that it has now."""
    with wire.Session(daemon.address, token_of(tokens["owner"])) as session:
        session.shared[:] = SECRET
        assert session.call("Store", session.store_request()).count == SLOTS
        session.call("Drain", pb.DrainRequest())
        lookup = changed(session.lookup_request(), request_id="request")
        session.lease = session.call("Lookup", lookup).lease
        yield session
        session.shared[:] = bytes(len(SECRET))
        assert (
            session.call("Load", changed(session.load_request(), lease=session.lease)).count
            == SLOTS
        )
        exact = session.shared[:] == SECRET
        assert exact


@pytest.fixture
def connect(daemon, tokens):
    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(
            kvloft.connect(daemon.address, timeout=20, token_file=tokens[name], engine=name)
        )


def answer(session, method, request):
    """All that the caller learns."""
    if method == "register_memory":
        return session.register(request, [session.shared.fd])
    if method == "open_fence":
        return session.open_fence(request.attachment)
    try:
        response = session.call(method, iter([request]) if method == "Put" else request)
        return next(response, None) if method in ("Get", "WatchEvents") else response
    except grpc.RpcError as error:
        return error.code(), error.details()


@pytest.mark.parametrize("name", ["other", "operator"])
def test_the_ids_of_another_tenant_are_answered_like_unknown_ones(daemon, tokens, owner, name):
    with wire.Session(daemon.address, token_of(tokens[name])) as other:
        assert other.namespace_id != owner.namespace_id
        assert other.memory == owner.memory
        keys = b"".join(owner.keys)
        load = changed(other.load_request(), lease=owner.lease)
        audits = pb.ReportAuditsRequest(
            attachment=other.attachment, namespace_id=other.namespace_id, stopped="it differs"
        )
        for method, request, fields in [
            ("Lookup", other.lookup_request(), ["attachment"]),
            ("Lookup", other.lookup_request(), ["namespace_id"]),
            ("Lookup", pb.LookupRequest(keys=keys), ["namespace_id"]),
            ("Load", load, ["lease"]),
            ("Load", load, ["attachment", "lease"]),
            ("ReportAudits", audits, ["attachment"]),
            ("ReportAudits", audits, ["namespace_id"]),
            ("Release", pb.ReleaseRequest(), ["lease"]),
            ("Store", other.store_request(), ["attachment"]),
            ("UnregisterMemory", pb.UnregisterMemoryRequest(memory=owner.memory), ["attachment"]),
            ("Get", pb.GetRequest(keys=keys), ["namespace_id"]),
            ("Put", pb.PutRequest(keys=keys, data=bytes(CHUNK_BYTES)), ["namespace_id"]),
            ("PinChunks", pb.PinChunksRequest(name=b"n", keys=keys), ["namespace_id"]),
            ("UnpinChunks", pb.UnpinChunksRequest(name=b"n", drop=True), ["namespace_id"]),
            ("Locate", pb.LocateRequest(keys=keys), ["namespace_id"]),
            ("WatchEvents", pb.WatchEventsRequest(list_held=True), ["namespace_id"]),
            ("RegisterMemory", other.registration(), ["attachment"]),
            ("register_memory", other.registration(), ["attachment"]),
            ("register_memory", other.registration(), ["namespace_id"]),
            ("open_fence", pb.DescriptorRequest.OpenFence(), ["attachment"]),
        ]:
            unknown = answer(other, method, changed(request, **dict.fromkeys(fields, UNKNOWN_ID)))
            theirs = changed(request, **{field: getattr(owner, field) for field in fields})
            assert answer(other, method, theirs) == unknown, (method, fields)
        assert not any(other.shared[:])
    engines = daemon.status()["engines"]
    assert [each["last_error"] for each in engines if each["tenant"] == "owner"] == [""]


def test_why_an_engine_stopped_is_shown_only_to_its_tenant_and_to_an_admin(connect):
    clients = {name: connect(name) for name in ("owner", "other", "operator")}
    clients["owner"].open("model", CHUNK_BYTES).report_audits(stopped="a private reason")
    seen = {name for name, each in clients.items() if "private reason" in json.dumps(each.status())}
    assert seen == {"owner", "operator"}


def test_equal_names_keys_and_ids_share_nothing(daemon, tokens, owner):
    with wire.Session(daemon.address, token_of(tokens["other"])) as other:
        assert (
            other.call("Lookup", changed(other.lookup_request(), request_id="request")).count == 0
        )
        assert other.call("Store", other.store_request()).count == SLOTS
        other.shared[:] = b"\xff" * len(SECRET)
        assert other.call("Load", other.load_request()).count == SLOTS
        assert not any(other.shared[:])

        # Each sends one of two slices. Joined, they would be refused for overlapping.
        for session in (owner, other):
            keys = b"".join(chain("sliced", SLOTS))
            session.call(
                "Store", changed(session.store_request(), keys=keys, slices=2, store_id=b"1")
            )
        assert daemon.status()["transfers_in_flight"] == 2


def test_a_tenant_sees_its_own_status_and_an_admin_all(daemon, tokens, owner, connect):
    other = connect("other")
    cache = other.open("own", 4 * KIB)
    assert oracle.put(cache, chain("prompt", 1)) == oracle.get(cache, chain("prompt", 1)) == 1
    other.drain()
    own = wait_until(lambda: (status := other.status())["leases"] == 0 and status)
    assert (own["only_tenant"], own["attachments"], own["lookup_tokens"]) == ("other", 1, 256)
    assert [each["name"] for each in own["namespaces"]] == ["own"]
    assert [each["engine"] for each in own["engines"]] == ["other"]
    assert [tier["healthy"] for tier in own["tiers"]] == [True, True]
    assert all(tier["used_bytes"] <= 4 * KIB for tier in own["tiers"])
    assert not any(word in json.dumps(own) for word in ("owner", str(daemon.folder)))

    everything = connect("operator").status()
    assert {each["tenant"] for each in everything["namespaces"]} == {"owner", "other"}
    assert ("only_tenant" in everything, everything["leases"]) == (False, 1)
    table = daemon.run("status", "--token-file", str(tokens["other"]))
    assert ("tenant other" in table.stdout, "owner" in table.stdout) == (True, False), table


def test_a_tenant_is_told_its_own_events_and_an_admin_all(owner, connect):
    def keys_until(watch, last):
        seen = set()
        wait_until(
            lambda: seen.update(*(e.keys for e in watch.read(1))) or (watch.ready and last in seen)
        )
        return seen

    other, theirs, last = connect("other"), chain("later", 1), chain("last", 1)
    own, everything = other.watch(list_held=True), connect("operator").watch(list_held=True)
    assert oracle.put(connect("owner").open("later", 4 * KIB), theirs) == 1
    assert oracle.put(other.open("own", 4 * KIB), last) == 1
    assert keys_until(own, last[0]) == set(last)
    assert keys_until(everything, last[0]) == {*owner.keys, *theirs, *last}


def test_a_tenant_at_its_limits_leaves_room_for_another(daemon, tokens, connect):
    finish = threading.Event()
    with wire.Wire(daemon.address, token=token_of(tokens["other"])) as greedy:
        first = pb.PutRequest(namespace_id=greedy.open())

        def stalled():
            yield first
            finish.wait()

        for _ in range(1024):
            greedy.attach()
        with wire.refused(grpc.StatusCode.RESOURCE_EXHAUSTED, "limit of 1024 attachments"):
            greedy.attach()
        watches = [greedy.stubs["WatchEvents"](pb.WatchEventsRequest()) for _ in range(64)]
        assert all(next(watch).ready for watch in watches)
        with wire.refused(grpc.StatusCode.RESOURCE_EXHAUSTED, "limit of 64 clients watching"):
            next(greedy.call("WatchEvents", pb.WatchEventsRequest()))
        try:
            puts = [greedy.stubs["Put"].future(stalled(), timeout=120) for _ in range(129)]
            (refused,) = wait_until(lambda: [put for put in puts if put.done()], "a refusal")
            assert "limit of 128 streams" in refused.details()

            client = connect("owner")
            cache, keys = client.open("model", 4 * KIB), chain("prompt", 2)
            with client.watch() as watch:
                assert (
                    oracle.put(cache, keys)
                    == oracle.get(cache, keys)
                    == oracle.load(cache, keys)
                    == 2
                )
                assert watch.read(20)
            client.drain()
        finally:
            finish.set()
