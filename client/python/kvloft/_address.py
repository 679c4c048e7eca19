"""Where the daemon listens. The rules are those of common/address.h."""

from __future__ import annotations

import os
import re
import urllib.parse
from dataclasses import dataclass

from kvloft._errors import InvalidArgument, PermissionDenied

_SYSTEM_FOLDER = "/run/kvloft"
_USER_FOLDER = "/tmp/kvloft-{uid}"
_MAX_SOCKET_PATH_BYTES = 107


@dataclass(frozen=True)
class Address:
    text: str
    socket_path: str = ""  # Empty for TCP.

    @property
    def grpc_target(self) -> str:
        if self.socket_path:
            return "unix://" + urllib.parse.quote(os.fsencode(self.socket_path))
        return "dns:///" + self.text

    @property
    def descriptor_socket_path(self) -> str:
        return self.socket_path + ".fd"

    def check_access(self) -> None:
        """Checks who owns the socket's folder. It may appear at any time, so call this often."""
        folder = os.path.dirname(self.socket_path)
        if folder == _USER_FOLDER.format(uid=os.geteuid()) and os.path.lexists(folder):
            # Any user can create this folder, and their socket would be handed the engine's memory.
            owner = os.lstat(folder).st_uid
            if owner != os.geteuid():
                raise PermissionDenied(
                    f"{folder} belongs to user {owner}; remove it, or set KVLOFT_ADDRESS"
                )
        if not self.socket_path:
            return
        try:
            os.stat(self.socket_path)
            allowed = os.access(self.socket_path, os.W_OK, effective_ids=True)
        except OSError as error:
            allowed = not isinstance(error, PermissionError)
        if not allowed and not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
            raise PermissionDenied(f"this user may not use {self.socket_path}; check its mode")


def parse_address(text: str | None) -> Address:
    """`None` stands for $KVLOFT_ADDRESS, or else the default socket."""
    if text is None:
        text = os.environ.get("KVLOFT_ADDRESS") or _default_socket()
    if isinstance(text, str):
        if unix := re.fullmatch(r"unix:(?://)?([^\0]*)", text):
            return _unix_address(unix[1])
        if (tcp := re.fullmatch(r"[^/\s]+:([0-9]{1,5})", text)) and int(tcp[1]) < 2**16:
            return Address(text)
    raise InvalidArgument(f"{text!r} is not an address; write unix://PATH or HOST:PORT")


def _unix_address(path: str) -> Address:
    if not path or path.endswith("/"):
        raise InvalidArgument(
            f"'unix://{path}' names no socket file; write it like unix:///run/kvloft/kvloft.sock"
        )
    if not os.path.isabs(path):
        path = os.path.join(os.getcwd(), path)
    address = Address("unix://" + path, path)
    excess = len(os.fsencode(address.descriptor_socket_path)) - _MAX_SOCKET_PATH_BYTES
    if excess > 0:
        raise InvalidArgument(
            f"the socket path {path} is too long; shorten it by {excess} characters"
        )
    return address


def _default_socket() -> str:
    system = f"{_SYSTEM_FOLDER}/kvloft.sock"
    if os.geteuid() == 0 or os.access(_SYSTEM_FOLDER, os.W_OK) or os.access(system, os.W_OK):
        return f"unix://{system}"
    return f"unix://{_USER_FOLDER.format(uid=os.geteuid())}/kvloft.sock"
