"""The package itself: its generated code, its imports and its keys."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from daemon import ROOT
from google.protobuf import descriptor_pb2

import kvloft
from kvloft.v1 import kvloft_pb2


def test_keys_are_those_of_the_protocol_s_table():
    table = (ROOT / "docs" / "protocol.md").read_text()
    keys = kvloft.chain_keys([1, 2, 3, 4, 5], 2) + kvloft.chain_keys([1, 2], 2, salt="s")
    assert [key.hex() for key in keys] == re.findall(r"`([0-9a-f]{32})`", table)


def test_the_version_is_the_daemon_s():
    assert f"VERSION {kvloft.__version__} " in (ROOT / "CMakeLists.txt").read_text()


@pytest.mark.skipif(not shutil.which("protoc"), reason="protoc is not installed")
def test_the_generated_messages_are_current(tmp_path):
    """To renew them, see docs/internals/contributing.md."""
    output = tmp_path / "descriptors"
    subprocess.run(
        ["protoc", "-I", ROOT / "proto", "-o", output, "kvloft/v1/kvloft.proto"], check=True
    )
    wanted = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file[0]
    messages = list(wanted.message_type)
    while messages:  # protoc leaves these out of the code that it writes.
        message = messages.pop()
        messages += message.nested_type
        for field in message.field:
            field.ClearField("json_name")
    assert (
        descriptor_pb2.FileDescriptorProto.FromString(kvloft_pb2.DESCRIPTOR.serialized_pb) == wanted
    )


def test_the_generated_messages_demand_no_version_of_protobuf():
    assert "runtime_version" not in Path(kvloft_pb2.__file__).read_text()


def test_a_program_that_closes_nothing_needs_no_torch_and_exits_quietly(daemon):
    program = f"""
import sys
sys.modules.update(torch=None, numpy=None, vllm=None)  # Importing them now fails.
import kvloft
cache = kvloft.connect({daemon.address!r}, timeout=20).open("m", 4096, 1)
keys, buffer = cache.keys([1]), cache.host_buffer(1)
cache.store(keys, buffer, [0]).wait()
hit = cache.lookup(keys)
print(hit.count)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "1\n", "")


def test_the_examples_of_the_manual_run(daemon, monkeypatch):
    monkeypatch.setenv("KVLOFT_ADDRESS", daemon.address)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    assert len(examples) == 3
    for example in examples:
        subprocess.run([sys.executable, "-c", example], timeout=60, check=True)
    assert daemon.status()["hit_tokens"] > 0
