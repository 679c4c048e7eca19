"""Tracks, on the scheduler's thread, which weights the engine's ranks have.

Only the ranks can see an update, and they report it with the next step. Until then the scheduler
plans jobs for the old weights, and the ranks fail them. So correctness does not depend on this
class's timing, but the first requests after an update would lose their hits and stores. Whenever an
update is likely, one step therefore runs before any request is admitted.
"""

from __future__ import annotations

from collections.abc import Mapping

from kvloft._weights import digest
from kvloft.vllm._messages import RankWeights, Weights
from kvloft.vllm._support import logger


class WeightsTracker:
    def __init__(self, ranks: int) -> None:
        self._ranks = [RankWeights(0, "", as_started=True)] * ranks
        self._weights = Weights("", (0,) * ranks)
        self._planned_steps = self._ended_steps = 0
        # The weights are known once this step has ended. It is None until `is_known` picks the
        # step.
        self._confirming_step: int | None = 0

    def invalidate(self) -> None:
        self._confirming_step = None

    def is_known(self) -> bool:
        """Call it only when vLLM would admit a request: a paused engine may get more updates."""
        if self._confirming_step is None:
            self._confirming_step = self._planned_steps + 1
        return self._ended_steps >= self._confirming_step

    def step_planned(self) -> None:
        self._planned_steps += 1

    def step_ended(self) -> None:
        # Without a handshake, the scheduler's side begins in the middle of a step.
        self._ended_steps = min(self._ended_steps + 1, self._planned_steps)

    def take(self, reported: Mapping[int, RankWeights]) -> Weights | None:
        """Takes the ranks' reports. Returns the new weights if the KV so far has become invalid."""
        self._ranks = [reported.get(rank, known) for rank, known in enumerate(self._ranks)]
        as_started = all(each.as_started for each in self._ranks)
        name = "" if as_started else f"updated {digest([each.digest for each in self._ranks])}"
        weights = Weights(name, tuple(each.epoch for each in self._ranks))
        if weights == self._weights:
            return None
        if name != self._weights.name:
            logger.info("kvloft: the engine's weights are now %s", name or "those it began with")
        self._weights = weights
        return weights
