"""Peers that hang, fail, lie or have no right to ask cost a miss at worst."""

import itertools
import struct
import threading
import time

import grpc
import oracle
import pytest
import wire
from daemon import wait_until
from oracle import MIB
from test_peers import CHUNK_BYTES, KEYS, held, load, opened, start_borrower, store

import peers
from tenants import OWN_USER_AS_ADMIN, Authority, token_file, token_of

HASTY = "lookup-timeout=4s,timeout=4s"


def test_a_hung_peer_hides_no_other_is_left_out_and_returns(start_daemon):
    hung, healthy = start_daemon(tcp=True), start_daemon(tcp=True)
    borrower = start_borrower(start_daemon, hung.tcp_address, healthy.tcp_address, keys=HASTY)
    store(hung, name="hung")
    store(healthy)
    hung.freeze()

    assert held(borrower, name="hung") == 0
    peers.wait_for_peers(borrower, 1, of=2)
    before = borrower.tier("peer")
    assert before["healthy"]
    assert f"{hung.tcp_address}: it did not answer in time" in before["last_error"]
    assert load(borrower) == len(KEYS)
    assert held(borrower, name="hung") == 0
    assert borrower.tier("peer")["io_errors"] == before["io_errors"], "it was asked again"

    hung.thaw()
    wait_until(lambda: load(borrower, name="hung") == len(KEYS), "the peer to be used again")


def test_lookups_that_wait_for_a_hung_peer_hold_up_no_hit(start_daemon):
    hung, healthy = start_daemon(tcp=True), start_daemon(tcp=True)
    forever = "lookup-timeout=10m,timeout=10m"
    borrower = start_borrower(start_daemon, hung.tcp_address, healthy.tcp_address, keys=forever)
    store(borrower, name="local")
    store(healthy)
    hung.freeze()
    with wire.Session(borrower.address) as session:
        # More than there are RPC threads.
        misses = [session.stubs["Lookup"].future(session.lookup_request()) for _ in range(32)]
        assert load(borrower, name="local") == len(KEYS)
        assert load(borrower) == len(KEYS)
        assert not any(miss.done() for miss in misses)
        hung.thaw()
        assert [miss.result(20).count for miss in misses] == [0] * 32


def test_a_read_from_a_hung_peer_holds_up_no_shutdown(start_daemon):
    lender = start_daemon(tcp=True)
    store(lender)
    ended = threading.Event()
    with peers.Relay(lender.tcp_address) as relay:
        relay.edits["Read"] = lambda answer: ended.wait(60) and answer
        borrower = start_borrower(start_daemon, relay.address, keys="lookup-timeout=5s,timeout=10m")
        assert held(borrower) == len(KEYS)
        wait_until(lambda: relay.reads, "the read-ahead to begin")
        status = borrower.terminate()
        ended.set()
    assert status == 0
    assert "still busy" not in borrower.log()


def test_a_peer_that_greets_but_does_not_answer_is_given_a_rest(start_daemon):
    lender = start_daemon(tcp=True)
    store(lender)
    healed = threading.Event()
    with peers.Relay(lender.tcp_address) as relay:
        borrower = start_borrower(start_daemon, relay.address, keys="lookup-timeout=300ms")
        relay.edits["Find"] = lambda answer: healed.wait(5) and answer
        assert [held(borrower) for _ in range(3)] == [0, 0, 0]
        assert "is left out until it answers again" in borrower.log()
        healed.set()
        wait_until(lambda: load(borrower) == len(KEYS), "the peer to be used again")


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_a_load_moves_to_another_peer_or_ends_short(start_daemon, fault):
    lenders = [start_daemon(tcp=True) for _ in range(2)]
    store(lenders[0])
    store(lenders[1], KEYS[:10])
    with peers.Relay(lenders[1].tcp_address) as relay:
        # It answers last, so that the other is tried first.
        relay.edits["Find"] = lambda answer: time.sleep(0.2) or answer
        addresses = (lenders[0].tcp_address, relay.address)
        # Nothing fits in what it may read ahead.
        borrower = start_borrower(
            start_daemon, *addresses, keys="lookup-timeout=20s,timeout=4s", memory="128KiB"
        )
        with opened(borrower) as cache, cache.host_buffer(len(KEYS)) as buffer:
            with cache.lookup([*KEYS, bytes(16)]) as hit:
                assert hit.count == len(KEYS)
                getattr(lenders[0], fault)()
                arrived = hit.load(buffer, range(hit.count)).wait()
            assert oracle.check(cache, KEYS, (buffer[slot] for slot in range(arrived))) == 10
        oracle.wait_until_idle(borrower)


