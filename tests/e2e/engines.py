"""Clients in processes of their own, which a test can kill or stop."""

import multiprocessing
import os
import signal

import oracle
import wire

import kvloft
from kvloft.v1 import kvloft_pb2 as pb

_ANSWER_TIMEOUT_S = 60


def _serve(pipe, kind, arguments):
    instance = kind(*arguments)
    pipe.send("ready")
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(instance, method)(*arguments))


class Remote:
    """`kind(*arguments)` in a child process, which ends with the `with` block."""

    def __init__(self, kind, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, kind, arguments), daemon=True)
        self._process.start()
        theirs.close()
        assert self.receive() == "ready"

    def send(self, method, *arguments):
        self._pipe.send((method, arguments))

    def receive(self):
        assert self._pipe.poll(_ANSWER_TIMEOUT_S), "the engine did not answer"
        return self._pipe.recv()

    def call(self, method, *arguments):
        self.send(method, *arguments)
        return self.receive()

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOWAIT)

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def call_all(remotes, method, *arguments):
    """Calls them at the same time."""
    for remote in remotes:
        remote.send(method, *arguments)
    return [remote.receive() for remote in remotes]


HEADS = 4
HEAD_BYTES = 3 * oracle.KIB
BLOCKS_PER_CHUNK = 2
STATE_BYTES = 8 * oracle.KIB
_BLOCK_COUNT = 64


def open_hybrid(client):
    """A model with attention, whose chunks are ordered by block and head, and a recurrent state."""
    attention = kvloft.Group(BLOCKS_PER_CHUNK * HEADS * HEAD_BYTES)
    return client.open("hybrid", groups=[attention, kvloft.Group(STATE_BYTES, window_chunks=1)])


class Rank:
    """A rank of the hybrid model. It has some of the heads, and the state is replicated.

    `edition` changes every byte, as another engine's rounding may.
    """

    def __init__(self, address, rank, ranks, edition=b""):
        self._client = kvloft.connect(address, timeout=20, rank=rank, ranks=ranks)
        self._cache = open_hybrid(self._client)
        self._ranks, self._edition = ranks, edition
        self._heads = range(rank * HEADS // ranks, (rank + 1) * HEADS // ranks)
        # Head-major here and block-major in a chunk, so that the copies are strided.
        self._attention = kvloft.SharedMemory(len(self._heads) * _BLOCK_COUNT * HEAD_BYTES)
        self._state = kvloft.SharedMemory(_BLOCK_COUNT * STATE_BYTES)
        heads = kvloft.Piece(
            block_stride_bytes=HEAD_BYTES,
            size_bytes=HEAD_BYTES,
            part_offset_bytes=self._heads[0] * HEAD_BYTES,
            repeat=len(self._heads),
            repeat_stride_bytes=_BLOCK_COUNT * HEAD_BYTES,
            part_stride_bytes=HEAD_BYTES,
        )
        state = kvloft.Piece(
            tensor=1, block_stride_bytes=STATE_BYTES, size_bytes=STATE_BYTES, load_only=rank > 0
        )
        self._memory = self._cache.register(
            [self._attention, self._state],
            [
                kvloft.Layout(
                    block_count=_BLOCK_COUNT, pieces=[heads], blocks_per_chunk=BLOCKS_PER_CHUNK
                ),
                kvloft.Layout(block_count=_BLOCK_COUNT, pieces=[state]),
            ],
        )

    def _block_ids(self, chunks, state_positions):
        """Backwards, so that no copy can rely on adjacent blocks."""
        return [
            [_BLOCK_COUNT - 1 - block for block in range(chunks * BLOCKS_PER_CHUNK)],
            [position if position in state_positions else None for position in range(chunks)],
        ]

    def _share(self, key, position, with_state, edition):
        """Where this rank keeps each part of a chunk, and the bytes that belong there."""
        for block in range(BLOCKS_PER_CHUNK):
            block_id = _BLOCK_COUNT - 1 - (position * BLOCKS_PER_CHUNK + block)
            for index, head in enumerate(self._heads):
                offset = (index * _BLOCK_COUNT + block_id) * HEAD_BYTES
                view = memoryview(self._attention)[offset : offset + HEAD_BYTES]
                yield view, oracle.pattern(edition + key + bytes([block, head]), HEAD_BYTES)
        if with_state:
            view = memoryview(self._state)[position * STATE_BYTES : (position + 1) * STATE_BYTES]
            yield view, oracle.pattern(key, STATE_BYTES)

    def store(self, keys, state_positions, store_id):
        for position, key in enumerate(keys):
            for view, data in self._share(key, position, True, self._edition):
                view[:] = data
        blocks = self._block_ids(len(keys), state_positions)
        return self._cache.store(
            keys, self._memory, blocks, slices=self._ranks, store_id=store_id
        ).wait()

    def load(self, keys, lease, editions=(b"",)):
        """The edition of each chunk that arrived, or None for one that is of none of them."""
        for memory in (self._attention, self._state):
            memory[:] = bytes(len(memory))
        last = lease.count - 1
        arrived = self._cache.load(lease, self._memory, self._block_ids(lease.count, {last})).wait()

        def matches(position, edition):
            share = self._share(keys[position], position, position == last, edition)
            return all(bytes(view) == data for view, data in share)

        return [
            next((edition for edition in editions if matches(position, edition)), None)
            for position in range(arrived)
        ]

    def lease(self, keys):
        return self._cache.lookup(keys).share()


class Reader:
    """Reads a Get in two steps."""

    def __init__(self, address):
        self._wire = wire.Wire(address)

    def start_get(self, namespace_id, keys):
        request = pb.GetRequest(namespace_id=namespace_id, keys=b"".join(keys))
        self._stream = self._wire.stubs["Get"](request)
        return len(next(self._stream).data)

    def cancel(self):
        self._stream.cancel()

    def read_on(self):
        return sum(len(message.data) for message in self._stream)
