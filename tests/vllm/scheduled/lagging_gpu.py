"""A GPU that does its queued work as late as it may, beside loads that run as early as they may.

A step's zeroing, copies and forward pass wait in a queue until the scheduler takes the step's
output. A load whose event has fired ends before any more of that work is done. So work that a load
should have followed always comes after it, and spoils its blocks.
"""

import collections
import functools
import types

from daemon import wait_until

import kvloft
from kvloft.vllm._worker import WorkerSide


class LaggingGpu:
    def __init__(self, engine, monkeypatch):
        self.overtaken = []
        """For each load of each rank, how many passes it overtook, up to that of its own step."""
        self._queue = collections.deque()
        self._queued = self._done = 0
        self._steps = collections.deque()  # For each step in flight: its end, and if it computes.
        self._calls = []  # Lookups and loads, with their events and the steps then in flight.
        self._new_calls = []
        engine.settle()
        monkeypatch.setattr(WorkerSide, "_record_event", lambda _: self._event())
        for name in "lookup_async", "load":
            monkeypatch.setattr(kvloft.Cache, name, self._watched(getattr(kvloft.Cache, name)))
        for rank in engine.ranks:
            for name in "_prepare_blocks", "_forward":
                setattr(rank, name, functools.partial(self._enqueue, rank, getattr(rank, name)))
        execute, update = engine.execute, engine.scheduler.update_from_output

        def execute_later(plan, aggregator):
            engine._new_blocks.clear()  # Only loads may write out of turn.
            output = execute(plan, aggregator)
            self._steps.append((self._queued, bool(plan.num_scheduled_tokens)))
            self._calls += [(*each, list(self._steps)) for each in self._new_calls]
            self._new_calls.clear()
            self._finish_calls()
            return output

        def wait_for_output(plan, output):
            while self._done < self._steps[0][0]:
                self._queue.popleft()()
                self._done += 1
                self._finish_calls()
            self._steps.popleft()
            return update(plan, output)

        engine.execute, engine.scheduler.update_from_output = execute_later, wait_for_output

    def _enqueue(self, rank, work, *args, **kwargs):
        checkpoints = getattr(rank, "_checkpoints", {})

        def run():
            rank._checkpoints = checkpoints
            work(*args, **kwargs)

        self._queue.append(run)
        self._queued += 1

    def _event(self):
        position = self._queued
        return types.SimpleNamespace(query=lambda: self._done >= position)

    def _watched(self, call):
        def start(*args, **kwargs):
            self._new_calls.append((call(*args, **kwargs), kwargs.get("event")))
            return self._new_calls[-1][0]

        return start

    def _finish_calls(self):
        for call, event, steps in list(self._calls):
            if event is None or event.query():
                wait_until(call.done, "a lookup or load to end", 60)
                self._calls.remove((call, event, steps))
                if isinstance(call, kvloft.Transfer):
                    left = (computes for end, computes in steps if end > self._done)
                    self.overtaken.append(sum(left))
