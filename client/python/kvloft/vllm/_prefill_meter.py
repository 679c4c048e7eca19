"""Measures what prefill costs the engine, from the steps that it takes anyway.

Steps overlap under async scheduling and pipelines, and a launch may block for most of its step. So
the unit is a stretch: from the planning of a step with prefill until none is in flight.
"""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kvloft import PrefillCost

_LEAST_TOKENS = 128  # A shorter stretch shows the cost of a step, and not of its tokens.
_MOST_STEPS = 8  # With prefill, in one stretch.
_LEAST_SAMPLES = 3  # So that a median leaves out the first, which warms the engine up.
_SAMPLES = 32
_FULL_WEIGHT_TOKENS = 2048
_LEAST_SPREAD_TOKENS = 256  # Between early and late positions, for a slope to mean anything.
_DECODE_WEIGHT = 0.05
_BUSY_MEMORY_S = 10.0
_ARRIVAL_WEIGHT = 1 / 16


class _Sample(NamedTuple):
    position: float  # The mean, of its tokens.
    seconds_per_token: float
    weight: float


@dataclass
class _Stretch:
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
        self._stretch: _Stretch | None = None
        self._last_end = clock()
        self._decode_s = 0.0
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=_SAMPLES)
        self._line: tuple[float, float] | None = None
        self._busy_share, self._busy_time = 0.0, clock()
        self._found_busy_share, self._last_stretch_end = 0.0, -math.inf

    def arrived(self, seconds_ago: float, others_wait: bool) -> None:
        """Of each new request. The scheduler hears of it only between steps."""
        in_stretch = self._clock() - seconds_ago < self._last_stretch_end
        found_busy = others_wait or in_stretch or self._stretch is not None
        self._found_busy_share += (found_busy - self._found_busy_share) * _ARRIVAL_WEIGHT

    def planned(self, computes: bool, prefills: Iterable[tuple[int, int]] = ()) -> None:
        """`prefills` are the first position and the length of each piece of a prompt."""
        now, tokens, pairs = self._clock(), 0, 0.0
        for position, length in prefills:
            tokens += length
            pairs += length * (position + length / 2)
        if tokens and self._stretch is None:
            self._update_busy_share(now)
            self._stretch = _Stretch(now)
        self._in_flight.append((now, computes, tokens, pairs))

    def ended(self) -> None:
        if not self._in_flight:
            return
        planned, computes, tokens, pairs = self._in_flight.popleft()
        now, stretch = self._clock(), self._stretch
        if stretch is not None:
            stretch.steps += computes
            stretch.prefill_steps += tokens > 0
            stretch.tokens += tokens
            stretch.pairs += pairs
            goes_on = any(step[2] for step in self._in_flight)
            if not goes_on or stretch.prefill_steps == _MOST_STEPS:
                self._update_busy_share(now)
                self._add_sample(stretch, now - stretch.began)
                self._stretch = _Stretch(now) if goes_on else None
                self._last_stretch_end = now
        elif computes:
            took_s = now - max(planned, self._last_end)
            self._decode_s += (took_s - self._decode_s) * _DECODE_WEIGHT
        self._last_end = now

    def cost(self, waiting_requests: int) -> PrefillCost | None:
        """None until it is known. `waiting_requests` have not begun their prefill."""
        if self._line is None:
            return None
        self._update_busy_share(self._clock())
        waiting_requests += self._stretch is not None
        # One client that sends a request after each answer keeps it busy, and never waits.
        busy_share = min(self._busy_share, self._found_busy_share)
        return PrefillCost(*self._line, waiting_requests, busy_share)

    def _update_busy_share(self, now: float) -> None:
        kept = math.exp((self._busy_time - now) / _BUSY_MEMORY_S)
        self._busy_share = self._busy_share * kept + (self._stretch is not None) * (1 - kept)
        self._busy_time = now

    def _add_sample(self, stretch: _Stretch, took_s: float) -> None:
        if stretch.tokens < _LEAST_TOKENS:
            return
        # The decodes beside it would have taken their time anyway.
        own_s = max(took_s - stretch.steps * self._decode_s, took_s / 2)
        weight = min(stretch.tokens, _FULL_WEIGHT_TOKENS)
        self._samples.append(
            _Sample(stretch.pairs / stretch.tokens, own_s / stretch.tokens, weight)
        )
        if len(self._samples) >= _LEAST_SAMPLES:
            self._line = _fit(sorted(self._samples))


def _fit(samples: list[_Sample]) -> tuple[float, float]:
    """A line through the medians of the early and the late half, which no outlier moves."""
    half, slope = len(samples) // 2, 0.0
    if half >= _LEAST_SAMPLES:
        (early_at, early_s), (late_at, late_s) = _middle(samples[:half]), _middle(samples[half:])
        if late_at - early_at >= _LEAST_SPREAD_TOKENS:
            slope = max(late_s - early_s, 0) / (late_at - early_at)
    base_s, _ = _median((each.seconds_per_token - slope * each.position, each) for each in samples)
    return max(base_s, 0), slope


def _middle(samples: list[_Sample]) -> tuple[float, float]:
    """One sample's own position and time. An outlier would move two separate medians apart."""
    seconds, sample = _median((each.seconds_per_token, each) for each in samples)
    return sample.position, seconds


def _median(values: Iterable[tuple[float, _Sample]]) -> tuple[float, _Sample]:
    """By weight, but never the largest of several: that may be a long prompt's warm-up."""
    ranked = sorted(values)
    left = sum(sample.weight for _, sample in ranked) / 2
    for value, sample in ranked[:-2]:
        left -= sample.weight
        if left <= 0:
            return value, sample
    return ranked[-2]
