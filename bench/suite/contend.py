"""A system's own process. It prints `ready`, and then answers each line, which has some work and
the fields of a geometry with commas between them, with the seconds that the work took."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
from pathlib import Path

from suite.processes import Failure, exit_on_signals, leave_the_network
from suite.trials import Trials
from suite.work import Geometry, Places


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", help="MODULE:CLASS")
    parser.add_argument("--isolated", action="store_true")
    for name in ("--memory-path", "--disk-path"):
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()

    # What libraries print goes to the log.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    exit_on_signals()
    try:
        if options.isolated:
            leave_the_network()
        module, name = options.system.split(":")
        kind = getattr(importlib.import_module(module), name)
        trials = Trials(kind, Places(options.memory_path, options.disk_path))
        with contextlib.closing(trials):
            print("ready", file=answers)
            for line in sys.stdin:
                work, *fields = line.split(",")
                print(trials.run(work, Geometry(*map(int, fields))), file=answers)
    except Failure as failure:
        sys.exit(f"Error: {failure}")


if __name__ == "__main__":
    main()
