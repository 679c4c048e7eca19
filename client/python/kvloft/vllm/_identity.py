"""Which weights the engine has, as far as the scheduler knows.

Only the ranks can see an update, and they tell of it in the report of the next step. Until then the
scheduler plans under the old name, and the ranks fail those jobs. So correctness does not depend on
this class's timing, but the first requests after an update would lose their hits and their stores.
Wherever an update is likely, we therefore run one step before any request is admitted.
"""

from __future__ import annotations

from collections.abc import Mapping

from kvloft._weights import digest
from kvloft.vllm._messages import RankWeights, Weights
from kvloft.vllm._support import logger


class Identity:
    def __init__(self, ranks: int) -> None:
        self._ranks = [RankWeights(0, "", as_started=True)] * ranks
        self._weights = Weights("", (0,) * ranks)
        self._planned_steps = self._ended_steps = 0
        self._telling_step: int | None = 0  # Its end settles the doubt. None until it is chosen.

    def doubt(self) -> None:
        self._telling_step = None

    def is_known(self) -> bool:
        """Call it when vLLM would admit a request: while it is paused, updates may still come."""
        if self._telling_step is None:
            self._telling_step = self._planned_steps + 1
        return self._ended_steps >= self._telling_step

    def step_planned(self) -> None:
        self._planned_steps += 1

    def step_ended(self) -> None:
        # Without a handshake, the scheduler's side begins in the middle of a step.
        self._ended_steps = min(self._ended_steps + 1, self._planned_steps)

    def take(self, reported: Mapping[int, RankWeights]) -> Weights | None:
        """Returns the weights if the KV that the engine has computed so far is void."""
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
