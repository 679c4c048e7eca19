"""examples/go, built by the commands in docs/protocol.md."""

import os
import re
import shutil
import subprocess

import pytest
from daemon import ROOT

import kvloft

CHUNK_BYTES = 3 << 20

pytestmark = pytest.mark.skipif(
    not os.environ.get("KVLOFT_TEST_GO"), reason="it needs Go and its gRPC; ./dev test-go runs it"
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("checkout")
    for folder in ("examples", "proto"):
        shutil.copytree(ROOT / folder, checkout / folder)
    section = (ROOT / "docs/protocol.md").read_text().split("\n## From Go\n")[1]
    commands = re.search(r"```sh\n(.*?)```", section, re.S)[1]
    subprocess.run(["bash", "-euc", commands], cwd=checkout, check=True, timeout=900)
    return checkout / "build/go/example"


@pytest.mark.parametrize("transport", ["address", "tcp_address"])
def test_python_finds_what_go_has_stored(start_daemon, program, transport):
    daemon = start_daemon(tcp=True)
    command = [program, "-address", getattr(daemon, transport)]
    output = subprocess.check_output(command, text=True, timeout=60)
    assert output == "2 chunks held, 2 read, equal: true\n"
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("go-example", chunk_bytes=CHUNK_BYTES, chunk_tokens=2)
        assert cache.get(cache.keys([1, 2, 3, 4])) == [b"a" * CHUNK_BYTES, b"b" * CHUNK_BYTES]
