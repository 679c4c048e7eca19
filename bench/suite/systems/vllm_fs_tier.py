"""The file-system tier of vLLM's OffloadingConnector, with one job for a prompt as in vLLM.

The tier moves chunks between files and the connector's pool. vLLM can copy between that pool and
an engine only on a GPU, so here that step is a memcpy of each piece, on every core.
"""

from __future__ import annotations

import concurrent.futures
import ctypes
import itertools
import mmap
import os
import threading
import time
from types import SimpleNamespace

import numpy
from vllm.v1.kv_offload.base import LookupResult, ReqContext, make_offload_key
from vllm.v1.kv_offload.tiering.base import ParentContext
from vllm.v1.kv_offload.tiering.fs.manager import FileSystemTierManager
from vllm.v1.kv_offload.tiering.manager import TieringTransferJob

from suite.processes import CORES, Failure, scratch_folder
from suite.system import Addresses, Prompt, Setup, System, address_of, private_layers
from suite.work import BLOCK_TOKENS, Geometry


def _spec(geometry: Geometry) -> SimpleNamespace:
    """What the tier reads of an engine's configuration, to name its files."""
    sizes = dict.fromkeys(("tp_size", "pp_size", "pcp_size", "dcp_size"), 1)
    config = SimpleNamespace(
        groups=[],
        parallel=SimpleNamespace(**sizes, rank=0, is_parallelism_agnostic=True),
        model=SimpleNamespace(name="bench", dtype="bfloat16"),
        cache=SimpleNamespace(tokens_per_hash=BLOCK_TOKENS),
        canonical_layout=False,
        replicated_layout=False,
    )
    return SimpleNamespace(config=config, blocks_per_chunk=geometry.blocks_per_chunk)


class VllmFsTier(System):
    def __init__(self, setup: Setup) -> None:
        self._geometry = geometry = setup.geometry
        self.layers = private_layers(geometry)
        self._addresses = Addresses(self.layers, geometry)
        self._pool = memoryview(mmap.mmap(-1, geometry.size_bytes))  # Shared, as vLLM's is.
        self._threads = min(CORES, 16)
        self._copiers = concurrent.futures.ThreadPoolExecutor(self._threads)
        self._ids = itertools.count()
        folder = setup.disk or setup.stack.enter_context(scratch_folder(setup.memory_path))
        chunks = self._pool.cast("B", [geometry.chunks, geometry.chunk_bytes])
        parent = ParentContext(threading.Lock(), chunks)
        self._tier = FileSystemTierManager(_spec(geometry), parent, "fs", str(folder))
        setup.stack.callback(self._tier.shutdown)

    def _copy(self, blocks: list[int], to_pool: bool) -> None:
        size_bytes, first = self._geometry.block_bytes, address_of(self._pool)
        scattered = list(itertools.chain.from_iterable(self._addresses.of(blocks)))
        packed = range(first, first + len(self._pool), size_bytes)
        pairs = list(zip(*((packed, scattered) if to_pool else (scattered, packed)), strict=True))

        def copy_share(thread: int) -> None:
            for target, source in pairs[thread :: self._threads]:
                ctypes.memmove(target, source, size_bytes)

        list(self._copiers.map(copy_share, range(self._threads)))

    def _run_job(self, prompt: Prompt, is_load: bool) -> None:
        keys = [make_offload_key(key, 0) for key in prompt.keys]
        slots = numpy.arange(len(keys))
        job = (next(self._ids), ReqContext("job"), keys, is_load)
        if is_load:
            self._tier.submit_load(TieringTransferJob(*job, alloc_fn=lambda *_: (keys, slots)))
        else:
            self._tier.submit_store(TieringTransferJob(*job, chunk_ids=slots))
        self._tier._pool.wait_idle()  # Its public drain_jobs cancels a load that has not begun.
        if not all(result.success for result in self._tier.get_finished_jobs()):
            raise Failure("a job of vLLM's tier failed")

    def store(self, prompt: Prompt, blocks: list[int]) -> None:
        self._copy(blocks, to_pool=True)
        self._run_job(prompt, is_load=False)

    def lookup(self, prompt: Prompt) -> int:
        """Asks again at once, where vLLM would wait for its next step."""
        self._request = request = ReqContext(str(next(self._ids)))
        keys = [make_offload_key(key, 0) for key in prompt.keys]
        for key in keys:
            self._tier.lookup(key, request)
        while self._tier.lookup(keys[-1], request) is LookupResult.RETRY:
            self._tier.on_schedule_end(None)
            time.sleep(0)
        hits = [self._tier.lookup(key, request) is LookupResult.HIT for key in keys]
        return [*hits, False].index(False)

    def load(self, prompt: Prompt, blocks: list[int]) -> None:
        self._run_job(prompt, is_load=True)
        self._copy(blocks, to_pool=False)

    def release(self, prompt: Prompt, loaded: bool) -> None:
        self._tier.on_request_finished(self._request)

    def forget(self, prompt: Prompt) -> None:
        for key in prompt.keys:
            os.unlink(self._tier.file_mapper.get_file_name(make_offload_key(key, 0)))
