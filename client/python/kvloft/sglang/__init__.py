"""A storage backend for SGLang's HiCache. See docs/sglang.md."""

from kvloft.sglang._storage import KvloftStorage

__all__ = ["KvloftStorage"]
