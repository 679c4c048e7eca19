"""Runs the checks of one part of the bundle, and writes one archive of results. run.sh starts it.

Each check is a process group of its own with a time limit, so one that fails, crashes or hangs
costs only its own results. The archive is written again after each.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import summary
from findings import STAND_IN
from parts import BIN, PARTS, Check

GRACE_S = 3  # The end of a check's time, in which it may print where it was.
REHEARSAL_PATIENCE = 10  # A rehearsal may have far fewer cores than a machine with a GPU.
LOG_BYTES = 4 << 20
# In a mount namespace, the pools have room whatever the machine's /dev/shm, and go with the check.
OWN_SHM = (
    "unshare",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=32g shm /dev/shm && exec "$@"',
    "-",
)
MACHINE = """
uname -srm; id; grep Mem /proc/meminfo; ulimit -l; df -hT /dev/shm "$TMPDIR"
"$0" --version; "$0" doctor; ! command -v nvidia-smi || nvidia-smi
"""


def _signal(process: subprocess.Popen[bytes], number: int, wait_s: float) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
        process.wait(wait_s)


def _run(command: list[Any], limit_s: float, log: Path, environment: dict[str, str]) -> str:
    """Returns the verdict. None of the command's processes outlasts the call."""
    with log.open("wb") as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **options)
    try:
        return "FAILED" if process.wait(limit_s - GRACE_S) else "passed"
    except subprocess.TimeoutExpired:
        _signal(process, signal.SIGINT, GRACE_S - 1)
        return "OUT OF TIME"
    finally:
        _signal(process, signal.SIGKILL, 1)


def _keep_ends(log: Path) -> None:
    text = log.read_bytes()
    if len(text) > LOG_BYTES:
        log.write_bytes(text[: LOG_BYTES // 2] + b"\n[...]\n" + text[-LOG_BYTES // 2 :])


def _figures(path: Path) -> list[Any]:
    """A line without its end was cut short by the check's death."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def _write_archive(results: dict[str, Any], folder: Path, archive: Path) -> None:
    (folder / summary.RESULTS).write_text(json.dumps(results))
    (folder / "summary.txt").write_text(summary.text([results]))
    partial = archive.with_suffix(".partial")
    with tarfile.open(partial, "w:gz") as files:
        for file in sorted(folder.iterdir()):
            files.add(file, f"{results['part']}/{file.name}")
    partial.replace(archive)


def run_checks(
    part: str, checks: list[Check], seconds: float, archive: Path, prefix: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Ends within `seconds`, which the checks divide by their shares. `prefix` wraps each."""
    scale = seconds / sum(check.share_s for check in checks)
    deadline = time.monotonic()
    entries = [{"name": check.name, "verdict": "NOT RUN", "figures": []} for check in checks]
    results = {"part": part, "stand_in": STAND_IN, "checks": entries}
    with tempfile.TemporaryDirectory() as logs:
        for check, entry in zip(checks, entries, strict=True):
            start, deadline = time.monotonic(), deadline + scale * check.share_s
            log = Path(logs, f"{check.name}.log")
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                os.chmod(scratch, 0o755)  # Some checks run as other users.
                figures = Path(scratch, "figures")
                variables = os.environ | {"TMPDIR": scratch, "KVLOFT_BUNDLE_FIGURES": str(figures)}
                verdict = _run([*prefix, *check.command], deadline - start, log, variables)
                entry["figures"] = _figures(figures)
            entry |= {"verdict": verdict, "seconds": time.monotonic() - start}
            print(f"{verdict}: {check.name} ({entry['seconds']:.0f} s)", flush=True)
            _keep_ends(log)
            _write_archive(results, Path(logs), archive)
    return results


def _own_shm() -> tuple[str, ...]:
    works = shutil.which("unshare") and not subprocess.call([*OWN_SHM, "true"])
    return OWN_SHM if works else ()


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh")
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("out", type=Path)
    parser.add_argument("spent_s", type=int)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    checks, names = PARTS[arguments.part], arguments.names
    if unknown := set(names) - {check.name for check in checks}:
        parser.error(f"{min(unknown)} is none of {', '.join(check.name for check in checks)}")
    machine = Check("machine", 8, ("sh", "-c", MACHINE, BIN / "kvloft"))
    seconds = sum(check.share_s for check in checks) * (REHEARSAL_PATIENCE if STAND_IN else 1)
    chosen = [machine, *(check for check in checks if check.name in names or not names)]
    archive = arguments.out / f"{arguments.part}-results.tar.gz"
    # The runner's own end unwinds it, so that it takes the current check with it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = run_checks(arguments.part, chosen, seconds - arguments.spent_s, archive, _own_shm())
    print(f"\n{summary.text([results], tables=False)}\nThe figures and logs are in {archive}")
    sys.exit(any(check["verdict"] != "passed" for check in results["checks"]))


if __name__ == "__main__":
    main()
