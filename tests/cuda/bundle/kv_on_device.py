"""A pytest plugin that puts the KV caches of the scheduled vLLM tests on the GPU.

vLLM plans and lays them out as before. The simulated ranks then read and write them through torch,
on its default stream, and the connector and the daemon meet CUDA tensors and events.
"""

import gc
import random
import sys
from collections.abc import Callable
from typing import Any

import device
import numpy as np
import pytest
import torch
from daemon import Daemon, wait_until
from findings import report

import kvloft

# Where vLLM finds a GPU it would use the machine's Triton, which is not the version that it needs.
sys.modules["triton"] = None

# It must stop the daemon within a copy, but a GPU finishes what it was given without the daemon.
_NEEDS_HOST_COPIES = "test_a_daemon_that_wakes_in_the_middle_of_a_copy_writes_to_no_block_in_use"


class DeviceArray:
    """A tensor of bytes, with as much of numpy's interface as the simulated ranks use."""

    events_are_simulated: Callable[[], bool]
    """A test's own events take it that a write has ended when its call returns."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.shape = tensor, tuple(tensor.shape)

    def __getitem__(self, index: Any) -> Any:
        """As in numpy, a slice gives a view and arrays of indices give a copy."""
        if isinstance(index, slice):
            return DeviceArray(self._tensor[index])
        return self._tensor[tuple(map(_on_device, index))].cpu().numpy()

    def __setitem__(self, index: Any, value: Any) -> None:
        index = index if index is ... else tuple(map(_on_device, index))
        self._tensor[index] = value if isinstance(value, int) else _on_device(value)
        if self.events_are_simulated():
            device.wait()

    def __eq__(self, other: object) -> Any:
        return self._on_host() == other

    @property
    def flat(self) -> Any:
        return self._on_host().flat

    def tobytes(self) -> bytes:
        return bytes(self._on_host().tobytes())

    def _on_host(self) -> Any:
        return self._tensor.cpu().numpy()


def _on_device(array: Any) -> Any:
    if isinstance(array, DeviceArray):
        return array._tensor
    return torch.from_numpy(np.array(array)).to(device.DEVICE)


def _moved(tensors: dict[str, Any]) -> dict[str, Any]:
    """The same views, of zeroed memory on the GPU."""
    if torch.cuda.memory_allocated() > 2 << 30:
        gc.collect()  # Earlier tests' KV caches lie in cycles.
    storages, moved = {}, {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = device.zeros(storage.nbytes()).untyped_storage()
        moved[name] = torch.empty(0, dtype=tensor.dtype, device=device.DEVICE).set_(
            storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
    return moved


def _warmed_up(daemon: Daemon) -> Daemon:
    """Has it make its CUDA context, which would otherwise use up the tests' short timeouts."""
    with kvloft.connect(daemon.address, timeout=120, engine="warm-up") as client:
        client.open("warm-up", 4096).register([device.zeros(4096).view(1, -1)]).close()
    wait_until(lambda: "warm-up" not in str(daemon.status()["engines"]), "its client to leave")
    return daemon


def _without_warm_up(status: dict[str, Any]) -> dict[str, Any]:
    return status | {"namespaces": [it for it in status["namespaces"] if it["name"] != "warm-up"]}


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # The tests' conftest.py has imported these by now, in the order that vLLM needs.
    from simulated_rank import Pages
    from vllm.v1.worker import utils

    from kvloft.vllm import _layout
    from kvloft.vllm._worker import WorkerSide

    allocate, start, status = utils.allocate_kv_cache, Daemon.start, kvloft.Client.status
    utils.allocate_kv_cache = lambda *arguments: _moved(allocate(*arguments))
    Pages.as_array, record = DeviceArray, WorkerSide._record_event
    DeviceArray.events_are_simulated = staticmethod(lambda: WorkerSide._record_event is not record)
    Daemon.start = lambda daemon: _warmed_up(start(daemon))
    kvloft.Client.status = lambda client: _without_warm_up(status(client))
    _layout.share_host_memory = lambda layers: None  # Only a rehearsal's tensors get there.

    for item in items:
        if item.originalname == _NEEDS_HOST_COPIES:
            item.add_marker(pytest.mark.skip(reason="it needs copies by the CPU"))
    # A run that is cut short has then sampled every file.
    random.Random(0).shuffle(items)


class _Outcomes:
    """Reports each test as it ends, where pytest would wait for the end of the run."""

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        report("collected", tests=len(ids))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstdout[-3000:]}")
        if report.when == "call" or not report.passed:
            _report_test(report.nodeid, report.outcome)


def _report_test(test: str, outcome: str) -> None:
    report("tests", test=test, outcome=outcome)


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # The workers' reports arrive in the first process.
        config.pluginmanager.register(_Outcomes())
