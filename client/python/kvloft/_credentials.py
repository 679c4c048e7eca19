"""How a client proves who it is. The rules are those of common/credentials.h."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time

import grpc

from kvloft._errors import InvalidArgument

Path = str | os.PathLike[str]

_MAX_FILE_BYTES = 1 << 20
_REREAD_INTERVAL_S = 1.0


class Credentials:
    """Each argument that is `None` comes from the environment. Any thread may call it."""

    def __init__(
        self,
        token_file: Path | None = None,
        tls_ca: Path | None = None,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        tls_server_name: str | None = None,
    ) -> None:
        self._token_file = _setting("token_file", token_file)
        self._ca = _setting("tls_ca", tls_ca)
        self._cert = _setting("tls_cert", tls_cert)
        self._key = _setting("tls_key", tls_key)
        self.server_name = _setting("tls_server_name", tls_server_name)
        self._token = _first_token(self._token_file) if self._token_file else ""
        self._read_at = time.monotonic()

    def token(self) -> str:
        """Reads the file at most once a second, and keeps the last token while it has none."""
        if self._token_file and time.monotonic() >= self._read_at + _REREAD_INTERVAL_S:
            self._read_at = time.monotonic()
            with contextlib.suppress(InvalidArgument):
                self._token = _first_token(self._token_file)
        return self._token

    def tls(self) -> grpc.ChannelCredentials | None:
        """From the files as they are now, or `None` without TLS."""
        if bool(self._cert) != bool(self._key):
            raise InvalidArgument("tls_cert and tls_key belong together; give both or neither")
        if not self._ca and (self._cert or self.server_name):
            raise InvalidArgument("tls_ca is missing; name who vouches for the daemon")
        if not self._ca:
            return None
        own = (_pem(self._key), _pem(self._cert)) if self._cert else ()
        return grpc.ssl_channel_credentials(_pem(self._ca), *own)


def _setting(name: str, value: Path | None) -> str:
    if value is None:
        return os.environ.get(f"KVLOFT_{name.upper()}", "")
    if not isinstance(value, str | os.PathLike):
        raise InvalidArgument(f"{name} must be a string or a path, not {type(value).__name__}")
    return os.fspath(value)


def _read(path: str) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Reading a pipe could hold up the engine.
            raise InvalidArgument(f"{path} is not a regular file; name one")
        with open(path, "rb") as file:
            return file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise InvalidArgument(
            f"cannot read {path}: {error.strerror}; name a file that this user may read"
        ) from None


def _pem(path: str) -> bytes:
    if b"-----END " not in (data := _read(path)):
        raise InvalidArgument(f"{path} has no certificate or key; name a PEM file")
    return data


def _first_token(path: str) -> str:
    lines = (line.strip() for line in _read(path).splitlines())
    token = next((line for line in lines if line and not line.startswith(b"#")), b"")
    if not re.fullmatch(rb"[!-~]{16,4096}", token):
        raise InvalidArgument(
            f"{path} does not start with a token; a token has 16 to 4096 ASCII characters "
            "and no space, as from 'openssl rand -hex 32'"
        )
    return token.decode()
