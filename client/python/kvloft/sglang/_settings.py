"""`--hicache-storage-backend-extra-config`."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvloft import InvalidArgument, _arguments
from kvloft._address import parse_address

FLAG = "--hicache-storage-backend-extra-config"

# SGLang reads these from the same object, and leaves some of them in it.
_SGLANG_KEYS = (
    "allocator",
    "backend_name",
    "class_name",
    "file_storage_path",
    "hicache_storage_pass_prefix_keys",
    "interface_v1",
    "module_path",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
)


@dataclass(frozen=True)
class Settings:
    address: str | None = None
    token_file: str | None = None
    namespace: str = ""
    weights_id: str = ""
    timeout_seconds: float = 10.0
    lookup_timeout_seconds: float = 0.5


def parse_settings(extra_config: Mapping[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    values: dict[str, Any] = {}
    for name, value in extra_config.items():
        if name in known:
            check = _arguments.seconds if name.endswith("_seconds") else _arguments.text
            values[name] = check(f"{name} in {FLAG}", value)
        elif name not in _SGLANG_KEYS:
            close = difflib.get_close_matches(name, [*known, *_SGLANG_KEYS], n=1)
            remedy = f"did you mean {close[0]}?" if close else f"kvloft takes {', '.join(known)}"
            raise InvalidArgument(f"{FLAG} has no setting {name!r}; {remedy}")
    address = parse_address(values.get("address"))
    if not address.socket_path:
        raise InvalidArgument(
            f"the engine shares memory with the daemon, which {address.text} cannot do; "
            f"set address in {FLAG} to unix://PATH"
        )
    return dataclasses.replace(Settings(**values), address=address.text)
