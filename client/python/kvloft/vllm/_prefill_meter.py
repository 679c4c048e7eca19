"""Measures what prefill costs the engine, from the steps that it takes anyway.

Steps overlap under async scheduling and pipelines, and a launch may block for most of its step. So
it times busy periods instead of steps. A period lasts from the planning of a step with prefill
until no such step is in flight. Only the scheduler's thread may call it.
"""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kvloft import PrefillCost

# A period with fewer tokens shows the fixed cost of a step, not that of its tokens.
_MIN_TOKENS = 128
_MAX_STEPS = 8  # A period ends after this many steps with prefill.
# With this many, the median leaves out the first sample, which includes the warm-up.
_MIN_SAMPLES = 3
_SAMPLES = 32
_FULL_WEIGHT_TOKENS = 2048
# A slope is fitted only if the early and late positions are this far apart.
_MIN_SPREAD_TOKENS = 256
_DECODE_WEIGHT = 0.05
_BUSY_MEMORY_S = 10.0
_ARRIVAL_WEIGHT = 1 / 16


class _Sample(NamedTuple):
    position: float  # The mean position of the period's tokens.
    seconds_per_token: float
    weight: float


@dataclass
class _BusyPeriod:
    began: float
    steps: int = 0
    prefill_steps: int = 0
    tokens: int = 0
    pairs: float = 0


class PrefillMeter:
    """Each `planned` is followed by one `ended`, in the same order."""

    def __init__(self, steps_in_flight: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # When each was planned, whether it computes anything, and its prefill's tokens and pairs.
        self._in_flight: collections.deque[tuple[float, bool, int, float]] = collections.deque(
            maxlen=steps_in_flight
        )
        self._period: _BusyPeriod | None = None
        self._last_end = clock()
        self._decode_s = 0.0
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=_SAMPLES)
        self._line: tuple[float, float] | None = None
        self._busy_share, self._busy_time = 0.0, clock()
        self._found_busy_share, self._last_period_end = 0.0, -math.inf

    def arrived(self, seconds_ago: float, others_wait: bool) -> None:
        """Records a new request's arrival, which the scheduler learns of only between steps."""
        in_period = self._clock() - seconds_ago < self._last_period_end
        found_busy = others_wait or in_period or self._period is not None
        self._found_busy_share += (found_busy - self._found_busy_share) * _ARRIVAL_WEIGHT

    def planned(self, computes: bool, prefills: Iterable[tuple[int, int]] = ()) -> None:
        """`prefills` are the first position and the length of each piece of a prompt."""
        now, tokens, pairs = self._clock(), 0, 0.0
        for position, length in prefills:
            tokens += length
            pairs += length * (position + length / 2)
        if tokens and self._period is None:
            self._update_busy_share(now)
            self._period = _BusyPeriod(now)
        self._in_flight.append((now, computes, tokens, pairs))

    def ended(self) -> None:
        if not self._in_flight:
            return
        planned, computes, tokens, pairs = self._in_flight.popleft()
        now, period = self._clock(), self._period
        if period is not None:
            period.steps += computes
            period.prefill_steps += tokens > 0
            period.tokens += tokens
            period.pairs += pairs
            goes_on = any(step[2] for step in self._in_flight)
            if not goes_on or period.prefill_steps == _MAX_STEPS:
                self._update_busy_share(now)
                self._add_sample(period, now - period.began)
                self._period = _BusyPeriod(now) if goes_on else None
                self._last_period_end = now
        elif computes:
            took_s = now - max(planned, self._last_end)
            self._decode_s += (took_s - self._decode_s) * _DECODE_WEIGHT
        self._last_end = now

    def cost(self, waiting_requests: int) -> PrefillCost | None:
        """Is None until there are enough samples. `waiting_requests` have not begun prefill."""
        if self._line is None:
            return None
        self._update_busy_share(self._clock())
        waiting_requests += self._period is not None
        # A single client that sends a request after each answer keeps the engine busy, but never
        # waits. So the share of arrivals that found it busy caps the share of time.
        busy_share = min(self._busy_share, self._found_busy_share)
        return PrefillCost(*self._line, waiting_requests, busy_share)

    def _update_busy_share(self, now: float) -> None:
        kept = math.exp((self._busy_time - now) / _BUSY_MEMORY_S)
        self._busy_share = self._busy_share * kept + (self._period is not None) * (1 - kept)
        self._busy_time = now

    def _add_sample(self, period: _BusyPeriod, took_s: float) -> None:
        if period.tokens < _MIN_TOKENS:
            return
        # The decodes beside it would have taken their time anyway.
        own_s = max(took_s - period.steps * self._decode_s, took_s / 2)
        weight = min(period.tokens, _FULL_WEIGHT_TOKENS)
        self._samples.append(_Sample(period.pairs / period.tokens, own_s / period.tokens, weight))
        if len(self._samples) >= _MIN_SAMPLES:
            self._line = _fit(sorted(self._samples))


def _fit(samples: list[_Sample]) -> tuple[float, float]:
    """Fits a line through the medians of the early and the late half, which resists outliers."""
    half, slope = len(samples) // 2, 0.0
    if half >= _MIN_SAMPLES:
        (early_at, early_s), (late_at, late_s) = _middle(samples[:half]), _middle(samples[half:])
        if late_at - early_at >= _MIN_SPREAD_TOKENS:
            slope = max(late_s - early_s, 0) / (late_at - early_at)
    base_s, _ = _median((each.seconds_per_token - slope * each.position, each) for each in samples)
    return max(base_s, 0), slope


def _middle(samples: list[_Sample]) -> tuple[float, float]:
    """Returns the median sample's position and time. Separate medians might not belong together."""
    seconds, sample = _median((each.seconds_per_token, each) for each in samples)
    return sample.position, seconds


def _median(values: Iterable[tuple[float, _Sample]]) -> tuple[float, _Sample]:
    """The weighted median, but never the largest value, which may be a long prompt's warm-up."""
    ranked = sorted(values)
    left = sum(sample.weight for _, sample in ranked) / 2
    for value, sample in ranked[:-2]:
        left -= sample.weight
        if left <= 0:
            return value, sample
    return ranked[-2]
