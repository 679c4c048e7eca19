"""A daemon from a package, and the main job on it."""

import os
import shutil
import subprocess
import sys

from daemon import Daemon
from roots import HERE, call


class InstalledDaemon(Daemon):
    """`program(daemon)` gives the words that stand for `kvloft`. It has a disk tier."""

    def __init__(self, program, *flags, uid=0, disk="64MiB"):
        super().__init__(*flags, disk=disk)
        self.uid = uid
        self.program = program(self)

    def command(self):
        return [*self.program, *super().command()[1:]]

    def start(self):
        for folder in (self.folder, self.memory_path):
            os.chown(folder, self.uid, self.uid)
        return super().start()

    def run(self, *arguments):
        command = [*self.program, *arguments, "--address", self.address]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)


def daemon_in(root, program, *flags, uid=0, **options):
    """`program` is a list of words."""
    return InstalledDaemon(
        lambda daemon: [*root.prefix(daemon.folder, uid), *program], *flags, uid=uid, **options
    )


def run_main_job(daemon, python=(sys.executable,), tier="disk"):
    """Stores a prompt, empties the pool as a reboot does, and loads the prompt from the tier."""
    engine = [*python, shutil.copy(HERE / "engine.py", daemon.folder), daemon.address]
    call(*engine, "store")
    assert daemon.run("drain").returncode == 0
    assert daemon.terminate() == 0, daemon.log()
    daemon.wipe_pool()
    daemon.start()
    call(*engine, "load")
    assert daemon.tier(tier)["hit_tokens"] == 16 * 256
    # The daemon's user made the socket, and so the test did run it as that user.
    assert daemon.socket_path.stat().st_uid == daemon.uid