def test_an_unreachable_peer_starts_unhealthy_and_is_used_once_it_is_there(start_daemon):
    address = peers.new_address()
    borrower = start_daemon(*peers.tier(address))
    assert not borrower.tier("peer")["healthy"]
    assert address in borrower.tier("peer")["last_error"]
    assert held(borrower) == 0
    store(start_daemon("--listen", address))
    wait_until(lambda: borrower.tier("peer")["healthy"], "the tier to be healthy")
    assert load(borrower) == len(KEYS)


def test_a_damaged_copy_is_counted_and_dropped_where_it_lies(start_daemon):
    lender = start_daemon(tcp=True, disk="4MiB")
    store(lender)
    oracle.reboot(lender)
    with opened(lender) as cache, (lender.disk_path / "kvloft.data").open("r+b") as file:
        file.seek(file.read().index(oracle.content(cache, KEYS[9])) + 5)
        file.write(b"damage")
    borrower = start_borrower(start_daemon, lender.tcp_address)

    assert load(borrower) == 9
    assert lender.tier("disk")["checksum_failures"] == 1
    assert held(borrower) == 9
    assert borrower.tier("peer")["healthy"]


def changed(message, **fields):
    return type(message)(**{field.name: value for field, value in message.ListFields()} | fields)


def data_only(data):
    return peers.message("ReadResponse")(data=data)


def first_with(**edits):
    def edit(messages):
        fields = {name: change(getattr(messages[0], name)) for name, change in edits.items()}
        return [changed(messages[0], **fields), *messages[1:]]

    return edit


def without_end(data):
    return lambda true: itertools.chain(
        [changed(true[0], data=b"")], itertools.repeat(data_only(data))
    )


LIES = {
    "wrong bytes": ("Read", first_with(data=lambda data: bytes([data[0] ^ 1]) + data[1:])),
    "wrong checksum": ("Read", first_with(labels=lambda labels: bytes(8) + labels[8:])),
    "short": ("Read", lambda true: [changed(true[0], data=true[0].data[:100])]),
    "no message": ("Read", lambda true: []),
    "oversized": ("Read", first_with(data=lambda data: data + bytes(3 * MIB))),
    "unending": ("Read", without_end(bytes(1000))),
    "unending and empty": ("Read", without_end(b"")),
    "read out of range": ("Read", first_with(found=lambda found: [*found[:-1], 1 << 30])),
    "find out of range": ("Find", lambda true: changed(true, found=[n + 1 for n in true.found])),
    "find without origins": ("Find", lambda true: changed(true, origins=true.origins[:-1])),
    "find oversized": ("Find", lambda true: changed(true, origins=bytes(3 * MIB))),
}


def test_a_lying_peer_is_refused_and_another_serves(start_daemon):
    liar, honest = start_daemon(tcp=True), start_daemon(tcp=True)
    for lie, (method, edit) in LIES.items():
        store(liar, name=lie)
        with peers.Relay(liar.tcp_address) as relay:
            relay.edits[method] = edit
            keys = "lookup-timeout=10m,timeout=10m"  # No deadline ends the lie.
            borrower = start_borrower(start_daemon, relay.address, honest.tcp_address, keys=keys)
            assert load(borrower, name=lie) == 0, lie
            assert f"peer {relay.address} is left out" in borrower.log(), lie
            store(honest, name=lie)
            assert load(borrower, name=lie) == len(KEYS), lie
            oracle.wait_until_idle(borrower)
            assert borrower.terminate() == 0


