"""The bundle's runner and its summary. The checks themselves need torch, and have a rehearsal."""

import json
import sys
from pathlib import Path

import pytest
import summary
from parts import PARTS, Check
from run_part import run_checks

FOLDER = Path(__file__).parent


def python(name, share_s, code):
    imports = f"import os, signal, sys; sys.path.append({str(FOLDER)!r}); from findings import *"
    return Check(name, share_s, (sys.executable, "-c", f"{imports}\n{code}"))


def test_a_check_that_hangs_crashes_or_fails_hides_no_other(tmp_path):
    checks = [
        python("hangs", 1, "signal.pause()"),
        python("crashes", 600, "report('t', n=1); os.kill(os.getpid(), signal.SIGKILL)"),
        python("fails", 600, "with case('a'): 1 / 0\nreport('t', n=2); finish()"),
        python("passes", 600, "report('t', n=3); finish()"),
    ]
    run_checks("driver", checks, 1801, tmp_path / "results.tar.gz")
    results = summary.read(tmp_path / "results.tar.gz")["checks"]
    assert [each["verdict"] for each in results] == ["OUT OF TIME", "FAILED", "FAILED", "passed"]
    assert [[row.get("n") for row in each["figures"]] for each in results[1:]] == [
        [1],
        [None, 2],
        [3],
    ]


def test_each_part_ends_within_8_minutes_and_all_within_20():
    seconds = [sum(check.share_s for check in checks) for checks in PARTS.values()]
    assert max(seconds) < 8 * 60
    assert sum(seconds) < 20 * 60


def verdicts(figures, stand_in=False):
    """Of the first model's copies and of the first token."""
    check = {"name": "any", "verdict": "passed", "figures": figures}
    text = summary.text([{"part": "speed", "stand_in": stand_in, "checks": [check]}], tables=False)
    words = {"met", "MISSED", "UNMEASURED", "rehearsal"}
    lines = (target.splitlines()[2] for target in text.split("== Target")[1:])
    return [word for line in lines for word in line.split() if word in words]


def figures(store=0.91, slower=1.9, way="auto", sooner=10.1, error=0.0, tokens=50000):
    shape = json.loads((FOLDER.parent / "model_layouts.json").read_text())[0]
    copies = {"table": "copies", "way": way, "model": shape["model"], "ranks": shape["ranks"]}
    copies |= {"of_pinned_copy": 0.95, "matmul_slower_percent": 0.0, "noise_percent": 0.1}
    restore = {"table": "first token", "source": "memory", "prefill_ms": 1.0, "restore_ms": 1.0}
    return [
        copies | {"direction": "load", "matmul_slower_percent": slower},
        copies | {"direction": "store", "of_pinned_copy": store},
        restore | {"tokens": tokens, "times_sooner": sooner, "logits_error": error},
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["met", "met"]),
        ({"store": 0.89, "sooner": 9.9}, ["MISSED", "MISSED"]),
        ({"slower": 2.1, "error": 1e-6}, ["MISSED", "MISSED"]),
        ({"way": "batch", "tokens": 24000}, ["UNMEASURED", "UNMEASURED"]),
    ],
)
def test_a_target_is_met_only_by_its_own_figures(changes, expected):
    assert verdicts(figures(**changes)) == expected


def test_a_rehearsal_meets_no_target():
    assert verdicts(figures(), stand_in=True) == ["rehearsal", "rehearsal"]
