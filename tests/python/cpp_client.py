"""The C++ client behind the Python client's interface, so that one test can run against either.

Each object here is a proxy for one in `client_driver`, whose source describes the protocol
(tests/client/driver/driver.cc). Any thread may call them.
"""

import concurrent.futures
import itertools
import json
import queue
import subprocess
import threading
import weakref

from daemon import BIN_DIR

import kvloft

_ERRORS = {
    "CANCELLED": kvloft.Cancelled,
    "DEADLINE_EXCEEDED": kvloft.Unavailable,
    "PERMISSION_DENIED": kvloft.PermissionDenied,
    "RESOURCE_EXHAUSTED": kvloft.ResourceExhausted,
    "STILL_CLAIMED": kvloft.LoadClaimed,
    "UNAVAILABLE": kvloft.Unavailable,
}
_REPLY_TIMEOUT_S = 120


class CppLibrary:
    """Stands in for the module `kvloft`. A `with` block ends the driver, and checks its exit."""

    def __init__(self):
        program = BIN_DIR / "client_driver"
        assert program.exists(), f"{program} is missing; ./dev test builds it"
        self._process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._tags = itertools.count(1)
        self._replies = {}
        self._commands = queue.SimpleQueue()  # It takes no lock, so a finalizer may use it.
        for target in self._write_commands, self._read_replies:
            threading.Thread(target=target, daemon=True).start()

    def connect(self, address, timeout=5):
        handle = self.call("connect", 0, int(1000 * timeout), payload=address.encode())
        return Client(self, handle)

    def send(self, verb, handle, *numbers, payload=b""):
        """Returns a future of the reply's code and payload."""
        tag, reply = next(self._tags), concurrent.futures.Future()
        self._replies[tag] = reply
        line = " ".join(map(str, [tag, len(payload), verb, handle, *numbers]))
        self._commands.put(f"{line}\n".encode() + payload)
        return reply

    def call(self, *arguments, **options):
        code, payload = self.send(*arguments, **options).result(_REPLY_TIMEOUT_S)
        if code == "OK":
            return payload
        message = payload.decode()
        if _ERRORS.get(code) is kvloft.Unavailable:  # Python has one error for the two codes.
            assert ("did not answer" in message) == (code == "DEADLINE_EXCEEDED"), (code, message)
        raise _ERRORS.get(code, AssertionError)(f"{code}: {message}")

    def _write_commands(self):
        with self._process.stdin as commands:
            for command in iter(self._commands.get, None):
                commands.write(command)
                commands.flush()

    def _read_replies(self):
        with self._process.stdout as replies:
            for line in replies:
                tag, code, size = line.decode().split()
                self._replies.pop(int(tag)).set_result((code, replies.read(int(size))))
        for reply in list(self._replies.values()):
            reply.set_exception(AssertionError("the driver has exited"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._commands.put(None)
        try:
            assert self._process.wait(_REPLY_TIMEOUT_S) == 0
        finally:
            self._process.kill()


class _Proxy:
    """The C++ object is destroyed by `close`, a `with` block, or garbage collection."""

    def __init__(self, library, handle, parent=None):
        self.library, self.handle = library, int(handle)
        self._drop = weakref.finalize(self, library.send, "drop", self.handle)
        self._children = weakref.WeakSet()
        if parent is not None:
            parent._children.add(self)

    def call(self, verb, *numbers, payload=b""):
        return self.library.call(verb, self.handle, *numbers, payload=payload)

    def close(self):
        """Also destroys the caches, buffers and hits that came from this object."""
        for child in list(self._children):
            child.close()
        if dropped := self._drop():
            dropped.result(_REPLY_TIMEOUT_S)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Client(_Proxy):
    def open(self, name, chunk_bytes, chunk_tokens):
        handle = self.call("open", chunk_bytes, chunk_tokens, payload=name.encode())
        cache = Cache(self.library, handle, self)
        cache.name, cache.chunk_bytes, cache.chunk_tokens = name, chunk_bytes, chunk_tokens
        return cache

    def drain(self):
        self.call("drain")

    def status(self):
        return json.loads(self.call("status"))


class Cache(_Proxy):
    def keys(self, token_ids):
        return kvloft.chain_keys(token_ids, self.chunk_tokens)

    def host_buffer(self, slots):
        return HostBuffer(self.library, self.call("buffer", slots), self)

    def lookup(self, keys):
        return Hit(self.library, self.call("lookup", payload=b"".join(keys)), self)

    def store(self, keys, buffer, slots):
        handle = self.call("store", buffer.handle, *slots, payload=b"".join(keys))
        return Transfer(self.library, handle)

    def put(self, keys, chunks):
        payload = b"".join([*keys, *chunks])
        return int(self.call("put", len(keys), self.chunk_bytes, payload=payload))

    def get(self, keys):
        data, size = self.call("get", payload=b"".join(keys)), self.chunk_bytes
        return [data[at : at + size] for at in range(0, len(data), size)]


class HostBuffer(_Proxy):
    def __getitem__(self, slot):
        """A copy of the slot's bytes."""
        return self.call("read", slot)

    def __setitem__(self, slot, chunk):
        self.call("write", slot, payload=chunk)


class Hit(_Proxy):
    @property
    def count(self):
        return int(self.call("count"))

    def load(self, buffer, slots):
        return Transfer(self.library, self.call("load", buffer.handle, *slots))


class Transfer(_Proxy):
    def wait(self):
        try:
            return int(self.call("wait"))
        except kvloft.LoadClaimed as error:
            raise _LoadClaimed(str(error), self) from None

    def done(self):
        is_free, is_done = self.blocks_free(), self.call("done") == b"1"
        assert is_done or not is_free, "the blocks of a running transfer are said to be free"
        return is_done

    def cancel(self):
        self.call("cancel")
        return self.blocks_free()

    def blocks_free(self, timeout=0):
        return self.call("blocks_free", int(1000 * timeout)) == b"1"

    @property
    def reason(self):
        return self.call("reason").decode()


class _LoadClaimed(kvloft.LoadClaimed):
    def __init__(self, message, transfer):
        super().__init__(message)
        self.blocks_free = transfer.blocks_free
