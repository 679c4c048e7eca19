"""The client of kvloft, a KV cache daemon for LLM serving. Start with `connect`."""

from kvloft._cache import Cache
from kvloft._client import Client, connect
from kvloft._errors import (
    Cancelled,
    Error,
    FellBehind,
    InvalidArgument,
    LoadClaimed,
    PermissionDenied,
    ResourceExhausted,
    Unavailable,
)
from kvloft._keys import chain_keys
from kvloft._layout import Layout, Piece
from kvloft._lookup import Hit, Lease, Lookup
from kvloft._memory import HostBuffer, Memory
from kvloft._namespace import Group
from kvloft._prefill import PrefillCost
from kvloft._ranking import Ranking
from kvloft._tensors import DevicePointer, SharedMemory
from kvloft._transfer import Transfer
from kvloft._version import VERSION
from kvloft._watch import ChunkEvent, Watch

__version__ = VERSION

__all__ = [
    "Cache",
    "Cancelled",
    "ChunkEvent",
    "Client",
    "DevicePointer",
    "Error",
    "FellBehind",
    "Group",
    "Hit",
    "HostBuffer",
    "InvalidArgument",
    "Layout",
    "Lease",
    "LoadClaimed",
    "Lookup",
    "Memory",
    "PermissionDenied",
    "Piece",
    "PrefillCost",
    "Ranking",
    "ResourceExhausted",
    "SharedMemory",
    "Transfer",
    "Unavailable",
    "Watch",
    "chain_keys",
    "connect",
]
