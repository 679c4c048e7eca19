"""The systems that kvloft is compared with."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from suite.processes import PEERS_DIR, ROOT
from suite.work import LIMITS


@dataclass(frozen=True)
class Peer:
    name: str
    folder: Path
    system: str
    works: Collection[str]
    environment: tuple[tuple[str, str], ...] = ()

    @property
    def python(self) -> Path:
        own = self.folder / "bin/python"
        return own if own.exists() else Path(sys.executable)

    def why_missing(self) -> str:
        """Empty if it is installed."""
        failure = self.folder.with_suffix(".failed")
        if failure.exists():
            return failure.read_text().strip()
        return "" if self.folder.exists() else "it is not installed"


# Two have their allocators keep what is freed, or page faults would take most of a store.
LMCACHE = Peer(
    "LMCache",
    PEERS_DIR / "lmcache",
    "suite.systems.lmcache_server:LmCache",
    (*LIMITS,),
    (
        ("MALLOC_ARENA_MAX", "1"),
        ("MALLOC_MMAP_MAX_", "0"),
        ("MALLOC_TRIM_THRESHOLD_", "4000000000"),
    ),
)
MOONCAKE = Peer(
    "Mooncake",
    PEERS_DIR / "mooncake",
    "suite.systems.mooncake_store:Mooncake",
    ("pool store", "pool load", "disk load", "lookup"),  # It writes to disk on a timer.
)
VLLM = Peer(
    "vLLM's fs tier",
    PEERS_DIR / "vllm",
    "suite.systems.vllm_fs_tier:VllmFsTier",
    ("disk store", "disk load", "lookup"),
)
VALKEY = Peer(
    "Valkey",
    PEERS_DIR / "valkey",
    "suite.systems.valkey_server:Valkey",
    ("pool store", "pool load", "lookup"),
    (("JE_MALLOC_CONF", "oversize_threshold:0,dirty_decay_ms:-1"),),
)
PEERS = (LMCACHE, MOONCAKE, VLLM, VALKEY)


def install_peers() -> None:
    subprocess.run([ROOT / "bench/install_peers.sh"], check=True)
