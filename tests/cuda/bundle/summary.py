"""Prints the results of the bundle's parts: their figures, each check's verdict, and the targets.

Usage: summary.py ARCHIVE...
"""

import collections
import json
import sys
import tarfile
from pathlib import Path
from typing import Any

RESULTS = "results.json"
REHEARSAL = "A REHEARSAL with the stand-in driver: nothing here says anything about a GPU."
LEAST_OF_PINNED_COPY, MOST_SLOWER_PERCENT = 0.9, 2
TARGET_TOKENS, LEAST_TIMES_SOONER = 50000, 10

Row = dict[str, Any]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def _table(title: str, rows: list[Row]) -> str:
    columns = [name for name in {name: 0 for row in rows for name in row} if name != "table"]
    cells = [columns, *([_cell(row.get(name, "-")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
    return "\n".join([f"== {title}", *lines, ""])


def _verdict(met: bool, stand_in: bool) -> str:
    return "rehearsal" if stand_in else "met" if met else "MISSED"


def _copy_targets(rows: list[Row], stand_in: bool) -> list[Row]:
    """A line for each shape that was to be measured, by the way that the daemon chooses."""
    found = {(r["model"], r["ranks"], r["direction"]): r for r in rows if r["way"] == "auto"}
    lines = []
    for shape in json.loads((Path(__file__).parents[1] / "model_layouts.json").read_text()):
        line = {"model": shape["model"], "ranks": shape["ranks"]}
        both = [found.get((*line.values(), direction)) for direction in ("load", "store")]
        if None in both:
            lines.append(line | {"target": "UNMEASURED"})
            continue
        ratios = {row["direction"]: row["of_pinned_copy"] for row in both}
        slower = max(row["matmul_slower_percent"] for row in both)
        met = min(ratios.values()) >= LEAST_OF_PINNED_COPY and slower < MOST_SLOWER_PERCENT
        noise = max(row["noise_percent"] for row in both)
        figures = ratios | {"matmul_slower_percent": slower, "noise_percent": noise}
        lines.append(line | {"target": _verdict(met, stand_in)} | figures)
    return lines


def _first_token_target(rows: list[Row], stand_in: bool) -> list[Row]:
    pool = [row for row in rows if row["source"] == "memory"]
    if not pool or not (stand_in or pool[-1]["tokens"] == TARGET_TOKENS):
        return [{"tokens": TARGET_TOKENS, "target": "UNMEASURED"}]
    row = pool[-1]
    met = row["times_sooner"] >= LEAST_TIMES_SOONER and row["logits_error"] == 0
    figures = {k: row[k] for k in ("times_sooner", "prefill_ms", "restore_ms", "logits_error")}
    return [{"tokens": row["tokens"], "target": _verdict(met, stand_in)} | figures]


def _scheduled_tests(collected: list[Row], tests: list[Row]) -> Row:
    """A test that failed appears again if it was repeated alone."""
    last = {row["test"]: row["outcome"] for row in tests}
    once_failed = {row["test"] for row in tests if row["outcome"] == "failed"}
    outcomes = ("passed only alone" if last[test] == "passed" else "failed" for test in once_failed)
    others = (outcome for test, outcome in last.items() if test not in once_failed)
    counts = collections.Counter([*others, *outcomes])
    return {**counts, "not run": collected[0]["tests"] - len(last)}


def text(parts: list[dict[str, Any]], tables: bool = True) -> str:
    """Without `tables` it has only the failures, the verdicts and the targets."""
    stand_in = any(part["stand_in"] for part in parts)
    rows, verdicts = collections.defaultdict(list), []
    for part in parts:
        for check in part["checks"]:
            verdicts.append({"part": part["part"]} | {k: check[k] for k in check if k != "figures"})
            for row in check["figures"]:
                is_failure = row["table"] == "failures"
                rows[row["table"]].append({"check": check["name"]} | row if is_failure else row)
    collected, tests = rows.pop("collected", []), rows.pop("tests", [])
    failed = {row["test"] for row in tests if row["outcome"] == "failed"}
    rows["failed tests"] = [{"test": test} for test in sorted(failed)]
    sections = {
        title: each if tables else each[:10]
        for title, each in rows.items()
        if each and (tables or title.startswith("fail"))
    }
    sections["checks"] = verdicts
    if collected:
        sections["scheduled vLLM tests"] = [_scheduled_tests(collected, tests)]
    if any(part["part"] == "speed" for part in parts):
        sections[
            f"Target: {LEAST_OF_PINNED_COPY} of one pinned copy each way, with a matrix "
            f"multiplication beside it slowed by under {MOST_SLOWER_PERCENT}%"
        ] = _copy_targets(rows["copies"], stand_in)
        sections[
            f"Target: the first token at {TARGET_TOKENS // 1000}k tokens, {LEAST_TIMES_SOONER} "
            "times sooner from the pool than by prefill"
        ] = _first_token_target(rows["first token"], stand_in)
    label = [REHEARSAL + "\n"] if stand_in else []
    return "\n".join([*label, *map(_table, sections, sections.values()), *label])


def read(archive: str | Path) -> dict[str, Any]:
    with tarfile.open(archive) as files:
        (name,) = (each for each in files.getnames() if each.endswith(RESULTS))
        return dict(json.load(files.extractfile(name)))


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    print(text([read(archive) for archive in sys.argv[1:]]), end="")
