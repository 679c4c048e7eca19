"""What `cmake --install` gives a C++ program."""

import re
import subprocess

import pytest
from daemon import BIN_DIR

from cpp_example import run_cpp_example


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if not (BIN_DIR.parent / "cmake_install.cmake").exists():
        pytest.skip("$KVLOFT_BIN_DIR is not in a CMake build")
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", BIN_DIR.parent, "--prefix", prefix], check=True)
    return prefix


def test_the_example_of_the_manual_builds_and_runs(prefix, daemon, tmp_path):
    run_cpp_example(prefix, tmp_path / "example", daemon)


def test_the_library_exports_what_the_headers_declare_and_no_more(prefix):
    def defined(*arguments):
        lines = subprocess.check_output(["nm", "-C", "--defined-only", *arguments], text=True)
        return set(re.findall(r"^\w+ [TW] (.*)$", lines, re.M)), re.findall(r" T (.*)", lines)

    exported, _ = defined("--dynamic", *prefix.glob("lib*/**/libkvloft_client.so"))
    _, functions = defined(BIN_DIR.parent / "client/cpp/libkvloft_client.a")
    public = {name for name in functions if not name.startswith("kvloft::client::internal::")}
    assert "kvloft::client::Transfer::Wait()" in public
    assert public <= exported
    assert {name for name in exported if not name.startswith("kvloft::client::")} == {
        name for name in exported if "IdBytes" in name
    }
    assert not any(name.startswith("kvloft::client::internal::") for name in exported)
