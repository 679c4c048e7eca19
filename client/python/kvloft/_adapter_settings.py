"""Reads an adapter's settings from the JSON object in which its engine passes them."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvloft import _arguments
from kvloft._address import parse_address
from kvloft._errors import InvalidArgument

Checks = Mapping[str, Callable[[str, Any], object]]
"""For each setting, a function of its name and value that returns the value or raises."""

COMMON_CHECKS: Checks = {
    "address": _arguments.text,
    "token_file": _arguments.text,
    "namespace": _arguments.text,
    "weights_id": _arguments.text,
    "timeout_seconds": _arguments.seconds,
    "lookup_timeout_seconds": _arguments.seconds,
}


def read_settings(
    given: Mapping[str, Any], checks: Checks, where: str, engine_keys: Sequence[str] = ()
) -> dict[str, Any]:
    """The checked values, always with an address.

    `where` names the object for the user, and `engine_keys` are the engine's own entries in it.
    """
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name in checks:
            values[name] = checks[name](f"{where}: {name}", value)
        elif name not in engine_keys:
            close = difflib.get_close_matches(name, [*checks, *engine_keys], n=1)
            remedy = f"did you mean {close[0]}?" if close else f"kvloft takes {', '.join(checks)}"
            raise InvalidArgument(f"{where} has no setting {name!r}; {remedy}")
    address = parse_address(values.get("address"))
    if not address.socket_path:
        raise InvalidArgument(
            f"the engine shares memory with the daemon, which {address.text} cannot do; "
            f"set address in {where} to unix://PATH"
        )
    return values | {"address": address.text}
