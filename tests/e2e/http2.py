"""gRPC by hand over a Unix socket, for what no library does: half a message, or never reading."""

import collections
import fcntl
import socket
import sys
import termios

import wire

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_INITIAL_WINDOW, _MAX_FRAME = 4, 5
_DEFAULT_WINDOW_BYTES = 65535
LARGEST_WINDOW_BYTES = 2**31 - 1


def framed(message, announced_bytes=None):
    return b"\0" + (announced_bytes or len(message)).to_bytes(4, "big") + message


class Http2:
    """It reads only when it may not send. The daemon may send `window_bytes` on each stream."""

    def __init__(self, path, window_bytes):
        self.reset = set()
        self._last_stream = -1
        self._initial_bytes, self._frame_bytes = _DEFAULT_WINDOW_BYTES, 16384
        self._credit_bytes = collections.Counter()  # By stream, beyond its initial window.
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(wire.TIMEOUT_S)
        self._socket.connect(str(path))
        self._frames = self._socket.makefile("rb")
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(_SETTINGS, 0, 0, bytes([0, _INITIAL_WINDOW]) + window_bytes.to_bytes(4, "big"))
        more_bytes = LARGEST_WINDOW_BYTES - _DEFAULT_WINDOW_BYTES
        self._send(_WINDOW_UPDATE, 0, 0, more_bytes.to_bytes(4, "big"))
        self._receive()  # The daemon's settings.

    def call(self, method, data, end=True):
        """Sends `data` on a new stream, unless the daemon resets that first."""
        stream = self._last_stream = self._last_stream + 2
        headers = {":method": "POST", ":scheme": "http", ":path": f"/kvloft.v1.{method}"}
        headers |= {":authority": "x", "te": "trailers", "content-type": "application/grpc"}
        block = "".join(
            f"\0{len(name):c}{name}{len(text):c}{text}" for name, text in headers.items()
        )
        self._send(_HEADERS, _END_HEADERS, stream, block.encode())
        rest = memoryview(data)
        while rest and stream not in self.reset:
            size_bytes = min(
                len(rest),
                self._frame_bytes,
                self._credit_bytes[0] + _DEFAULT_WINDOW_BYTES,
                self._credit_bytes[stream] + self._initial_bytes,
            )
            if size_bytes <= 0:
                self._receive()
                continue
            part, rest = rest[:size_bytes], rest[size_bytes:]
            self._send(_DATA, _END_STREAM if end and not rest else 0, stream, part)
            self._credit_bytes.subtract({0: size_bytes, stream: size_bytes})

    def unread_bytes(self):
        return int.from_bytes(fcntl.ioctl(self._socket, termios.FIONREAD, bytes(4)), sys.byteorder)

    def _send(self, kind, flags, stream, payload=b""):
        head = len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big")
        self._socket.sendall(head)
        self._socket.sendall(payload)

    def _receive(self):
        if len(head := self._frames.read(9)) < 9:
            raise ConnectionError("the daemon closed the connection")
        payload = self._frames.read(int.from_bytes(head[:3], "big"))
        kind, acknowledges, stream = head[3], head[4] & _ACK, int.from_bytes(head[5:], "big")
        if kind == _WINDOW_UPDATE:
            self._credit_bytes[stream] += int.from_bytes(payload, "big")
        elif kind == _RESET:
            self.reset.add(stream)
        elif kind == _PING and not acknowledges:
            self._send(_PING, _ACK, 0, payload)
        elif kind == _SETTINGS and not acknowledges:
            pairs = (payload[at : at + 6] for at in range(0, len(payload), 6))
            values = {
                int.from_bytes(pair[:2], "big"): int.from_bytes(pair[2:], "big") for pair in pairs
            }
            self._initial_bytes = values.get(_INITIAL_WINDOW, self._initial_bytes)
            self._frame_bytes = values.get(_MAX_FRAME, self._frame_bytes)
            self._send(_SETTINGS, _ACK, 0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._frames.close()
        self._socket.close()
