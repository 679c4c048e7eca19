"""Stands in for a disaggregated-prefill connector, whose requests name what a prefiller holds."""

from dataclasses import dataclass, field
from typing import ClassVar

from vllm.distributed.kv_transfer.kv_connector.v1 import base


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):
    pass


@dataclass
class Receives(base.KVConnectorMetadata):
    ranges: dict[str, range | None] = field(default_factory=dict)  # None for the whole hit.
    broken_blocks: dict[str, list[int]] = field(default_factory=dict)


class TransferConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """kv_transfer_params has the `tokens` that it delivers, and how many times it `hesitates`.

    With `fails`, it promises them for the same step and writes nothing. With `breaks`, it reports
    that its load has failed.
    """

    supports_load_range = True
    deliver: ClassVar = None  # Set by the test: fills a request's blocks on every rank.

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._receives = Receives()
        self._broken_blocks = set()

    def get_handshake_metadata(self):
        return Handshake()

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        assert metadata and all(isinstance(each, Handshake) for each in metadata.values())

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        params = request.kv_transfer_params or {}
        if params.get("hesitates"):
            params["hesitates"] -= 1
            return None, False
        tokens = max(params.get("tokens", 0) - num_computed_tokens, 0)
        return tokens, tokens > 0 and not params.get("fails")

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        params = request.kv_transfer_params
        if num_external_tokens and params.get("breaks"):
            self._receives.broken_blocks[request.request_id] = blocks.get_block_ids()[0]
            params["tokens"] = 0
        elif num_external_tokens and not params.get("fails"):
            self._receives.ranges[request.request_id] = None

    def update_state_after_alloc_for_range(self, request, blocks, load_range):
        tokens = range(load_range.start_token, load_range.end_token)
        self._receives.ranges[request.request_id] = tokens

    def build_connector_meta(self, scheduler_output):
        receives, self._receives = self._receives, Receives()
        return receives

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def start_load_kv(self, forward_context, **kwargs):
        self._receives = self._get_connector_metadata()
        for request_id, tokens in self._receives.ranges.items():
            type(self).deliver(self._vllm_config.parallel_config.rank, request_id, tokens)

    def get_finished(self, finished_req_ids):
        receives, self._receives = self._receives, Receives()
        self._broken_blocks.update(*receives.broken_blocks.values())
        return None, {*receives.ranges, *receives.broken_blocks}

    def get_block_ids_with_load_errors(self):
        blocks, self._broken_blocks = self._broken_blocks, set()
        return blocks

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        pass
