"""A daemon and an engine as different users, and as one user who may lock little memory.

The driver may refuse to share or to pin memory there. That is an answer and no failure, as long as
every byte comes back by some path. It needs root, to become those users.
"""

import ctypes
import multiprocessing
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

from daemon import Daemon
from findings import case, finish, report
from torch_round_trip import round_trips

ROOT, FIRST, SECOND = 0, 54321, 54322
PR_SET_DUMPABLE = 4
# The daemon's user, the engine's, and their RLIMIT_MEMLOCK in bytes if it is lowered.
CASES = {
    "one user": (FIRST, FIRST, None),
    "two users": (FIRST, SECOND, None),
    "only the daemon is root": (ROOT, SECOND, None),
    "only the engine is root": (FIRST, ROOT, None),
    "one user, RLIMIT_MEMLOCK of 64 KiB": (FIRST, FIRST, 64 << 10),  # It would not bind root.
}


class _UsersDaemon(Daemon):
    def __init__(self, user: int, memlock_bytes: int | None) -> None:
        super().__init__("--socket-mode", "666", memory="256MiB")
        self._prefix = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        if memlock_bytes is not None:
            self._prefix += ["prlimit", f"--memlock={memlock_bytes}"]
        self.folder.chmod(0o755)
        for folder in filter(os.path.exists, (self.folder, self.memory_path)):
            os.chown(folder, user, user)

    def command(self) -> list[str]:
        return self._prefix + super().command()


def _become(user: int, memlock_bytes: int | None) -> None:
    if memlock_bytes is not None:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock_bytes, memlock_bytes))
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    # A change of user hides the process's files in /proc, unlike those of one that the user starts.
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _check(name: str, daemon_user: int, engine_user: int, memlock_bytes: int | None) -> None:
    # This process never starts CUDA or gRPC, so a fork of it can.
    fork = multiprocessing.get_context("fork")
    with (
        _UsersDaemon(daemon_user, memlock_bytes) as daemon,
        ProcessPoolExecutor(1, fork, _become, (engine_user, memlock_bytes)) as engine,
    ):
        for copy_path in ("auto", "staged") if memlock_bytes else ("auto",):
            with case(f"{name}, {copy_path}"):
                outcome = engine.submit(round_trips, daemon.address, copy_path).result()
                report("users", case=name, cannot_pin="cannot pin" in daemon.log(), **outcome)
        print(daemon.log())


def main() -> None:
    if os.geteuid() != ROOT:
        sys.exit("run this part as root, which can become other users")
    for name, settings in CASES.items():
        with case(name):
            _check(name, *settings)
    finish()


if __name__ == "__main__":
    main()
