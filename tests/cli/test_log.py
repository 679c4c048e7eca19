"""The log as text and as JSON."""

import datetime
import json
import re
import socket

from command_line import try_to_serve
from daemon import Daemon, wait_until

from tenants import Authority


def json_lines(log):
    lines = [json.loads(line) for line in log.splitlines()]
    for line in lines:
        assert list(line) == ["time", "level", "message"]
        assert datetime.datetime.fromisoformat(line["time"]).tzinfo
    return lines


def test_text_is_the_default(daemon):
    assert re.match(r"\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d info: kvloft ", daemon.log())


def test_every_line_is_json_also_those_of_grpc(start_daemon, tmp_path):
    cert, key = Authority(tmp_path).issue("daemon")
    tls = ("--tls-cert", str(cert), "--tls-key", str(key))
    daemon = start_daemon("--log-format", "json", *tls, tcp=True)
    host, port = daemon.tcp_address.split(":")
    with socket.create_connection((host, int(port))) as without_tls:
        without_tls.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        wait_until(lambda: "andshake" in daemon.log(), "gRPC to log the failed handshake")
    assert daemon.terminate() == 0
    lines = [(line["level"], line["message"]) for line in json_lines(daemon.log())]
    assert ("info", "stopping on SIGTERM") in lines
    assert any(level == "warning" and text.startswith("grpc: ") for level, text in lines)


def test_the_error_that_ends_a_start_is_json_whatever_it_quotes():
    daemon = Daemon("--log-format", "json")
    try:
        (daemon.memory_path / 'a "b"\n\udcff').touch()
        result = try_to_serve(daemon)
    finally:
        daemon.close()
    last = json_lines(result.stderr)[-1]
    assert (result.returncode, last["level"]) == (2, "error")
    assert "it holds 'a \"b\"\n\ufffd'" in last["message"]
