"""Valkey with a value for each chunk, and nothing saved.

Its client libraries copy a value several times. This speaks the protocol itself, straight out of
and into the engine's blocks.
"""

from __future__ import annotations

import socket
from pathlib import Path

from suite.peers import VALKEY
from suite.processes import Failure, scratch_folder, server
from suite.system import Prompt, Setup, System, pieces, private_layers

_MAX_BUFFERS = 1024  # Of one sendmsg.
_GETS_AHEAD = 2


def _command(verb: bytes, key: bytes, more_words: int = 0) -> bytes:
    return b"*%d\r\n$%d\r\n%s\r\n$%d\r\n%s\r\n" % (2 + more_words, len(verb), verb, len(key), key)


class Valkey(System):
    def __init__(self, setup: Setup) -> None:
        self._geometry = setup.geometry
        self.layers = private_layers(setup.geometry)
        folder = setup.stack.enter_context(scratch_folder(Path("/tmp")))
        path = folder / "valkey.sock"
        command = [VALKEY.folder / "bin/valkey-server", "--port", 0, "--unixsocket", path]
        command += ["--dir", folder, "--save", "", "--appendonly", "no"]
        setup.stack.enter_context(server("Valkey", command, path))
        self._socket = setup.stack.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self._socket.connect(str(path))

    def _chunks(self, blocks: list[int]) -> list[list[memoryview]]:
        step, size_bytes = self._geometry.blocks_per_chunk, self._geometry.block_bytes
        starts = range(0, len(blocks), step)
        return [pieces(self.layers, size_bytes, blocks[start : start + step]) for start in starts]

    def _receive(self, size_bytes: int) -> bytes:
        return self._socket.recv(size_bytes, socket.MSG_WAITALL)

    def _expect(self, reply: bytes) -> None:
        if (received := self._receive(len(reply))) != reply:
            raise Failure(f"Valkey answered {received[:80]!r}")

    def store(self, prompt: Prompt, blocks: list[int]) -> None:
        for key, views in zip(prompt.keys, self._chunks(blocks), strict=True):
            self._socket.sendall(_command(b"SET", key, 1) + b"$%d\r\n" % self._geometry.chunk_bytes)
            for start in range(0, len(views), _MAX_BUFFERS):
                self._socket.sendmsg(views[start : start + _MAX_BUFFERS])
            self._socket.sendall(b"\r\n")
        self._expect(b"+OK\r\n" * len(prompt.keys))

    def lookup(self, prompt: Prompt) -> int:
        """One EXISTS, which counts the keys. That tells a prefix only if none is missing."""
        start = _command(b"EXISTS", prompt.keys[0], len(prompt.keys) - 1)[:-2]
        self._socket.sendall(b"\r\n$16\r\n".join([start, *prompt.keys[1:]]) + b"\r\n")
        return int(self._socket.recv(32)[1:])

    def load(self, prompt: Prompt, blocks: list[int]) -> None:
        requests = [_command(b"GET", key) for key in prompt.keys]
        self._socket.sendall(b"".join(requests[:_GETS_AHEAD]))
        for index, views in enumerate(self._chunks(blocks), _GETS_AHEAD):
            self._expect(b"$%d\r\n" % self._geometry.chunk_bytes)
            for start in range(0, len(views), _MAX_BUFFERS):
                self._socket.recvmsg_into(
                    views[start : start + _MAX_BUFFERS], 0, socket.MSG_WAITALL
                )
            self._expect(b"\r\n")
            self._socket.sendall(b"".join(requests[index : index + 1]))

    def forget(self, prompt: Prompt) -> None:
        self._socket.sendall(b"".join(_command(b"DEL", key) for key in prompt.keys))
        self._expect(b":1\r\n" * len(prompt.keys))
