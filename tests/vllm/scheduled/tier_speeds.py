"""Tiers that are quick or slow next to the engine's steps, whatever the machine's own speed."""

import concurrent.futures
import contextlib
import os
import struct
import time
from unittest import mock

from daemon import BIN_DIR

import kvloft


@contextlib.contextmanager
def quick_tier(engine):
    """What the connector asks in one step is answered before the next, as during a real pass."""
    pending, step = [], engine.step

    def watched(owner, name):
        call = getattr(owner, name)

        def start(*args, **kwargs):
            pending.append(call(*args, **kwargs))
            return pending[-1]

        return mock.patch.object(owner, name, start)

    def step_and_wait():
        step()
        while pending:
            if pending[-1].done():
                pending.pop()
            else:
                time.sleep(0.0002)

    with contextlib.ExitStack() as stack:
        for name in "lookup_async", "prefetch", "load", "store":
            stack.enter_context(watched(kvloft.Cache, name))
        stack.enter_context(watched(concurrent.futures.ThreadPoolExecutor, "submit"))
        # A transfer that ends within a step is short, however long the machine took for the step.
        for limit in "_jobs._SHORT_STORE_S", "_loads._SHORT_WAIT_S":
            stack.enter_context(mock.patch(f"kvloft.vllm.{limit}", 60))
        stack.enter_context(mock.patch.object(engine, "step", step_and_wait))
        yield


class SlowTier:
    """A daemon whose file tier takes as long for a read as `delay` last said."""

    def __init__(self, start_daemon, folder, memory):
        self._controls = folder / "controls"
        self._controls.write_bytes(bytes(24))
        environment = {
            "LD_PRELOAD": str(BIN_DIR / "libslow_storage.so"),
            "KVLOFT_SLOW_CONTROLS": str(self._controls),
            "KVLOFT_SLOW_FOLDER": str(folder / "tier"),
        }
        tier = f"type=fs,path={folder}/tier,size=256MiB,admit=all,timeout=1h"
        self.daemon = start_daemon("--tier", tier, memory=memory, env=environment)

    def delay(self, read_ms):
        with self._controls.open("r+b") as file:
            os.pwrite(file.fileno(), struct.pack("3Q", 0, read_ms, 0), 0)

    def empty_the_pool(self):
        assert self.daemon.run("drain").returncode == 0
        self.daemon.kill()
        self.daemon.wipe_pool()
        self.daemon.start()
