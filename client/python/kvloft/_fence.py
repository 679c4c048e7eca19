"""The client's side of the fence page (docs/protocol.md). Any thread may call it.

The page is shared memory through which a client revokes a transfer, even from a frozen daemon. Each
transfer has a slot of two words. The client writes the transfer's generation into the first, and
zeroes it to revoke the transfer. The daemon counts its claims, which are the batches that it is
copying into the client's memory, in the second.
"""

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
# Nothing wakes a thread when a load makes progress, so a waiting thread polls this often.
PROGRESS_POLL_S = 0.05

_libc = ctypes.PyDLL(None)  # PyDLL does not release the GIL, since these calls take nanoseconds.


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
    """How many batches it has copied. This also grows while an earlier chunk is still awaited."""


class FencePage:
    """Owns both descriptors, and lives as long as any transfer that has used it."""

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
        """Returns a free slot and its new generation. Pass the slot to `end` exactly once."""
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
        """Call it only between `begin` and `end`, since the slot then goes to another transfer."""
        progress = Progress(self._progress[2 * slot], self._progress[2 * slot + 1])
        full_barrier()  # The caller reads the chunks after the word that says they have arrived.
        return progress

    def end(self, slot: int) -> Progress:
        """Revokes the slot's transfer, and returns how far a load had come.

        Afterwards the daemon starts no further batch of a load, and publishes nothing that it reads
        for a store.
        """
        if os.getpid() != self._pid:
            return Progress()  # The page is shared with the parent, whose transfer this is.
        self._words[2 * slot] = 0
        full_barrier()
        progress = self.progress(slot)
        with self._lock:
            self._idle.append(slot)
        return progress

    def is_quiescent(self, slot: int) -> bool:
        """Whether the daemon has stopped writing to the load's blocks. Call it after `end`."""
        quiescent = self._words[2 * slot + 1] == 0 or self._daemon_exited()
        full_barrier()  # The caller's next use of the blocks comes after the daemon's last.
        return quiescent

    def _daemon_exited(self) -> bool:
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(0))
