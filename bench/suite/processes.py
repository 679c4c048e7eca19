"""Servers and folders that last as long as a `with` block, and the network that they run in."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
BIN_DIR = Path(os.environ.get("KVLOFT_BIN_DIR") or ROOT / "build/bin")
PEERS_DIR = ROOT / "build/peers"
CORES = len(os.sched_getaffinity(0))

# For every child: this package and the client, and no reports of usage.
ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT / 'bench'}:{ROOT / 'client/python'}",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "LMCACHE_LOG_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class Failure(Exception):
    """Why something could not be measured, in a sentence for the table."""


def exit_on_signals() -> None:
    """Lets `with` blocks clean up, undisturbed by a second signal."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def leave(number: int, _: object) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in numbers:
        signal.signal(number, leave)


def leave_the_network() -> None:
    """Moves this process, which must have one thread, to a network that has only loopback.

    No setting keeps Mooncake's client, or torch's, from listening on every interface.
    """
    user, group = os.geteuid(), os.getegid()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if user else 0)) != 0:
        raise Failure(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kvloft-bench-", dir=parent.resolve()) as path:
        yield Path(path)


def log_file() -> IO[bytes]:
    return tempfile.NamedTemporaryFile(prefix="kvloft-bench-")


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def wait_until(condition: Callable[[], object], what: str, pause_s: float = 0.02) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"timed out waiting for {what}")
        time.sleep(pause_s)


def last_error(log: IO[bytes]) -> str:
    """The last line that names an error, or else the last line."""
    lines = Path(log.name).read_text(errors="replace").strip().splitlines() or ["no message"]
    errors = [line for line in lines if "Error: " in line or "Exception: " in line]
    # vLLM ends by pointing to the cause above.
    causes = [line for line in errors if "root cause above" not in line]
    return (causes or lines)[-1].strip()


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextlib.contextmanager
def server(
    name: str,
    command: Sequence[object],
    address: int | Path,
    environment: Mapping[str, str] | None = None,
) -> Iterator[int]:
    """Yields its process id, once it accepts connections on that port or socket."""
    with log_file() as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **ENVIRONMENT, **(environment or {})},
        )

        def accepts() -> bool:
            if process.poll() is not None:
                raise Failure(f"{name} did not start: {last_error(log)}")
            is_port = isinstance(address, int)
            with socket.socket(socket.AF_INET if is_port else socket.AF_UNIX) as probe:
                return probe.connect_ex(("127.0.0.1", address) if is_port else str(address)) == 0

        try:
            wait_until(accepts, f"{name} to start")
            yield process.pid
        finally:
            stop(process)
