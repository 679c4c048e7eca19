"""The `vllm.general_plugins` entry point. Every vLLM process runs it, so it imports little."""

import contextlib

from kvloft._vllm_embeddings import prevent_embedding_inputs


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with contextlib.suppress(ValueError):  # A process may load its plugins twice.
        KVConnectorFactory.register_connector("KvloftConnector", "kvloft.vllm", "KvloftConnector")
    prevent_embedding_inputs()
