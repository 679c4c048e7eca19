"""Runs clang-tidy on the project's sources in parallel, and skips those that have passed before.

A pass is remembered under a hash of all that decides it: the content of the file and of everything
it includes, its flags, the configuration and the version of clang-tidy. The checkout's own path is
left out, so all checkouts share the results.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

TIDY = "clang-tidy-22"
KEEP_UNUSED_S = 30 * 24 * 3600


@dataclass(frozen=True)
class Unit:
    """An entry of compile_commands.json. `arguments` name no output file."""

    source: Path
    members: tuple[Path, ...]  # The project's sources that it compiles.
    directory: Path
    arguments: tuple[str, ...]


def members_of(source: Path) -> list[Path]:
    """What a unity file includes, or else the source itself."""
    if source.parent.name != "Unity":
        return [source]
    return [Path(name) for name in re.findall(r'#include "(.*)"', source.read_text())]


def read_units(root: Path, build: Path) -> list[Unit]:
    """The sources that are not generated, largest first, so that no long job starts last."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        members = members_of(source)
        if members[0].is_relative_to(root) and not members[0].is_relative_to(build):
            arguments = shlex.split(entry["command"])
            output = arguments.index("-o")
            del arguments[output : output + 2]
            units[source] = Unit(source, tuple(members), Path(entry["directory"]), tuple(arguments))
    return sorted(units.values(), key=lambda unit: -sum(m.stat().st_size for m in unit.members))


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


@functools.cache
def content_hash(path: Path) -> str:
    """Without the checkout's path, which a unity file has in it."""
    return hashlib.sha256(path.read_bytes().replace(bytes(Path.cwd()), b"")).hexdigest()


def inputs_of(unit: Unit) -> list[Path]:
    """The source and all that it includes, from the Make rule that the compiler writes."""
    rule = output_of(*unit.arguments, "-M", cwd=unit.directory).replace("\\\n", " ")
    names = re.split(r"(?<!\\)\s+", rule.partition(": ")[2].strip())
    return [unit.directory / re.sub(r"\\([ #])", r"\1", name) for name in names]


def cache_key(unit: Unit, root: Path, build: Path) -> str:
    parts = [
        output_of(TIDY, "--version").partition("Host CPU")[0],
        output_of(TIDY, "--dump-config", "-p", build, unit.source),
        *unit.arguments,
        *(f"{path} {content_hash(path)}" for path in inputs_of(unit)),
    ]
    return hashlib.sha256("\0".join(parts).replace(f"{root}", "").encode()).hexdigest()


def check(unit: Unit, root: Path, build: Path, cache: Path) -> tuple[str, str]:
    """Returns "cached", "passed" or "FAILED", and what there is to read."""
    try:
        passed = cache / cache_key(unit, root, build)
        outcome = "cached" if passed.exists() else "passed"
        if outcome == "passed":
            output_of(TIDY, "--quiet", "-p", build, unit.source)
    except subprocess.CalledProcessError as error:
        return "FAILED", error.stdout + error.stderr
    passed.touch()
    return outcome, ""


def open_cache() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvloft" / "tidy"
    cache.mkdir(parents=True, exist_ok=True)
    for entry in cache.iterdir():
        if entry.stat().st_mtime < time.time() - KEEP_UNUSED_S:
            entry.unlink(missing_ok=True)
    return cache


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("only", type=Path, nargs="*", help="files or folders (default: all)")
    arguments = parser.parse_args()
    root, build, cache = Path.cwd(), arguments.build.resolve(), open_cache()
    wanted = [path.resolve() for path in arguments.only] or [root]
    units = [
        u
        for u in read_units(root, build)
        if any(m.is_relative_to(w) for m in u.members for w in wanted)
    ]
    if not units:
        parser.error("no source matches; run this from the root of the checkout")

    outcomes = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        futures = {pool.submit(check, unit, root, build, cache): unit for unit in units}
        try:
            for future in as_completed(futures):
                outcome, findings = future.result()
                outcomes.append(outcome)
                if outcome != "cached":
                    name = os.path.relpath(os.path.commonpath(futures[future].members), root)
                    print(f"[{len(outcomes)}/{len(units)}] {outcome} {name}\n{findings}", end="")
                    sys.stdout.flush()
        finally:
            pool.shutdown(cancel_futures=True)  # Or else Ctrl-C would wait for the whole queue.
    print(", ".join(f"{outcomes.count(each)} {each}" for each in sorted(set(outcomes))))
    return 1 if "FAILED" in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
