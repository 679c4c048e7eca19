"""What kvloft has promised to keep, as lists of names in pinned/. `./dev pin` runs this file, which
adds the names that are new and never removes one."""

import hashlib
import json
import re
from pathlib import Path

import client_names
import program_names
from daemon import ROOT

FOLDER = Path(__file__).parent / "pinned"


def golden_files():
    """So that no stored format is changed by writing its golden file again."""
    tests = ROOT / "tests"
    for path in tests.glob("*/golden/**/*"):
        if path.is_file():
            yield f"{path.relative_to(tests)} {hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"


def chart_values(schema, path):
    for name, inner in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}"
        yield from chart_values(inner, f"{path}.{name}")


def deployment():
    chart = ROOT / "deploy/helm/kvloft"
    yield from chart_values(json.loads((chart / "values.schema.json").read_text()), "values")
    yield from re.findall(r"alert: \w+", (chart / "monitoring/alerts.yaml").read_text())


KINDS = {
    "adapters": client_names.adapters,
    "commands": program_names.commands,
    "configuration": program_names.configuration,
    "cpp": client_names.cpp,
    "deployment": deployment,
    "formats": golden_files,
    "json": program_names.json_fields,
    "metrics": program_names.metrics,
    "python": client_names.python,
    "variables": program_names.variables,
}


def pinned(kind):
    return set((FOLDER / f"{kind}.txt").read_text().splitlines())


def pin_new_names():
    for kind, present in KINDS.items():
        path = FOLDER / f"{kind}.txt"
        path.touch()
        old, now = pinned(kind), set(present())
        for name in sorted(now - old):
            print(f"{kind}: {name}")
        path.write_text("".join(f"{name}\n" for name in sorted(old | now)))


if __name__ == "__main__":
    pin_new_names()
