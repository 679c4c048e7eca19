"""The real daemon as a child process, with folders and ports of its own."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parent.parent
BIN_DIR = Path(os.environ.get("KVLOFT_BIN_DIR") or ROOT / "build" / "bin")
IN_GUEST = bool(os.environ.get("KVLOFT_IN_GUEST"))  # That of tests/shared/guest.sh.

T = TypeVar("T")

_PORTS = itertools.cycle(random.SystemRandom().sample(range(10000, 32768), 4096))
# On an emulated processor, quick polls would take half the time from what they wait for.
_POLL_S = 0.1 if IN_GUEST else 0.005
# A daemon serves without a tier that is slow to open, and gives one of these as the tier's error.
_STILL_OPENING = ("hung since start-up", "no answer yet", "it is just joining")
_OPENING_WAIT_S = 30


def wait_until(condition: Callable[[], T], what: str = "the condition", timeout_s: float = 20) -> T:
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout_s} s for {what}")
        time.sleep(_POLL_S)
    return result


def free_port() -> int:
    """Below the kernel's own range, where any outgoing connection might take it meanwhile."""
    while True:
        port = next(_PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def http_get(url: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=10) as response:
        return str(response.read().decode())


def _is_opening(tier: Mapping[str, Any]) -> bool:
    return any(
        not each.get("healthy") and words in each.get("last_error", "")
        for each in (tier, *tier.get("drives", ()))
        for words in _STILL_OPENING
    )


def _patient(word: str) -> str:
    """Gives a disk tier a long timeout, if this word of a command is one that names none."""
    return (
        f"{word},timeout=1m" if word.startswith("type=disk,") and "timeout=" not in word else word
    )


class Daemon:
    """`kvloft serve` on a Unix socket. `close` ends it and removes its files.

    `flags` are added to the command line. `disk` is the size of a disk tier in `disk_path`, and
    `tcp` adds a listener at `tcp_address`. Change an attribute to have it apply at the next start.

    The machine's own drive may stall for seconds. So `start` waits until every tier has opened or
    failed, and disk tiers get a long timeout. Set `storage_hangs` for a start without either.
    """

    program = BIN_DIR / "kvloft"

    def __init__(
        self,
        *flags: str,
        memory: str = "64MiB",
        disk: str | None = None,
        tcp: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.flags = list(flags)
        self.memory = memory
        self.disk = disk
        self.env = dict(env or {})
        self.storage_hangs = False
        # Not pytest's folders, whose names are too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="kvloft-test-"))
        self.memory_path = self._pool_folder()
        self.disk_path = self.folder / "disk"
        self.socket_path = self.folder / "kvloft.sock"
        self.address = f"unix://{self.socket_path}"
        self.tcp_address = f"127.0.0.1:{free_port()}" if tcp else None
        self.metrics_address = f"127.0.0.1:{free_port()}"
        self.process: subprocess.Popen[bytes] | None = None

    def _pool_folder(self) -> Path:
        """On tmpfs, unless that is as small as a container's by default."""
        if shutil.disk_usage("/dev/shm").free < 2 << 30:
            return self.folder / "pool"
        return Path(tempfile.mkdtemp(prefix="kvloft-test-", dir="/dev/shm"))

    def command(self) -> list[str]:
        command = [str(self.program), "serve", "--listen", self.address]
        command += ["--memory", self.memory, "--memory-path", str(self.memory_path)]
        command += ["--metrics", self.metrics_address]
        if self.tcp_address:
            command += ["--listen", self.tcp_address]
        if self.disk:
            command += ["--tier", f"type=disk,path={self.disk_path},size={self.disk}"]
        command += self.flags
        return command if self.storage_hangs else list(map(_patient, command))

    def start(self) -> Daemon:
        """Returns when the daemon serves."""
        assert not self.running, "the daemon runs already"
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, env=os.environ | self.env
            )
        patience = time.monotonic() + (0 if self.storage_hangs else _OPENING_WAIT_S)
        wait_until(lambda: self._ready(patience), "the daemon to start", timeout_s=60)
        return self

    def _ready(self, patience: float) -> bool:
        assert self.running, f"the daemon exited:\n{self.log()}"
        try:
            http_get(f"http://{self.metrics_address}/readyz")
        except OSError:
            return False
        status = self.run("status", "--json")
        if status.returncode != 0:
            return False
        tiers = json.loads(status.stdout)["tiers"]
        return time.monotonic() >= patience or not any(map(_is_opening, tiers))

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self) -> int:
        assert self.process is not None, "the daemon was never started"
        return self.process.pid

    def kill(self) -> None:
        """SIGKILL."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def terminate(self) -> int:
        """SIGTERM. Returns the exit status."""
        assert self.process is not None, "the daemon was never started"
        self.process.terminate()
        return self.process.wait(60)

    def restart(self) -> Daemon:
        """SIGKILL, then a start on the same files and ports."""
        self.kill()
        return self.start()

    def freeze(self) -> None:
        """SIGSTOP. Returns when every thread has stopped."""
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        """SIGCONT."""
        os.kill(self.pid, signal.SIGCONT)

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Runs a subcommand, such as `drain`, against this daemon."""
        command = [str(BIN_DIR / "kvloft"), *arguments, "--address", self.address]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    def status(self) -> dict[str, Any]:
        result = self.run("status", "--json", "--timeout", "60s")
        assert result.returncode == 0, result.stderr
        return dict(json.loads(result.stdout))

    def tier(self, kind: str) -> dict[str, Any]:
        """The status of the first tier of type `kind`: "memory" or "disk"."""
        return dict(next(tier for tier in self.status()["tiers"] if tier["type"] == kind))

    def metrics(self) -> dict[str, float]:
        """Each sample by its name and labels, as the endpoint writes them."""
        lines = http_get(f"http://{self.metrics_address}/metrics").splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
        return {series: float(value) for series, value in samples}

    def log(self) -> str:
        """The output of every run so far."""
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def wipe_pool(self) -> None:
        """Empties the memory pool, as a reboot does."""
        assert not self.running, "stop the daemon first"
        shutil.rmtree(self.memory_path)
        self.memory_path.mkdir(mode=0o700)

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.memory_path, ignore_errors=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Daemon:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()
