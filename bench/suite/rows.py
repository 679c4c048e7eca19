"""A row of the table. `kvloft-bench` prints the same fields, without the derived ones."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Spread:
    lower_quartile: float
    median: float
    upper_quartile: float

    @staticmethod
    def of(values: Sequence[float]) -> Spread:
        if len(values) == 1:
            return Spread(values[0], values[0], values[0])
        return Spread(*statistics.quantiles(values, method="inclusive"))

    @staticmethod
    def of_ratios(above: Sequence[float], below: Sequence[float]) -> Spread | None:
        """Of the pairs that ran in the same round."""
        if not above or not below:
            return None
        return Spread.of([a / b for a, b in zip(above, below, strict=True)])


@dataclass
class Row:
    """Each series has a value for every round, and is empty if it was not measured."""

    name: str
    case: str = ""
    unit: str = ""
    ours: list[float] = field(default_factory=list)
    baseline_name: str = ""
    baseline: list[float] = field(default_factory=list)
    control: list[float] = field(default_factory=list)  # The baseline once more.
    beside: dict[str, list[float]] = field(default_factory=dict)
    # These bound the median ratio, or without a baseline the median of ours.
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Row:
        names = {each.name for each in dataclasses.fields(Row)}
        return Row(**{name: fields[name] for name in names if fields.get(name) is not None})

    def to_json(self) -> dict[str, Any]:
        spreads = {"ratio": self.ratio, "control_ratio": self.control_ratio}
        derived = {name: each and dataclasses.asdict(each) for name, each in spreads.items()}
        return dataclasses.asdict(self) | derived | {"met": self.met}

    @property
    def ratio(self) -> Spread | None:
        return Spread.of_ratios(self.ours, self.baseline)

    @property
    def control_ratio(self) -> Spread | None:
        return Spread.of_ratios(self.control, self.baseline)

    @property
    def met(self) -> bool | None:
        """None without a target or a measurement."""
        measured = self.ours and (self.baseline or not self.baseline_name)
        if not measured or (self.at_least is None and self.at_most is None):
            return None
        judged = (self.ratio or Spread.of(self.ours)).median
        return (self.at_least is None or judged >= self.at_least) and (
            self.at_most is None or judged <= self.at_most
        )
