"""Validates the plain values that callers pass, and raises `InvalidArgument` for wrong ones."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from kvloft._errors import InvalidArgument

UINT32_MAX = 2**32 - 1
UINT64_MAX = 2**64 - 1
_MAX_TIMEOUT_S = 365 * 24 * 3600.0


def integer(name: str, value: Any, low: int = 0, high: int = UINT32_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be an integer, not {value!r}") from None
    if not low <= number <= high:
        raise InvalidArgument(f"{name} must be from {low} to {high}, not {number}")
    return number


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not value > 0:
        raise InvalidArgument(f"{name} must be a positive number of seconds, not {value!r}")
    return min(float(value), _MAX_TIMEOUT_S)


def number(name: str, value: Any, high: float = UINT32_MAX) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= high:
        raise InvalidArgument(f"{name} must be a number from 0 to {high}, not {value!r}")
    return float(value)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{name} must be true or false, not {value!r}")
    return value


def choice(name: str, value: Any, options: Sequence[str]) -> object:
    if value not in options:
        listed = ", ".join(options[:-1])
        raise InvalidArgument(f"{name} must be {listed} or {options[-1]}, not {value!r}")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a string, not {value!r}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} is not valid Unicode: {error}") from None
    return value


def items(name: str, values: Any) -> list[Any]:
    """The elements of a sequence, an iterator, an array or a tensor."""
    if not isinstance(values, str | bytes | bytearray):
        try:
            return list(values.tolist() if hasattr(values, "tolist") else values)
        except TypeError:
            pass
    raise InvalidArgument(f"{name} must be a list, not {type(values).__name__}")


def byte_view(name: str, value: Any) -> memoryview:
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        raise InvalidArgument(f"{name} must be bytes-like, not {type(value).__name__}") from None
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
