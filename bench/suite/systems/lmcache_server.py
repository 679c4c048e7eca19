"""LMCache's server, through the client that its connector for vLLM uses."""

from __future__ import annotations

import ctypes
import itertools
from pathlib import Path
from typing import Any

import torch
import zmq
from lmcache.utils import EngineType
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
from lmcache.v1.multiprocess.group_view import EngineGroupInfo
from lmcache.v1.multiprocess.transfer_context import create_transfer_context
from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

from suite.daemons import start_lmcache
from suite.processes import Failure, wait_until
from suite.system import Prompt, Setup, System
from suite.work import BLOCK_TOKENS

_TIMEOUT_S = 60.0
_HEADS = 8


class LmCache(System):
    def __init__(self, setup: Setup) -> None:
        self._geometry = geometry = setup.geometry
        self._disk = setup.disk
        self._files: dict[int, set[Path]] = {}
        self._request_ids = map(str, itertools.count())
        self.server_pid, port = start_lmcache(
            setup.stack, 4 * geometry.size_bytes, geometry.chunk_tokens, setup.disk
        )
        self._client = RequestClientFactory.create(f"tcp://127.0.0.1:{port}", context=zmq.Context())
        setup.stack.callback(self._client.close)

        head_size = geometry.block_bytes // (2 * BLOCK_TOKENS * _HEADS * 2)
        shape = (2 * geometry.blocks, 2, BLOCK_TOKENS, _HEADS, head_size)
        self._tensors = {
            str(layer): torch.zeros(shape, dtype=torch.bfloat16) for layer in range(geometry.layers)
        }
        self._context = create_transfer_context(
            self._tensors, mode="engine_driven", instance_id=1, req_client=self._client
        )
        setup.stack.callback(self._context.close)
        group = EngineGroupInfo(
            engine_group_id=0,
            layer_indices=tuple(range(geometry.layers)),
            tokens_per_block=BLOCK_TOKENS,
        )
        self._context.register(
            *(self._tensors, "bench", 1, geometry.blocks_per_chunk, _TIMEOUT_S),
            layout_hints={"kv_layout": "NHD"},
            engine_group_infos=[group],
            engine_type=EngineType.VLLM,
        )
        self.layers = [
            memoryview((ctypes.c_char * each.nbytes).from_address(each.data_ptr())).cast("B")
            for each in self._tensors.values()
        ]

    def _key(self, prompt: Prompt, worker_id: int | None) -> Any:
        return IPCCacheServerKey.from_token_ids(
            model_name="bench",
            world_size=1,
            num_kv_readers=1,
            worker_id=worker_id,
            token_ids=prompt.tokens,
            start=0,
            end=len(prompt.tokens),
            request_id=self._request_id,
        )

    def _move(self, submit: Any, prompt: Prompt, blocks: list[int]) -> None:
        event = self._context.create_recorded_event()
        key, blocks_per_chunk = self._key(prompt, 0), self._geometry.blocks_per_chunk
        future = submit(self._request_id, key, self._tensors, [blocks], event, blocks_per_chunk)
        if not future.result(timeout=_TIMEOUT_S):
            raise Failure(f"LMCache's {submit.__name__} failed")

    def store(self, prompt: Prompt, blocks: list[int]) -> None:
        self._request_id = next(self._request_ids)
        self._move(self._context.submit_store, prompt, blocks)

    def wait_for_drive(self, prompt: Prompt) -> None:
        """A chunk's file gets its name once it is written."""
        earlier = set().union(*self._files.values())

        def written() -> bool:
            assert self._disk
            self._files[prompt.number] = set(self._disk.glob("*.data")) - earlier
            return len(self._files[prompt.number]) == self._geometry.chunks

        wait_until(written, "LMCache to write to disk", pause_s=0.005)

    def lookup(self, prompt: Prompt) -> int:
        self._request_id = next(self._request_ids)
        self._client.lookup(self._key(prompt, None), 1).result(timeout=_TIMEOUT_S)
        status = self._client.wait_prefetch_status(self._request_id, _TIMEOUT_S)
        return int(status.result(timeout=_TIMEOUT_S) or 0)

    def load(self, prompt: Prompt, blocks: list[int]) -> None:
        self._move(self._context.submit_retrieve, prompt, blocks)

    def release(self, prompt: Prompt, loaded: bool) -> None:
        if not loaded:
            self._client.free_lookup_locks(self._key(prompt, None), 1).result(timeout=_TIMEOUT_S)
        self._client.end_session(self._request_id).result(timeout=_TIMEOUT_S)

    def leave_on_disk(self, prompt: Prompt) -> None:
        self._client.clear().result(timeout=_TIMEOUT_S)

    def forget(self, prompt: Prompt) -> None:
        self._client.clear().result(timeout=_TIMEOUT_S)
        for file in self._files.pop(prompt.number, ()):
            file.unlink()
