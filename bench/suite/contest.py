"""kvloft's two clients, the hardware's limit and the peers, in interleaved rounds."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from suite import processes
from suite.contender import Contender
from suite.peers import LMCACHE, MOONCAKE, Peer
from suite.processes import Failure
from suite.rows import Row, Spread
from suite.work import LIMITS, LOOKUP_KEYS, Geometry, Places

CPP_CLIENT, PYTHON_CLIENT = "kvloft in C++", "kvloft in Python"
ROW_SUFFIX = ", Python"

_EVERY_ROW = "every row"
_LIMIT, _CONTROL, _KEYS = "limit", "control", "keys"
_SHARE_OF_LIMIT = {"pool store": 0.85, "pool load": 0.95, "disk store": 0.85, "disk load": 0.8}
# A peer below this share of the limit must be beaten twice over.
_SLOW_PEER = 0.45


@dataclass
class Timings:
    seconds: dict[str, list[float]]
    failures: dict[str, str] = field(default_factory=dict)


def interleave(
    trials: Mapping[str, Callable[[], float]], rounds: int, peers: Collection[str]
) -> Timings:
    """Each round runs every trial, in a new order. One round before them is not counted."""
    timings = Timings({name: [] for name in trials})

    def run(name: str) -> None:
        try:
            timings.seconds[name].append(trials[name]())
        except Failure as failure:
            if name not in peers:
                raise Failure(f"{name}: {failure}") from None
            timings.failures[name] = str(failure)
            del timings.seconds[name]

    for name in trials:
        if name not in peers:
            run(name)
    with concurrent.futures.ThreadPoolExecutor() as threads:  # Peers are slow to start.
        list(threads.map(run, peers))
    generator = random.Random(1)
    for _ in range(rounds):
        for name in generator.sample(list(timings.seconds), len(timings.seconds)):
            run(name)
    for series in timings.seconds.values():
        del series[0]
    return timings


def rows_of(work: str, case: str, size_bytes: int, timings: Timings) -> Iterator[Row]:
    """The Python client against the limit, and then against each peer."""
    is_time = work == "lookup"
    series = {
        name: seconds if is_time else [size_bytes / each for each in seconds]
        for name, seconds in timings.seconds.items()
    }
    row = Row(work + ROW_SUFFIX, case, "s" if is_time else "B/s", series.pop(PYTHON_CLIENT))
    yield dataclasses.replace(
        row,
        baseline_name=LIMITS[work].removesuffix(" store").removesuffix(" load"),
        baseline=series.pop(_LIMIT),
        control=series.pop(_CONTROL),
        beside={CPP_CLIENT: series.pop(CPP_CLIENT)},
        at_least=_SHARE_OF_LIMIT.get(work),
    )
    keys = series.pop(_KEYS, [])
    for name, values in series.items():
        against = dataclasses.replace(row, baseline_name=name, baseline=values)
        if keys and name == LMCACHE.name:  # Its lookup hashes the tokens, so ours must too.
            against.ours = [a + b for a, b in zip(row.ours, keys, strict=True)]
            against.note = "with the time to make the keys from 4,096 tokens"
        share = Spread.of_ratios(timings.seconds[_LIMIT], timings.seconds[name])
        lead = 2 if share and share.median < _SLOW_PEER else 1
        against.at_least, against.at_most = (None, 1 / lead) if is_time else (lead, None)
        yield against
    for name, reason in timings.failures.items():
        yield dataclasses.replace(row, baseline_name=name, note=f"{name} did not run: {reason}")


class Contest:
    def __init__(self, peers: Sequence[Peer], places: Places, rounds: int) -> None:
        self._peers, self._places, self._rounds = peers, places, rounds

    def run(self, cases: Mapping[str, Geometry]) -> list[Row]:
        rows = [
            Row(_EVERY_ROW, baseline_name=peer.name, note=f"{peer.name} did not run: {reason}")
            for peer in self._peers
            if (reason := peer.why_missing())
        ]
        with contextlib.ExitStack() as stack:
            ours = self._in_python(stack, None)
            peers = {
                peer: self._in_python(stack, peer) for peer in self._peers if not peer.why_missing()
            }
            for index, (case, geometry) in enumerate(cases.items(), 1):
                with contextlib.closing(self._in_cpp(geometry)) as cpp:
                    for work in LIMITS:
                        if work == "lookup" and index < len(cases):
                            continue  # It does not depend on the geometry.
                        label = f"{LOOKUP_KEYS} keys" if work == "lookup" else case
                        print(f"==> {work}: {label}", file=sys.stderr)
                        timings = self._time(work, geometry, cpp, ours, peers)
                        rows += rows_of(work, label, geometry.size_bytes, timings)
                if MOONCAKE in peers:  # A second disk tier in one process may read wrong bytes.
                    peers[MOONCAKE].close()
        order = [work + ROW_SUFFIX for work in LIMITS] + [_EVERY_ROW]
        return sorted(rows, key=lambda row: order.index(row.name))

    def _in_python(self, stack: contextlib.ExitStack, peer: Peer | None) -> Contender:
        words = [peer.system, "--isolated"] if peer else ["suite.systems.kvloft_client:Kvloft"]
        command = [peer.python if peer else sys.executable, "-m", "suite.contend", *words]
        contender = Contender(command, self._places, dict(peer.environment if peer else ()))
        return stack.enter_context(contextlib.closing(contender))

    def _in_cpp(self, geometry: Geometry) -> Contender:
        fields = dataclasses.asdict(geometry).items()
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields]
        return Contender([processes.BIN_DIR / "kvloft-bench", "contend", *flags], self._places, {})

    def _time(
        self,
        work: str,
        geometry: Geometry,
        cpp: Contender,
        ours: Contender,
        peers: Mapping[Peer, Contender],
    ) -> Timings:
        fields = "".join(f",{value}" for value in dataclasses.astuple(geometry))

        def asking(contender: Contender, what: str) -> Callable[[], float]:
            return lambda: contender.ask(what if contender is cpp else what + fields)

        limit = asking(ours if work == "lookup" else cpp, LIMITS[work])
        trials = {_LIMIT: limit, _CONTROL: limit}
        trials |= {CPP_CLIENT: asking(cpp, work), PYTHON_CLIENT: asking(ours, work)}
        if work == "lookup":
            trials[_KEYS] = asking(ours, "keys")
        able = {peer.name: each for peer, each in peers.items() if work in peer.works}
        trials |= {name: asking(each, work) for name, each in able.items()}
        timings = interleave(trials, self._rounds, able)
        for name in timings.failures:
            able[name].close()
        return timings
