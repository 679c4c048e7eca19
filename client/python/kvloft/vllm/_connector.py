"""vLLM's connector hooks. vLLM makes one instance in the scheduler and one in the worker."""

from __future__ import annotations

from typing import Any

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvloft import InvalidArgument
from kvloft._namespace import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES
from kvloft.vllm import _layout
from kvloft.vllm._fingerprint import fingerprint
from kvloft.vllm._messages import NamespaceSpec, StepPlan
from kvloft.vllm._scheduler import SchedulerSide
from kvloft.vllm._settings import parse_settings
from kvloft.vllm._support import check_engine, logger
from kvloft.vllm._worker import WorkerSide


class KvloftConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps the KV of prompts in a kvloft daemon."""

    _scheduler: SchedulerSide  # From the handshake on.
    _worker: WorkerSide  # From `register_kv_caches` on.

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer_config = vllm_config.kv_transfer_config
        self._settings = parse_settings(transfer_config.kv_connector_extra_config)
        check_engine(vllm_config, kv_cache_config)
        self._missing_blocks: set[int] = set()
        policy = transfer_config.kv_load_failure_policy
        if role == KVConnectorRole.SCHEDULER and policy != "recompute":
            logger.warning(
                "kvloft: kv_load_failure_policy is %r, so a fault of the cache fails requests; "
                'set it to "recompute" in --kv-transfer-config',
                policy,
            )

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> KVCacheAccess:
        return KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """With this a block is one copy. The CPU backend has only its own layout."""
        return "BHLNC" if vllm_config.device_config.device_type == "cuda" else None

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for side in (getattr(self, "_scheduler", None), getattr(self, "_worker", None)):
            if side is not None:
                side.close()

    # The worker's hooks, in the order of their calls.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, group = self._vllm_config, self._kv_cache_config.kv_cache_groups[0]
        layers = {name: kv_caches[name] for name in group.layer_names}
        if config.device_config.device_type == "cpu":
            _layout.share_host_memory(layers)
        else:
            logger.warning("kvloft: the GPU path is experimental")
        memory = _layout.describe(layers, self._kv_cache_config.num_blocks)
        if not MIN_CHUNK_BYTES <= memory.block_bytes <= MAX_CHUNK_BYTES:
            raise InvalidArgument(
                f"a block has {memory.block_bytes} bytes, and kvloft takes 4 KiB to 256 MiB; "
                "change --block-size"
            )
        modules = [config.compilation_config.static_forward_context[name] for name in layers]
        self._spec = NamespaceSpec(
            self._settings.namespace or config.model_config.architecture,
            fingerprint(config, self._settings.weights_id, memory.description, modules),
            memory.block_bytes,
            group.block_size,
        )
        self._worker = WorkerSide(self._settings, self._spec, memory)

    def get_handshake_metadata(self) -> NamespaceSpec:
        return self._spec

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        plan = self._get_connector_metadata()
        self._worker.start(plan.loads, plan.reset_id)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Whole blocks are stored after the step."""

    def wait_for_save(self) -> None:
        """Only starts the stores: the scheduler's side holds their blocks until they end."""
        plan = self._get_connector_metadata()
        self._worker.start(plan.stores, plan.reset_id)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results = self._worker.poll()
        self._missing_blocks |= results.missing_blocks
        return KVConnectorTransferResults(
            finished_recving=results.finished, failed_recving=results.failed
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        missing, self._missing_blocks = self._missing_blocks, set()
        return missing

    def build_connector_worker_meta(self) -> Any:
        return self._worker.take_report()

    # The scheduler's hooks, in the order of their calls.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._block_pool = gpu_block_pool

    def set_xfer_handshake_metadata(self, metadata: dict[int, Any]) -> None:
        self._scheduler = SchedulerSide(
            self._settings,
            metadata[0],
            self._block_pool,
            loads=self._kv_transfer_config.is_kv_consumer,
            stores=self._kv_transfer_config.is_kv_producer,
        )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepPlan:
        return self._scheduler.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta is not None:
            self._scheduler.take_report(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return self.request_finished(request, block_ids)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True
