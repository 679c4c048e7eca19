"""`kv_connector_extra_config`."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args

from kvloft import InvalidArgument, _arguments
from kvloft._address import parse_address
from kvloft._route import CopyPath

Restore = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class Settings:
    address: str | None = None
    token_file: str | None = None
    namespace: str = ""
    weights_id: str = ""
    chunk_tokens: int | None = None
    store_generated_tokens: bool = False
    restore: Restore = "auto"
    copy_path: CopyPath = "auto"
    extensible_kv_cache: bool = False
    timeout_seconds: float = 10.0
    lookup_timeout_seconds: float = 0.5


def check_restore(name: str, value: object) -> Restore:
    if value not in get_args(Restore):
        raise InvalidArgument(f"{name} must be auto, always or never, not {value!r}")
    return cast(Restore, value)


def _copy_path(name: str, value: object) -> object:
    if value not in ("auto", "direct", "staged"):
        raise InvalidArgument(f"{name} must be auto, direct or staged, not {value!r}")
    return value


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "chunk_tokens": lambda name, value: _arguments.integer(name, value, low=1),
    "store_generated_tokens": _arguments.switch,
    "restore": check_restore,
    "copy_path": _copy_path,
    "extensible_kv_cache": _arguments.switch,
    "timeout_seconds": _arguments.seconds,
    "lookup_timeout_seconds": _arguments.seconds,
}


def parse_settings(extra_config: Mapping[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    values: dict[str, Any] = {}
    for name, value in extra_config.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known)}"
            raise InvalidArgument(f"kv_connector_extra_config has no setting {name!r}; {remedy}")
        check = _CHECKS.get(name, _arguments.text)
        values[name] = check(f"kv_connector_extra_config.{name}", value)
    address = parse_address(values.get("address"))
    if not address.socket_path:
        raise InvalidArgument(
            f"the engine shares its memory with the daemon, which {address.text} cannot do; "
            "set kv_connector_extra_config.address to unix://PATH"
        )
    return dataclasses.replace(Settings(**values), address=address.text)
