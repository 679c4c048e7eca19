"""The vLLM connector (docs/vllm.md). Importing it needs vLLM."""

from kvloft._vllm_embeddings import prevent_embedding_inputs
from kvloft.vllm._support import check_version

check_version()  # This comes first, or an older vLLM would fail on some import without saying why.
# This covers an engine that names this module and has not run the plugin.
prevent_embedding_inputs()

from kvloft.vllm._connector import KvloftConnector  # noqa: E402

__all__ = ["KvloftConnector"]