def test_malformed_and_oversized_requests_are_refused_and_others_are_served(start_daemon):
    lender = start_daemon(tcp=True)
    store(lender)

    def wanted(size_bytes):
        return bytes(32) + struct.pack("<I", size_bytes)

    with peers.Caller(lender.tcp_address) as caller:
        for method, fields, cause in [
            ("Find", {"chunk_ids": bytes(33)}, "whole ids"),
            ("Find", {"chunk_ids": bytes(32 * 40000)}, "whole ids"),
            ("Read", {"chunks": bytes(37)}, "whole records"),
            ("Read", {"chunks": wanted(4096) * 257}, "whole records"),
            ("Read", {"chunks": wanted(0)}, "ask for one chunk"),
            ("Read", {"chunks": wanted(0xFFFFFFFF)}, "ask for one chunk"),
            ("Read", {"chunks": wanted(3 * MIB) * 2}, "ask for one chunk"),
        ]:
            with wire.refused(grpc.StatusCode.INVALID_ARGUMENT, cause):
                caller.call(method, **fields)
        with pytest.raises(grpc.RpcError):
            caller.call("Greet", purges=b"no ledger" * 100)
        assert [list(each.found) for each in caller.call("Read", chunks=wanted(CHUNK_BYTES))] == [
            []
        ]
    assert load(start_borrower(start_daemon, lender.tcp_address)) == len(KEYS)


def test_only_a_tenant_with_the_peer_right_may_ask_and_tenants_stay_apart(start_daemon, tmp_path):
    tenants, tokens = list(OWN_USER_AS_ADMIN), {}
    for name, right in {"a": "", "b": ",admin=true", "daemons": ",peer=true"}.items():
        tokens[name] = token_file(tmp_path, name)
        tenants += ["--tenant", f"name={name},token-file={tokens[name]}{right}"]
    keys = f"{peers.PATIENT},token-file={tokens['daemons']}"
    lender, borrower = peers.start_mesh(start_daemon, 2, *tenants, keys=keys)
    store(lender, token_file=tokens["a"])

    assert held(borrower, token_file=tokens["b"]) == 0
    assert load(borrower, token_file=tokens["a"]) == len(KEYS)
    for token, code in [
        (None, grpc.StatusCode.UNAUTHENTICATED),
        (token_of(tokens["a"]), grpc.StatusCode.PERMISSION_DENIED),
        (token_of(tokens["b"]), grpc.StatusCode.PERMISSION_DENIED),
    ]:
        with peers.Caller(lender.peer_address, token) as caller:
            for method in ("Greet", "Find", "Read"):
                with wire.refused(code, "tenant"):
                    caller.call(method)

    stranger = start_daemon(*peers.tier(lender.peer_address, keys=f"token-file={tokens['a']}"))
    wait_until(lambda: "peer=true" in stranger.tier("peer")["last_error"], "the refusal")
    assert not stranger.tier("peer")["healthy"]
    assert token_of(tokens["a"]) not in stranger.log() + str(stranger.status())


def test_peers_know_each_other_by_their_certificates(start_daemon, tmp_path):
    ours, other = Authority(tmp_path, "ours"), Authority(tmp_path, "other")
    cert, key = ours.issue("daemon", "DNS:localhost")
    lender = start_daemon(
        *("--tls-cert", str(cert), "--tls-key", str(key), "--tls-client-ca", str(ours.cert)),
        *("--tenant", "name=daemons,certificate=localhost,peer=true"),
        tcp=True,
    )
    store(lender)

    def borrower(ca, own_cert, own_key):
        address = lender.tcp_address.replace("127.0.0.1", "localhost")
        keys = f"{peers.PATIENT},tls-ca={ca},tls-cert={own_cert},tls-key={own_key}"
        return start_daemon(*peers.tier(address, keys=keys))

    forged = other.issue("daemon", "DNS:localhost")
    for refused in (borrower(ours.cert, *forged), borrower(other.cert, cert, key)):
        assert held(refused) == 0
        refused.kill()
    trusted = borrower(ours.cert, cert, key)
    wait_until(lambda: load(trusted) == len(KEYS), "a hit over TLS")
