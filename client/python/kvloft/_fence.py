"""The client's side of the fence page (docs/protocol.md). Any thread may call it."""

from __future__ import annotations

import collections
import ctypes
import itertools
import mmap
import os
import select
import threading
import weakref
from typing import NamedTuple

from kvloft._errors import ResourceExhausted

SLOTS = 1024
# Nothing wakes a thread when a load's progress changes, so one that waits looks this often.
PROGRESS_POLL_S = 0.05

_libc = ctypes.PyDLL(None)  # Keeps the GIL: these calls take nanoseconds.


def full_barrier() -> None:
    """Orders this thread's earlier loads and stores before its later ones, for every observer.

    It releases a spin lock and takes it again. On x86, taking it is a locked instruction, which
    is a full barrier. On Armv8, earlier accesses are ordered before the store-release, that before
    any later load-acquire (an exclusive or atomic one is never the weaker LDAPR), and that before
    later accesses. Either half alone would not do there. A mutex would not do either: glibc skips
    its atomic instructions in a process that has one thread.
    """
    lock = ctypes.byref(ctypes.c_int())
    _libc.pthread_spin_init(lock, 1)
    _libc.pthread_spin_lock(lock)
    _libc.pthread_spin_unlock(lock)
    _libc.pthread_spin_lock(lock)


class Progress(NamedTuple):
    """How far the daemon has come with a load."""

    arrived: int = 0
    """The leading chunks that it has copied, and will not write again."""
    batches: int = 0
    """Grows with every copy, also with one of later chunks."""


class FencePage:
    """Takes ownership of both descriptors. Lives as long as any transfer that used it."""

    def __init__(self, page_fd: int, pidfd: int) -> None:
        self._pidfd = pidfd
        self._pid = os.getpid()
        weakref.finalize(self, os.close, pidfd).atexit = False
        try:
            self._words = memoryview(mmap.mmap(page_fd, 0)).cast("Q")
        except OSError as error:
            raise ResourceExhausted(
                f"cannot map the fence page: {error.strerror}; raise the open file limit"
            ) from error
        finally:
            os.close(page_fd)
        # The page of an earlier release's daemon ends with the slots. Its loads show no progress.
        self._progress = self._words[2 * SLOTS :] or memoryview(bytearray(SLOTS * 16)).cast("Q")
        self._lock = threading.Lock()
        self._idle = collections.deque(range(SLOTS))
        self._generations = itertools.count(1)

    def begin(self) -> tuple[int, int]:
        """A slot, and the generation now written there. Pass the slot to `end` exactly once."""
        with self._lock:
            for _ in range(len(self._idle)):
                slot = self._idle.popleft()
                if self._words[2 * slot + 1] == 0:
                    self._progress[2 * slot] = self._progress[2 * slot + 1] = 0
                    generation = self._words[2 * slot] = next(self._generations)
                    return slot, generation
                self._idle.append(slot)
        raise ResourceExhausted(f"a client has at most {SLOTS} transfers under way; wait for some")

    def progress(self, slot: int) -> Progress:
        """Only between `begin` and `end`, since the slot serves another transfer afterwards."""
        progress = Progress(self._progress[2 * slot], self._progress[2 * slot + 1])
        full_barrier()  # The caller reads the chunks after the word that says they have arrived.
        return progress

    def end(self, slot: int) -> Progress:
        """After this the daemon starts no batch of the slot's load, and publishes no later read.

        Returns how far a load had come by then.
        """
        if os.getpid() != self._pid:
            return Progress()  # The page is shared with the parent, whose transfer this is.
        self._words[2 * slot] = 0
        full_barrier()
        progress = self.progress(slot)
        with self._lock:
            self._idle.append(slot)
        return progress

    def is_quiet(self, slot: int) -> bool:
        """After `end`: whether no copy of that load can land any more."""
        quiet = self._words[2 * slot + 1] == 0 or self._daemon_exited()
        full_barrier()  # The caller's next use of the blocks comes after the daemon's last.
        return quiet

    def _daemon_exited(self) -> bool:
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(0))
