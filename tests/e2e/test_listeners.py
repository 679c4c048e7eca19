"""Sockets, ports, health, reflection, and stopping."""

import contextlib
import os
import re
import resource
import socket
import stat
import subprocess

import grpc
import oracle
import pytest
import wire
from daemon import BIN_DIR, wait_until
from engines import Reader, Remote
from google.protobuf import descriptor_pb2
from oracle import KIB, chain

import kvloft
from kvloft.v1 import kvloft_pb2 as pb


def refusal(daemon, *listen, memory_path=None, flags=()):
    """The exit status and message of a second daemon, which must fail to start."""
    command = [BIN_DIR / "kvloft", "serve", "--metrics", "off", "--memory", "4MiB", *flags]
    command += ["--memory-path", memory_path or daemon.folder / "second-pool"]
    for address in listen or [f"unix://{daemon.folder}/second.sock"]:
        command += ["--listen", address]
    result = subprocess.run(command, capture_output=True, text=True, timeout=20, check=False)
    return result.returncode, result.stderr.splitlines()[-1]


def serves(address):
    with kvloft.connect(address, timeout=20) as client:
        cache, keys = client.open("model", 4 * KIB), chain(address, 2)
        return oracle.put(cache, keys) == oracle.get(cache, keys) == 2


def test_every_listener_serves_the_same_cache_and_port_0_is_reported(daemon):
    nested = daemon.folder / "new" / "folders" / "second.sock"
    daemon.flags += ["--listen", f"unix://{nested}"]
    daemon.flags += ["--listen", "127.0.0.1:0", "--listen", "localhost:0"]
    daemon.restart()
    ports = re.findall(r"listening on ((?:127\.0\.0\.1|localhost):[1-9]\d*)", daemon.log())
    assert len(ports) == 2
    keys = chain("prompt", 4)
    with kvloft.connect(f"unix://{nested}") as client:
        assert oracle.store(client.open("model", 4 * KIB), keys) == 4
    for address in [daemon.address, *ports]:
        with kvloft.connect(address) as client:
            assert oracle.get(client.open("model", 4 * KIB), keys) == 4
    for path in (nested, f"{nested}.fd"):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o660


def test_a_crash_leaves_sockets_that_are_adopted_and_a_clean_stop_leaves_none(daemon):
    with wire.Wire(daemon.address) as raw:
        first_boot = raw.attach().boot_id
    daemon.kill()
    assert daemon.socket_path.is_socket()
    daemon.start()
    with wire.Wire(daemon.address) as raw:
        assert raw.attach().boot_id != first_boot
    assert daemon.terminate() == 0
    assert list(daemon.folder.glob("kvloft.sock*")) == []


@pytest.mark.parametrize("frozen", [False, True])
def test_a_second_daemon_is_refused_whatever_it_would_share(start_daemon, frozen):
    daemon = start_daemon(disk="4MiB", tcp=True)
    if frozen:
        daemon.freeze()
    tier = ["--tier", f"type=disk,path={daemon.disk_path},size=4MiB"]
    for shared, (status, message) in [
        (daemon.socket_path, refusal(daemon, daemon.address)),
        (daemon.tcp_address, refusal(daemon, daemon.tcp_address)),
        (daemon.memory_path, refusal(daemon, memory_path=daemon.memory_path)),
        (daemon.disk_path, refusal(daemon, flags=tier)),
    ]:
        assert status == 1
        assert str(shared) in message
    daemon.thaw()
    assert serves(daemon.address)
    assert serves(daemon.tcp_address)


def test_a_live_daemon_keeps_its_address_even_if_its_socket_was_deleted(daemon):
    daemon.socket_path.unlink()
    status, message = refusal(daemon, daemon.address)
    assert (status, "already running" in message) == (1, True), message


@pytest.mark.parametrize("suffix", ["", ".fd"])
def test_a_file_that_is_not_a_socket_is_never_removed(daemon, suffix):
    precious = daemon.folder / f"precious{suffix}"
    precious.write_text("data")
    status, message = refusal(daemon, f"unix://{daemon.folder}/precious")
    assert (status, f"{precious} exists and is not a socket" in message) == (2, True), message
    assert list(daemon.folder.glob("precious*")) == [precious]
    assert precious.read_text() == "data"


