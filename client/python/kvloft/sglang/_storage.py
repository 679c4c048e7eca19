"""SGLang's `HiCacheStorage` interface, for one rank."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import sglang
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.page_interleave import PageInterleaveHostPool
from sglang.srt.runtime_context import get_context, get_parallel

import kvloft
from kvloft._keys import MAX_KEYS
from kvloft.sglang import _fingerprint, _weight_watch
from kvloft.sglang._pages import Pages
from kvloft.sglang._pool import Chain, OpenPool, Pool
from kvloft.sglang._reconnecting_client import ReconnectingClient, logger
from kvloft.sglang._settings import FLAG, parse_settings

_TESTED_VERSION = "1.0.1"
_KV = str(PoolName.KV)
_START_UP_WAIT_S = 2.0
# Ranks may hold different boundaries, and SGLang takes the longest that all of them name.
_BOUNDARIES_FOR_SEVERAL_RANKS = 4
_MAX_BOUNDARIES_TRIED = 64


class KvloftStorage(HiCacheStorage):
    """SGLang calls it from its storage threads. A failure of the daemon is reported as a miss."""

    rank_keyed_mha_drafts = True
    # This counts for the whole process, so that a backend that is attached again does not bring
    # cleared pages back.
    _clears = 0

    def __init__(self, config: Any, _factory_arguments: object = None) -> None:
        # This comes first, so that all ranks begin to watch at the same request even if one fails
        # below.
        self._watch = _weight_watch.of_calling_scheduler()
        _check_support(config)
        self._config = config
        self._settings = parse_settings(config.extra_config)
        self._fingerprint = _fingerprint.fingerprint(self._settings.weights_id)
        # The name ends in the logical dtype, which the pools do not know: FP8 is bytes to them.
        self._fingerprint["kv_dtype"] = config.model_name.rpartition("dtype_")[2]
        self._fingerprint["pipeline_stage"] = f"{config.pp_rank} of {config.pp_size}"
        # The one rank that SGLang elects to write would leave the daemons of other nodes empty.
        self.requires_rank_local_backup = get_context().config_leaf("nnodes") > 1
        self._run_id = os.environ.get("SGLANG_RUN_ID") or uuid.uuid4().hex  # Equal on all ranks.
        # Other threads read this mapping, so it is replaced and never modified.
        self._pools: Mapping[str, Pool] = {}
        self._ranks = config.tp_size * config.pp_size
        self._warned_of_chains = False
        name = self._settings.namespace or _fingerprint.architecture()
        rank = config.pp_rank * config.tp_size + config.tp_rank
        self._client = ReconnectingClient(self._settings, name, rank, self._ranks)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, _KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name, config = str(host_pool_name), self._config
        if isinstance(host_pool, PageInterleaveHostPool):
            raise kvloft.InvalidArgument("kvloft does not support --enable-kv-cache-sharding")
        super().register_mem_host_pool_v2(host_pool, name)
        if isinstance(host_pool, LogicalHostPool):
            return  # It only numbers the pages of the other pools.
        sharded = isinstance(host_pool, MHATokenToKVPoolHost | MambaPoolHost)
        if config.is_rank_replicated and not sharded:
            share = "replicated"
        else:
            share = f"rank {config.tp_rank} of {config.tp_size}"
            # With data-parallel attention, SGLang's config counts one attention group only.
            share += f" in a world of {get_parallel().tp_size}"
        pool = Pool(
            Pages(name, host_pool),
            page_tokens=self.mem_pool_host.page_size,
            is_state=isinstance(host_pool, MambaPoolHost),
            fingerprint=self._fingerprint | {"tensor_parallel": share},
        )
        self._pools = {**self._pools, name: pool}

    def on_host_pools_registered(self) -> None:
        # Connecting now lets the first request hit.
        if (weights := self._weights(_START_UP_WAIT_S)) is not None:
            self._client.get(self._pools, self._changes(weights), _START_UP_WAIT_S)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Sequence[Any] | None = None, extra_info: Any = None
    ) -> Any:
        deadline = time.monotonic() + self._settings.lookup_timeout_seconds
        transfers = pool_transfers or ()
        with self._daemon(self._weights(self._settings.lookup_timeout_seconds)) as pools:
            if pools and keys:
                chain = _chain(keys, extra_info)
                whole = [_KV] if _KV in pools else []
                whole += [t.name for t in transfers if t.hit_policy == PoolHitPolicy.ALL_PAGES]
                windows = {
                    t.name: len(t.keys or ()) or 1
                    for t in transfers
                    if t.hit_policy == PoolHitPolicy.TRAILING_PAGES
                }
                if whole and all(
                    t.name in pools and t.name in (*whole, *windows) for t in transfers
                ):
                    result = self._find(pools, chain, whole, windows, deadline)
                    if result.extra_pool_hit_pages[whole[0]] < chain.pages:
                        held = result.extra_pool_hit_pages[whole[0]]
                        pools[whole[0]].count_miss(chain, held, _request_id(extra_info))
                    return result
        return PoolTransferResult(0, {}, [])

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._get(_KV, keys, host_indices, extra_info)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._set(_KV, keys, host_indices, extra_info)

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, Any]:
        results: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each in transfers:
            results[each.name] += self._get(each.name, each.keys, each.host_indices, extra_info)
        return results

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, Any]:
        results: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each in transfers:
            results[each.name] += self._set(each.name, each.keys, each.host_indices, extra_info)
        return results

    def clear(self) -> None:
        """Moves to namespaces of this run's own. Other engines may still want the old pages."""
        KvloftStorage._clears += 1

    def close(self) -> None:
        self._client.close()

    def get(self, *_: object, **__: object) -> NoReturn:
        """The calls that pass tensors by value, which `interface_v1` turns off."""
        raise NotImplementedError(f'kvloft needs "interface_v1": 1 in {FLAG}')

    set = batch_get = batch_set = get

    def _find(
        self,
        pools: Mapping[str, OpenPool],
        chain: Chain,
        whole: Sequence[str],
        windows: Mapping[str, int],
        deadline: float,
    ) -> Any:
        """The `whole` pools need every page, and the others a window before the boundary."""
        held = {name: pools[name].leading(chain, chain.pages, deadline) for name in whole}
        end = min(held.values())
        if not windows:
            return PoolTransferResult(end, held)
        wanted = _BOUNDARIES_FOR_SEVERAL_RANKS if self._ranks > 1 else 1
        boundaries: list[int] = []
        for _ in range(_MAX_BOUNDARIES_TRIED):
            if end == 0 or len(boundaries) == wanted:
                break
            agreed = min(
                pools[name].resumes_at(chain, end, window, deadline)
                for name, window in windows.items()
            )
            if agreed == end:
                boundaries.insert(0, end)
            end = min(agreed, end - 1)
        longest = max(boundaries, default=0)
        return PoolTransferResult(longest, held | dict.fromkeys(windows, longest), boundaries)

    def _get(self, name: str, keys: list[str] | None, indices: Any, extra_info: Any) -> list[bool]:
        keys, arrived = keys or [], 0
        deadline = time.monotonic() + self._settings.lookup_timeout_seconds
        weights = self._weights(self._settings.lookup_timeout_seconds)
        with self._daemon(weights) as pools:
            if self._holds_no_bytes(name):
                arrived = len(keys)
            elif keys and name in pools:
                arrived = pools[name].load(_chain(keys, extra_info), indices, deadline)
        if arrived and self._watch and (weights is None or not self._watch.accepts_load(weights)):
            arrived = 0  # The weights have changed meanwhile.
        return [page < arrived for page in range(len(keys))]

    def _set(self, name: str, keys: list[str] | None, indices: Any, extra_info: Any) -> list[bool]:
        keys, held = keys or [], 0
        if extra_info and extra_info.prefix_keys is None and not self._warned_of_chains:
            self._warned_of_chains = True
            logger.warning(
                "kvloft: a prompt's head may be evicted before its tail; set "
                '"hicache_storage_pass_prefix_keys": true in %s',
                FLAG,
            )
        weights = self._weights(self._settings.lookup_timeout_seconds, to_store=True)
        with self._daemon(weights) as pools:
            if self._holds_no_bytes(name):
                held = len(keys)
            elif keys and name in pools:
                held = pools[name].store(_chain(keys, extra_info), indices)
        return [page < held for page in range(len(keys))]

    def _holds_no_bytes(self, name: str) -> bool:
        return isinstance(self.registered_pools.get(name), LogicalHostPool)

    @contextlib.contextmanager
    def _daemon(self, weights: str | None) -> Iterator[Mapping[str, OpenPool]]:
        """Yields the open pools, or none. An error from the daemon ends the block silently."""
        if weights is None:
            yield {}
            return
        wait_s = self._settings.lookup_timeout_seconds
        try:
            yield self._client.get(self._pools, self._changes(weights), wait_s) or {}
        except kvloft.InvalidArgument as error:
            logger.error("kvloft: %s", error)
        except kvloft.Error as error:
            self._client.mark_down(error)

    def _weights(self, wait_s: float, to_store: bool = False) -> str | None:
        """Returns the id of the engine's weights, or None while the cache must not be used."""
        if self._watch is not None:
            return self._watch.for_store(wait_s) if to_store else self._watch.for_lookup(wait_s)
        # Without a scheduler no model can be found, and only the updates on record are known.
        updates = _fingerprint.weight_updates()
        return f"update {updates} of {self._run_id}" if updates else _weight_watch.STARTING_WEIGHTS

    def _changes(self, weights: str) -> dict[str, str]:
        """The fields in which the fingerprint differs from the one at the engine's start."""
        changes = {} if weights == _weight_watch.STARTING_WEIGHTS else {"weights": weights}
        if clears := KvloftStorage._clears:
            changes["reset"] = f"{clears} of {self._run_id}"
        return changes


def _check_support(config: Any) -> None:
    if sglang.__version__ != _TESTED_VERSION:
        logger.warning("kvloft is tested with SGLang %s only", _TESTED_VERSION)
    if config.attn_cp_size > 1 or config.dcp_size > 1:
        raise kvloft.InvalidArgument("kvloft does not support context parallelism")
    # SGLang reads this once the backend exists. Without it, pages come with no chain or address.
    if not config.extra_config.setdefault("interface_v1", 1):
        raise kvloft.InvalidArgument(f"kvloft needs interface_v1; remove it from {FLAG}")


def _chain(keys: Sequence[str], extra_info: Any) -> Chain:
    """Converts SGLang's page hashes to keys.

    A page's hash covers all the pages before it, so the prefix matters only to the order of
    eviction.
    """
    keys = keys[:MAX_KEYS]
    prefix = (extra_info and extra_info.prefix_keys) or []
    prefix = prefix[max(len(prefix) + len(keys) - MAX_KEYS, 0) :]
    return Chain([hashlib.sha256(k.encode()).digest()[:16] for k in (*prefix, *keys)], len(prefix))


def _request_id(extra_info: Any) -> str:
    return str(((extra_info and extra_info.extra_info) or {}).get("request_id") or "")
