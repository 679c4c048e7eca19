"""Flags, configuration files, help, and the files and pages that repeat them."""

import os
import re
import shlex

import pytest
from command_line import assert_refused, run
from daemon import ROOT

import kvloft


def test_version_is_that_of_the_python_package():
    assert run("--version").stdout == f"kvloft {kvloft.__version__}\n"


def test_help_lists_the_subcommands():
    result = run("--help")
    assert result.returncode == 0
    assert re.findall(r"^  ([a-z]+)  ", result.stdout, re.M) == [
        "serve",
        "status",
        "drain",
        "fsck",
        "plan",
        "purge",
        "retire",
        "doctor",
        "completion",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a subcommand"),
        ("sevre", "unknown subcommand 'sevre'; did you mean 'serve'?"),
        ("--verison", "did you mean '--version'?"),
        ("serve --check --memroy 1GiB", "'--memroy' of 'serve'; did you mean '--memory'?"),
        ("serve --check --memory_path=/a", "did you mean '--memory-path'?"),
        ("serve --check --memory", "--memory: 1 required SIZE missing"),
        ("serve --check --memory-path --check", "--memory-path: the value is missing"),
        ("serve --check --memory ''", "--memory: the value is missing"),
        ("serve --check --memory 64 GB", "unexpected argument 'GB'"),
        ("serve --check --memory 64", "--memory: '64' is 64 bytes"),
        ("serve --check --memory lots", "--memory: 'lots' is not a size; write it like 64GiB"),
        ("serve --check --memory -1GiB", "--memory: '-1GiB' is not a size"),
        ("serve --check --memory 1GiB --memory 2GiB", "--memory: 2 values are given; keep one"),
        ("serve --check --policy fifo", "'fifo' is not available; this version has: adaptive, lru"),
        ("serve --check --listen 7464", "--listen: '7464' is not an address"),
        ("serve --check --metrics on", "--metrics: 'on' is not HOST:PORT"),
        ("serve --check --tier disk", "--tier: 'disk' in 'disk' is not KEY=VALUE"),
        ("serve --check --tier type=tape,path=/a", "tier 1: type: 'tape' is not available"),
        ("serve --check --tier type=disk,paht=/a", "tier 1 (disk): unknown key 'paht'; did you"),
        ("serve --check --config /nonexistent.yaml", "--config: cannot read '/nonexistent.yaml'"),
        ("serve --check --config ''", "--config: cannot read ''"),
        ("status --jsno", "did you mean '--json'?"),
        ("status --address nowhere", "'nowhere' is not an address"),
        ("drain --timeout soon", "--timeout: 'soon' is no time"),
        ("completion", "SHELL is required"),
        ("completion csh", "there is no completion for 'csh'; name one of bash|zsh|fish"),
        ("drain --timeout 0", "--timeout: '0' is no time"),
    ],
)
def test_bad_usage_exits_with_2_and_names_the_cause(line, message, tmp_path):
    nobody = {"KVLOFT_ADDRESS": f"unix://{tmp_path}/s"}
    assert_refused(run(*shlex.split(line), env=os.environ | nobody), 2, message)


def test_a_mistake_in_a_file_is_reported_with_its_line(tmp_path):
    config = tmp_path / "kvloft.yaml"
    config.write_bytes("# Saved on Windows\r\n\r\nmemroy: 1GiB\r\n".encode("utf-16"))
    message = f"{config} line 3: unknown key 'memroy'; did you mean 'memory'?"
    assert_refused(run("serve", "--check", "--config", config), 2, message)


def test_check_lets_flags_win_and_neither_creates_nor_measures(tmp_path):
    config = tmp_path / "kvloft.yaml"
    config.write_text(
        f"memory: 1GiB\nthreads: 3\nmemory-path: {tmp_path}/pool\nlisten: unix://{tmp_path}/a/s\n"
        f"tiers: [{{type: disk, path: {tmp_path}/disk, size: 900TB}}]\n"
    )
    result = run("serve", "--memory=900TiB", "--config", config, "--check")
    assert result.returncode == 0, result.stderr
    assert {"memory: 900TiB", "threads: 3", "    size: 900TB"} <= set(result.stdout.splitlines())
    assert list(tmp_path.iterdir()) == [config]

    config.write_text(result.stdout)
    assert run("serve", "--config", config, "--check").stdout == result.stdout


def test_every_example_is_valid():
    manual = (ROOT / "docs/configuration.md").read_text().replace("\\\n", " ")
    unit = (ROOT / "deploy/kvloft.service").read_text()
    texts = (manual, unit, run("serve", "--help").stdout)
    for text in texts:
        lines = re.findall(r"^(?:\s*|Exec\w+=\S+/)kvloft (serve .*)$", text, re.M)
        assert lines
        for line in lines:
            words = shlex.split(line.replace("/etc/kvloft/", ""), comments=True)
            result = run(*words, "--check", cwd=ROOT / "deploy")
            assert result.returncode == 0, (line, result.stderr)

    files = re.findall(r"```yaml\n(.*?)```", manual, re.S)
    assert files
    for text in files:
        result = run("serve", "--config", "/dev/stdin", "--check", input=text)
        assert result.returncode == 0, result.stderr
