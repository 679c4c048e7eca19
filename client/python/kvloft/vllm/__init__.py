"""The vLLM connector (docs/vllm.md). Importing it needs vLLM."""

from kvloft.vllm._support import check_version

check_version()  # First, or an older vLLM would fail on some import and not say why.

from kvloft.vllm._connector import KvloftConnector  # noqa: E402

__all__ = ["KvloftConnector"]
