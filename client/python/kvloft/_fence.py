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

from kvloft._errors import ResourceExhausted

SLOTS = 1024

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


class FencePage:
    """Takes ownership of both descriptors. Lives as long as any transfer that used it."""

    def __init__(self, page_fd: int, pidfd: int) -> None:
        self._pidfd = pidfd
        self._pid = os.getpid()
        weakref.finalize(self, os.close, pidfd).atexit = False
        try:
            self._words = memoryview(mmap.mmap(page_fd, SLOTS * 16)).cast("Q")
        except OSError as error:
            raise ResourceExhausted(
                f"cannot map the fence page: {error.strerror}; raise the open file limit"
            ) from error
        finally:
            os.close(page_fd)
        self._lock = threading.Lock()
        self._idle = collections.deque(range(SLOTS))
        self._generations = itertools.count(1)

    def begin(self) -> tuple[int, int]:
        """A slot, and the generation now written there. Pass the slot to `end` exactly once."""
        with self._lock:
            for _ in range(len(self._idle)):
                slot = self._idle.popleft()
                if self._words[2 * slot + 1] == 0:
                    generation = self._words[2 * slot] = next(self._generations)
                    return slot, generation
                self._idle.append(slot)
        raise ResourceExhausted(f"a client has at most {SLOTS} transfers under way; wait for some")

    def end(self, slot: int) -> None:
        """After this the daemon starts no batch of the slot's load, and publishes no later read."""
        if os.getpid() != self._pid:
            return  # The page is shared with the parent, whose transfer this is.
        self._words[2 * slot] = 0
        full_barrier()
        with self._lock:
            self._idle.append(slot)

    def is_quiet(self, slot: int) -> bool:
        """After `end`: whether no copy of that load can land any more."""
        quiet = self._words[2 * slot + 1] == 0 or self._daemon_exited()
        full_barrier()  # The caller's next use of the blocks comes after the daemon's last.
        return quiet

    def _daemon_exited(self) -> bool:
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(0))
