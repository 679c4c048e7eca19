"""Tables in Markdown, aligned so that they read in a terminal too."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from suite.rows import Row, Spread

_SCALES = {
    "B/s": ((1e9, "GB/s"),),
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")),
    "B": ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")),
    "cores": ((0.01, "% of a core"),),
}
_HEADINGS = ("Work", "Case", "kvloft", "Against", "Ratio (quartiles)", "Control", "Target", "Met")


def quantity(value: float, unit: str) -> str:
    scales = _SCALES.get(unit, ((1, unit),))
    scale, name = next((each for each in scales if value >= each[0]), scales[-1])
    number = value / scale
    digits = f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
    return f"{digits} {name}".replace(" %", "%").strip()


def markdown(headings: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *lines, strict=True)]
    return "".join(
        "| " + " | ".join(map(str.ljust, line, widths)) + " |\n"
        for line in (headings, ["-" * width for width in widths], *lines)
    )


def _median(series: Sequence[float], unit: str) -> str:
    return quantity(statistics.median(series), unit) if series else "not run"


def _ratio(ratio: Spread | None) -> str:
    if ratio is None:
        return ""
    digits = 2 if ratio.median < 10 else 1
    median, low, high = ratio.median, ratio.lower_quartile, ratio.upper_quartile
    return f"{median:.{digits}f}" + (f" ({low:.{digits}f}-{high:.{digits}f})" if low < high else "")


def _target(row: Row) -> str:
    unit = "" if row.baseline_name else row.unit
    bounds = (("≥", row.at_least), ("≤", row.at_most))
    return ", ".join(f"{sign} {quantity(each, unit)}" for sign, each in bounds if each is not None)


def _lines(row: Row, mark: str) -> list[list[str]]:
    against = f"{row.baseline_name}: {_median(row.baseline, row.unit)}" if row.baseline_name else ""
    control = f"{row.control_ratio.median:.2f}" if row.control_ratio else ""
    verdict = {True: "yes", False: "**no**", None: ""}[row.met]
    ours = _median(row.ours, row.unit)
    lines = [
        [
            row.name + mark,
            row.case,
            ours,
            against,
            _ratio(row.ratio),
            control,
            _target(row),
            verdict,
        ]
    ]
    for name, series in row.beside.items():
        ratio = _ratio(Spread.of_ratios(row.ours, series) if len(series) == len(row.ours) else None)
        lines.append(["", "", "", f"{name}: {_median(series, row.unit)}", ratio, "", "", ""])
    return lines


def render(rows: Sequence[Row]) -> str:
    """A row does not repeat the work, case and figure of the one above. Notes are numbered."""
    notes = list(dict.fromkeys(row.note for row in rows if row.note))
    lines = []
    for above, row in zip([Row(""), *rows], rows, strict=False):
        first, *rest = _lines(row, f" [{notes.index(row.note) + 1}]" if row.note else "")
        if (row.name, row.case, row.ours) == (above.name, above.case, above.ours):
            first[:3] = [first[0].removeprefix(row.name).strip(), "", ""]
        lines += [first, *rest]
    verdicts = [row.met for row in rows if row.met is not None]
    footnotes = "".join(f"{number}. {note}\n" for number, note in enumerate(notes, 1))
    total = f"{sum(verdicts)} of {len(verdicts)} targets are met.\n"
    return "\n".join(filter(None, (markdown(_HEADINGS, lines), footnotes, total)))
