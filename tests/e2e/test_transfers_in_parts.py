"""Stores and loads that take several calls, as a client with a small buffer makes them."""

import socket

import grpc
import oracle
import pytest
import wire
from daemon import wait_until
from wire import CHUNK_BYTES, SLOTS

from kvloft.v1 import kvloft_pb2 as pb

INVALID = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture
def session(daemon):
    with wire.Session(daemon.address) as session:
        yield session


def content(position):
    return bytes([position + 1]) * CHUNK_BYTES


def open_store(session):
    request = session.store_request()
    request.stage = pb.StoreRequest.OPENING
    return session.call("Store", request)


def send_part(session, start, end, memory=None):
    """Always through the first slots."""
    session.shared[: (end - start) * CHUNK_BYTES] = b"".join(map(content, range(start, end)))
    request = session.store_request()
    request.keys, request.stage, request.start = b"", pb.StoreRequest.PART, start
    request.groups[0].ids[:] = range(end - start)
    request.memory = memory or session.memory
    return session.call("Store", request)


def held(session):
    request = pb.GetRequest(namespace_id=session.namespace_id, keys=b"".join(session.keys))
    return b"".join(message.data for message in session.call("Get", request))


def is_idle(daemon):
    status = daemon.status()
    return status["leases"] == status["transfers_in_flight"] == 0


def test_a_store_asks_for_what_is_missing_and_shows_once_all_has_come(daemon, session):
    head = pb.PutRequest(
        namespace_id=session.namespace_id, keys=session.keys[0], data=content(position=0)
    )
    assert session.call("Put", iter([head])).count == 1
    opened = open_store(session)
    assert (opened.awaits_part, list(opened.wanted)) == (True, list(range(1, SLOTS)))
    assert send_part(session, 1, 4).awaits_part
    assert held(session) == content(0)
    assert send_part(session, 4, SLOTS) == pb.StoreResponse(count=SLOTS)
    assert held(session) == b"".join(map(content, range(SLOTS)))
    assert open_store(session) == pb.StoreResponse(count=SLOTS)
    assert is_idle(daemon)


def test_a_store_whose_fence_is_withdrawn_between_parts_frees_its_room(daemon, session):
    open_store(session)
    assert send_part(session, 0, 4).awaits_part
    session.fence[0] = 0
    wait_until(lambda: is_idle(daemon))
    session.fence[0] = 1
    assert send_part(session, 4, SLOTS) == pb.StoreResponse(reason="incomplete")
    assert (held(session), daemon.tier("memory")["used_bytes"]) == (b"", 0)


def test_a_part_out_of_order_or_from_other_memory_ends_the_store(daemon, session):
    other = session.register(session.registration(), [session.shared.fd]).memory
    for start, memory, cause in ((2, None, "in order"), (0, other, "its opening named")):
        open_store(session)
        with wire.refused(INVALID, "generation of its own"):
            open_store(session)
        with wire.refused(INVALID, cause):
            send_part(session, start, SLOTS, memory)
        assert is_idle(daemon)
        assert held(session) == b""


def test_a_daemon_stops_with_a_store_between_its_parts(daemon, session):
    assert open_store(session).awaits_part
    assert daemon.terminate() == 0


@pytest.mark.parametrize(("gives_up", "hit_chunks"), [(False, SLOTS), (True, 3)])
def test_a_lease_ends_with_the_last_part_of_its_load(daemon, session, gives_up, hit_chunks):
    session.shared[:] = b"".join(map(content, range(SLOTS)))
    assert session.call("Store", session.store_request()).count == SLOTS
    request = session.load_request()
    request.groups[0].ids[:], request.chunks_after = range(3), SLOTS - 2
    with wire.refused(INVALID, "chunks of the hit only"):
        session.call("Load", request)
    request.chunks_after = SLOTS - 3
    assert session.call("Load", request).count == 3
    assert not is_idle(daemon)

    request.start = request.chunks_before = 3
    request.groups[0].ids[:] = range(0 if gives_up else SLOTS - 3)
    request.chunks_after = SLOTS - 3 if gives_up else 0
    assert session.call("Load", request).count == hit_chunks - 3
    assert session.shared[:CHUNK_BYTES] == content(0 if gives_up else 3)
    assert is_idle(daemon)
    assert daemon.status()["hit_tokens"] == hit_chunks * oracle.CHUNK_TOKENS


def test_a_registration_that_its_client_has_given_up_is_not_kept(daemon, session):
    packet = pb.DescriptorRequest(register_memory=session.registration()).SerializeToString()
    daemon.freeze()
    with session.connect_for_descriptors() as peer:
        socket.send_fds(peer, [packet], [session.shared.fd])
    daemon.thaw()
    # Ids count up, so a gap shows that the daemon has got to it.
    ids = []

    def has_skipped_an_id():
        ids.append(session.register(session.registration(), [session.shared.fd]).memory)
        request = pb.UnregisterMemoryRequest(attachment=session.attachment, memory=ids[-1])
        session.call("UnregisterMemory", request)
        return ids[-1] > session.memory + len(ids)

    wait_until(has_skipped_an_id)
    wait_until(lambda: daemon.status()["engines"][0]["registered_bytes"] == len(session.shared))
