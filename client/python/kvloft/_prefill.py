"""What it costs an engine to compute tokens, by which the daemon decides what to restore."""

from __future__ import annotations

from dataclasses import dataclass

from kvloft import _arguments
from kvloft._errors import InvalidArgument
from kvloft.v1 import kvloft_pb2 as pb


@dataclass(frozen=True)
class PrefillCost:
    """The tokens from position a to b take this many seconds:

    (b - a) * (seconds_per_token + seconds_per_token_pair * (a + b) / 2)
    """

    seconds_per_token: float
    seconds_per_token_pair: float = 0.0
    waiting_requests: int = 0
    """How many other requests wait for their prefill."""
    busy_share: float = 0.0
    """How likely a new request is to find the engine busy with prefill, from 0 to 1."""


def prefill_message(prefill: PrefillCost | None) -> pb.PrefillCost | None:
    if prefill is None:
        return None
    if not isinstance(prefill, PrefillCost):
        raise InvalidArgument(f"prefill must be a PrefillCost, not {type(prefill).__name__}")
    return pb.PrefillCost(
        seconds_per_token=_arguments.number("seconds_per_token", prefill.seconds_per_token),
        seconds_per_token_pair=_arguments.number(
            "seconds_per_token_pair", prefill.seconds_per_token_pair
        ),
        waiting_requests=_arguments.integer("waiting_requests", prefill.waiting_requests),
        busy_share=_arguments.number("busy_share", prefill.busy_share, high=1),
    )
