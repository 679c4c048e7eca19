"""A contender, as the process that asks it to work sees it."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
from collections.abc import Mapping, Sequence

from suite import processes
from suite.processes import Failure
from suite.work import Places

_ANSWER_TIMEOUT_S = 300


class Contender:
    """A child that answers each line with a line."""

    def __init__(
        self, command: Sequence[object], places: Places, environment: Mapping[str, str]
    ) -> None:
        self._command = [str(word) for word in command]
        self._command += [f"--memory-path={places.memory_path}", f"--disk-path={places.disk_path}"]
        self._environment = os.environ | processes.ENVIRONMENT | dict(environment)
        self._stack = contextlib.ExitStack()
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, line: str) -> float:
        if self._child is None:
            self._child = self._start()
            self._answer()
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(f"{line}\n".encode())
        return float(self._answer())

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = self._stack.enter_context(processes.log_file())
        child = subprocess.Popen(
            self._command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
        )
        self._stack.enter_context(child)
        self._stack.callback(_end, child)
        return child

    def _answer(self) -> bytes:
        assert self._child and self._child.stdout
        if not select.select([self._child.stdout], [], [], _ANSWER_TIMEOUT_S)[0]:
            raise Failure(f"no answer within {_ANSWER_TIMEOUT_S} s")
        if line := self._child.stdout.readline():
            return line
        _end(self._child)
        raise Failure(processes.last_error(self._log).removeprefix("Error: "))

    def close(self) -> None:
        """The next question starts it again."""
        self._child = None
        self._stack.close()


def _end(child: subprocess.Popen[bytes]) -> None:
    """A contender cleans up and exits at the end of its input."""
    assert child.stdin
    child.stdin.close()
    try:
        child.wait(30)
    except subprocess.TimeoutExpired:
        processes.stop(child)
