"""The daemon in a container: little shared memory, and system calls that are forbidden."""

import os
import select
import subprocess
import sys

import oracle
import pytest
import wire
from daemon import Daemon, wait_until
from oracle import KIB, MIB, chain

import kvloft
from confined import WithMounts, cgroup_of

# The same on every architecture.
IO_URING_SETUP = 425
PIDFD_OPEN = 434

# Makes system call argv[1] fail with EPERM, and runs the rest of the arguments.
FORBID = """
import ctypes, errno, os, struct, sys
LOAD, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2
steps = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, int(sys.argv[1])),
         (RETURN, 0, 0, FAIL | errno.EPERM), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert prctl(SET_SECCOMP, FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[2], sys.argv[2:])
"""


class WithoutSystemCall(Daemon):
    def __init__(self, number, **options):
        super().__init__(**options)
        self._number = number

    def command(self):
        return [sys.executable, "-c", FORBID, str(self._number), *super().command()]


# Shell commands, in which $0 is the pool's folder.
SMALL_TMPFS = 'mkdir -p "$0" && mount -t tmpfs -o size=32m tmpfs "$0"'
SMALL_CGROUP = cgroup_of(48 * MIB)


def refusal(daemon):
    try:
        result = subprocess.run(
            daemon.command(), capture_output=True, text=True, timeout=20, check=False
        )
    finally:
        daemon.close()
    assert result.returncode == 2, result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("mounts", "cause"),
    [(SMALL_TMPFS, "32 MiB free"), (SMALL_CGROUP, "limit is 48 MiB")],
    ids=["tmpfs", "cgroup"],
)
def test_a_pool_larger_than_its_container_allows_is_refused_at_start_up(mounts, cause):
    message = refusal(WithMounts(mounts, memory="64MiB"))
    assert "memory is 64 MiB" in message
    assert cause in message


def test_a_pool_larger_than_the_machine_is_refused_at_start_up():
    assert "512 TiB" in refusal(Daemon(memory="512TiB"))


def test_a_pool_that_fits_is_unharmed_when_something_else_fills_its_tmpfs():
    with (
        WithMounts(SMALL_TMPFS, memory="24MiB") as daemon,
        kvloft.connect(daemon.address, 20) as client,
    ):
        cache = client.open("model", MIB)
        assert oracle.store(cache, chain("before", 4)) == 4
        filler = f"/proc/{daemon.pid}/root{daemon.memory_path}/filler"
        with open(filler, "wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
            for _ in range(33):
                file.write(bytes(MIB))
        taken = oracle.store(cache, chain("after", 20))
        assert oracle.load(cache, chain("after", 20)) == taken
        assert oracle.load(cache, chain("before", 4)) == 4
        oracle.wait_until_idle(daemon)


def test_the_disk_tier_falls_back_to_threads_where_io_uring_is_forbidden():
    keys = chain("prompt", 16)
    with (
        WithoutSystemCall(IO_URING_SETUP, disk="8MiB") as daemon,
        kvloft.connect(daemon.address, 20) as client,
    ):
        cache = client.open("model", 64 * KIB)
        oracle.store_on_every_tier(client, cache, keys)
        oracle.reboot(daemon)
        assert oracle.load(cache, keys) == 16
        assert "threads" in daemon.tier("disk")["detail"]


def test_a_pipe_tells_of_the_daemons_death_where_pidfds_are_forbidden():
    def readable():
        return select.select([session.exit_fd], [], [], 0)[0]

    with WithoutSystemCall(PIDFD_OPEN) as daemon, wire.Session(daemon.address) as session:
        assert os.readlink(f"/proc/self/fd/{session.exit_fd}").startswith("pipe:")
        daemon.freeze()
        assert not readable()
        daemon.kill()
        wait_until(readable, "the pipe to become readable")
