"""What a request asks of the cache, under "kvloft" in its `kv_transfer_params`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from kvloft import InvalidArgument, _arguments
from kvloft.vllm._settings import Restore, check_restore
from kvloft.vllm._support import logger


@dataclass(frozen=True)
class Hints:
    restore: Restore
    store: bool = True
    keep_seconds: float = 0


def read_hints(request: Any, restore: Restore) -> Hints:
    """Never raises. A request with invalid hints is not stored, as it may have asked for that."""
    params = request.kv_transfer_params
    given = params.get("kvloft") if isinstance(params, dict) else None
    if given is None:
        return Hints(restore)
    try:
        if not isinstance(given, dict) or not given.keys() <= {"restore", "store", "keep_seconds"}:
            raise InvalidArgument("it must be an object of restore, store and keep_seconds")
        return Hints(
            check_restore("restore", given.get("restore", restore)),
            _arguments.switch("store", given.get("store", True)),
            _arguments.number("keep_seconds", given.get("keep_seconds", 0)),
        )
    except InvalidArgument as error:
        _warn_once(str(error).partition(", not ")[0])
        return Hints(restore, store=False)


@functools.cache  # There are few messages, since none has the client's value.
def _warn_once(message: str) -> None:
    logger.warning(
        "kvloft: a request with a wrong kv_transfer_params.kvloft is not stored: %s", message
    )
