"""How a check reports to the runner: figures as it measures them, and failures in its exit status.

Only a check's main thread may call it.
"""

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

STAND_IN = bool(os.environ.get("KVLOFT_BUNDLE_STAND_IN"))
"""Whether this is a rehearsal, with the stand-in driver, small sizes and torch on the CPU."""

_failed: list[str] = []


def report(table: str, **row: object) -> None:
    """Writes a row at once, so that it outlasts a check that hangs or crashes afterwards."""
    line = json.dumps({"table": table} | row)
    print(line, flush=True)
    if path := os.environ.get("KVLOFT_BUNDLE_FIGURES"):
        with open(path, "a") as figures:
            figures.write(line + "\n")


@contextlib.contextmanager
def case(name: str) -> Iterator[None]:
    """Reports an exception as a failure of this case, and lets the check go on to its others."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report("failures", case=name, error=f"{type(error).__name__}: {error}"[:200])
        _failed.append(name)


def finish() -> NoReturn:
    sys.exit(f"these cases failed: {', '.join(_failed)}" if _failed else 0)
