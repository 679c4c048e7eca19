"""Daemons under the limits of a container."""

import contextlib
import os
import random
import resource
import shutil
import subprocess

import pytest
from daemon import Daemon


def cgroup_of(limit_bytes):
    """Mounts that have only the files that state a memory limit, as cgroup v2 and v1 name them."""
    return (
        "mount -t tmpfs tmpfs /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory"
        f" && echo {limit_bytes} > memory.max && cp memory.max memory/memory.limit_in_bytes"
    )


class WithMounts(Daemon):
    """`mounts` runs before it, in a mount namespace that only it can see."""

    UNSHARE = ("unshare", "--mount", "--map-root-user")

    def __init__(self, mounts, **options):
        self._mounts = mounts
        probe = [*self.UNSHARE, "mount", "-t", "tmpfs", "tmpfs", "/tmp"]
        if not shutil.which("unshare") or subprocess.run(probe, check=False).returncode != 0:
            pytest.skip("this process may not mount a tmpfs in a namespace of its own")
        super().__init__(**options)

    def command(self):
        script = f'({self._mounts}) && exec "$@"'
        return [*self.UNSHARE, "sh", "-c", script, str(self.memory_path), *super().command()]


class WithThreadLimit(Daemon):
    """RLIMIT_NPROC applies to it, and is `threads` at its start if that is set.

    The limit does not bind root, so root's daemon runs as a user that has no other process.
    """

    def __init__(self, *flags, **options):
        self._as_user, self.threads = [], None
        if os.geteuid() == 0:
            user = random.SystemRandom().randrange(40000, 60000)
            self._as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
            # It must still reach root's files, and the memory of the stand-in CUDA driver.
            rights = "+dac_override,+sys_ptrace"
            self._as_user += [f"--inh-caps={rights}", f"--ambient-caps={rights}"]
        if subprocess.run([*self._as_user, "true"], check=False).returncode != 0:
            pytest.skip("this process may not act as another user")
        super().__init__(*flags, **options)
        if self._as_user:
            for folder in filter(os.path.exists, (self.folder, self.memory_path)):
                os.chown(folder, user, user)

    def command(self):
        limit = ["prlimit", f"--nproc={self.threads}:"] if self.threads else []
        return [*self._as_user, *limit, *super().command()]

    @contextlib.contextmanager
    def out_of_threads(self):
        """The threads that it has go on, and no other can start."""
        prlimit = [*self._as_user, "prlimit", f"--pid={self.pid}"]
        subprocess.run([*prlimit, "--nproc=1:"], check=True)
        yield
        usual = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        subprocess.run([*prlimit, f"--nproc={usual}:"], check=True)