def test_a_per_user_folder_that_someone_else_made_is_refused(daemon):
    if os.geteuid() != 0:
        pytest.skip("only root can give a folder away")
    folder = daemon.folder / "kvloft-0"
    folder.mkdir()
    os.chown(folder, 12345, 12345)
    status, message = refusal(daemon, f"unix://{folder}/kvloft.sock")
    assert (status, "belongs to user 12345" in message) == (2, True), message


def test_health_and_reflection_know_both_services(daemon):
    def field(number, text):
        return bytes([number << 3 | 2, len(text)]) + text.encode()

    with wire.Wire(daemon.address) as raw:
        check = raw.channel.unary_unary("/grpc.health.v1.Health/Check")
        for service in ("", "kvloft.v1.Cache", "kvloft.v1.Admin"):
            assert check(field(1, service), timeout=wire.TIMEOUT_S) == b"\x08\x01"  # SERVING
        with wire.refused(grpc.StatusCode.NOT_FOUND, ""):
            check(field(1, "kvloft.v1.Nothing"), timeout=wire.TIMEOUT_S)

        reflect = raw.channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        list_services, file_with_symbol = field(7, ""), field(4, "kvloft.v1.Cache")
        services, file = reflect(iter([list_services, file_with_symbol]), timeout=wire.TIMEOUT_S)
    assert b"kvloft.v1.Cache" in services
    assert b"kvloft.v1.Admin" in services
    for service in descriptor_pb2.FileDescriptorProto.FromString(
        pb.DESCRIPTOR.serialized_pb
    ).service:
        assert all(method.input_type.encode() in file for method in service.method)


def test_silent_connections_delay_nobody_and_the_oldest_are_closed(daemon):
    with wire.Wire(daemon.address) as raw, contextlib.ExitStack() as stack:
        silent = [stack.enter_context(raw.connect_for_descriptors()) for _ in range(300)]
        stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(daemon.socket_path))
        with wire.Session(daemon.address) as session:
            assert session.call("Store", session.store_request()).count == wire.SLOTS
        assert silent[0].recv(1) == b""
        silent[-1].send(b"\xff")
        assert pb.DescriptorResponse.FromString(silent[-1].recv(KIB)).code != 0
        assert silent[-2].recv(1) == b"", "it is closed at its deadline"


def test_it_accepts_again_after_running_out_of_descriptors(daemon):
    limit = len(os.listdir(f"/proc/{daemon.pid}/fd")) + 10
    before = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (limit, before[1]))
    with wire.Wire(daemon.address) as raw, contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(raw.connect_for_descriptors())
        wait_until(lambda: "cannot accept" in daemon.log(), "the descriptors to run out")
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, before)
    assert serves(daemon.address)


def test_a_client_that_pings_eagerly_stays_attached(daemon):
    settings, ping, goaway, ack = 4, 6, 7, 1

    def frame(kind, payload=b""):
        return len(payload).to_bytes(3, "big") + bytes([kind, 0, 0, 0, 0, 0]) + payload

    with socket.socket(socket.AF_UNIX) as peer, peer.makefile("rb") as frames:
        peer.settimeout(wire.TIMEOUT_S)
        peer.connect(str(daemon.socket_path))
        peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings))
        for _ in range(10):
            peer.sendall(frame(ping, bytes(8)))
            header = b""
            while header[3:5] != bytes([ping, ack]):
                header = frames.read(9)
                frames.read(int.from_bytes(header[:3], "big"))
                assert header[3] != goaway


def test_it_stops_cleanly_whatever_its_clients_are_doing(daemon, client):
    keys = chain("long", 900)
    assert oracle.store(client.open("model", wire.CHUNK_BYTES), keys) == 900
    with (
        wire.Session(daemon.address) as session,
        session.connect_for_descriptors(),
        socket.socket(socket.AF_UNIX) as silent,
        Remote(Reader, daemon.address) as reader,
    ):
        silent.connect(str(daemon.socket_path))
        attach = session.stubs["Attach"](pb.AttachRequest())
        next(attach)
        watch = session.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        next(watch)
        reader.call("start_get", session.namespace_id, keys)
        reader.send("read_on")
        reader.freeze()

        assert daemon.terminate() == 0
        assert attach.code() == grpc.StatusCode.UNAVAILABLE
