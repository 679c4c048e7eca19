"""kvloft-sidecar stays up whatever the real daemon does, and drains it at the end."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from daemon import BIN_DIR, Daemon, wait_until
from manifests import DEPLOY

import kvloft


class Sidecar:
    """The script, with the flags and the files of a `Daemon`."""

    def __init__(self, daemon):
        self.daemon = daemon
        path = f"{BIN_DIR}{os.pathsep}{os.environ['PATH']}"
        with (daemon.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [DEPLOY / "kubernetes/sidecar.sh", *daemon.command()[2:]],
                env=os.environ | daemon.env | {"PATH": path, "KVLOFT_ADDRESS": daemon.address},
                stderr=log,
                start_new_session=True,
            )

    def running(self, subcommand):
        """The process id of its child `kvloft SUBCOMMAND`, or None."""
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        for pid in children.read_text().split():
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if words[:2] == ["kvloft", subcommand] and "--check" not in words:
                    return int(pid)
        return None

    def serving(self, other_than=None):
        """Waits for a daemon that serves, and returns its process id."""
        wait_until(lambda: self.running("serve") not in (None, other_than), "a daemon", 90)
        wait_until(lambda: self.daemon.run("status").returncode == 0, "it to serve", timeout_s=60)
        return self.running("serve")

    def terminate(self):
        self.process.terminate()
        return self.process.wait(90)


@pytest.fixture
def start_sidecar():
    sidecars = []

    def start(*flags, **options):
        sidecars.append(Sidecar(Daemon(*flags, **options)))
        return sidecars[-1]

    yield start
    for sidecar in sidecars:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(sidecar.process.pid, signal.SIGKILL)
        sidecar.process.wait()
        print(sidecar.daemon.log())
        sidecar.daemon.close()


def store(daemon, chunks):
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", chunk_bytes=1 << 16, chunk_tokens=1)
        assert cache.put(cache.keys(range(chunks)), [b"x" * (1 << 16)] * chunks) == chunks


SLOW = pytest.mark.skipif(
    not os.environ.get("KVLOFT_TEST_DEPLOY"), reason="it waits 15 s; ./dev test-deploy runs it"
)


@pytest.mark.parametrize("fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=SLOW)])
def test_a_daemon_is_replaced_and_its_pool_kept(start_sidecar, fault):
    sidecar = start_sidecar("--log-format", "json")
    first = sidecar.serving()
    store(sidecar.daemon, 3)
    assert sidecar.daemon.run("drain").returncode == 0
    os.kill(first, fault)
    sidecar.serving(other_than=first)
    assert sidecar.daemon.tier("memory")["chunks"] == 3
    assert sidecar.terminate() == 0
    messages = [json.loads(line)["message"] for line in sidecar.daemon.log().splitlines()]
    assert "kvloft-sidecar: the daemon ended with status 137, and starts again in 1 s" in messages


def test_wrong_settings_are_logged_ever_less_often_and_do_not_end_it(start_sidecar):
    sidecar = start_sidecar("--policy", "fifo")
    wait_until(lambda: "status 2, and starts again in 2 s" in sidecar.daemon.log())
    assert "'fifo' is not available" in sidecar.daemon.log()
    assert sidecar.terminate() == 0


def test_the_daemon_is_stopped_only_after_a_drain(start_sidecar):
    sidecar = start_sidecar()
    daemon = sidecar.serving()
    os.kill(daemon, signal.SIGSTOP)  # So the drain lasts.
    sidecar.process.terminate()
    wait_until(lambda: sidecar.running("drain"), "the drain")
    pending = re.search(r"ShdPnd:\s(\w+)", Path(f"/proc/{daemon}/status").read_text())[1]
    assert not int(pending, 16) & 1 << (signal.SIGTERM - 1)
    os.kill(daemon, signal.SIGCONT)
    assert sidecar.process.wait(90) == 0
    assert "stopping on SIGTERM" in sidecar.daemon.log()
    assert "kvloft-sidecar" not in sidecar.daemon.log()
