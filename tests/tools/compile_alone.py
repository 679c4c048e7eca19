"""Compiles each source and each header by itself, to find a missing #include.

The usual build compiles a folder's sources as one file, in which one source's includes serve the
next. This only parses, with the flags of that build, and makes no objects.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tidy import Unit, read_units


def files_of(units: list[Unit]) -> dict[Path, Unit]:
    """Each file, with a unit whose flags suit it. A source also checks its own header."""
    files = {member: unit for unit in units for member in unit.members}
    for source, unit in list(files.items()):
        for header in source.parent.glob("*.h"):
            if header.with_suffix(".cc") not in files:
                files.setdefault(header, unit)
    return files


def errors_of(file: Path, unit: Unit) -> str:
    flags = [argument for argument in unit.arguments if argument != str(unit.source)]
    command = [*flags, "-fsyntax-only", "-w", "-x", "c++", str(file)]
    result = subprocess.run(command, cwd=unit.directory, capture_output=True, text=True)
    return f"{file} does not compile alone:\n{result.stderr}" if result.returncode != 0 else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("paths", type=Path, nargs="*", help="only these files or folders")
    options = parser.parse_args()
    files = files_of(read_units(Path.cwd(), options.build.resolve()))
    paths = [path.resolve() for path in options.paths] or [Path.cwd()]
    files = {file: unit for file, unit in files.items() if any(map(file.is_relative_to, paths))}
    failed = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for errors in filter(None, pool.map(errors_of, files, files.values())):
            print(errors, flush=True)
            failed += 1
    print(f"{len(files) - failed} of {len(files)} files compile alone")
    return 1 if failed or not files else 0


if __name__ == "__main__":
    sys.exit(main())
