"""The vLLM connector (docs/vllm.md). Importing it needs vLLM."""

from kvloft._vllm_embeddings import keep_inputs_narrow
from kvloft.vllm._support import check_version

check_version()  # First, or an older vLLM would fail on some import and not say why.
keep_inputs_narrow()  # For an engine that names this module and has not run the plugin.

from kvloft.vllm._connector import KvloftConnector  # noqa: E402

__all__ = ["KvloftConnector"]
