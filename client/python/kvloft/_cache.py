"""One namespace of the daemon, as a client sees it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from kvloft import _arguments, _inline, _named_pins
from kvloft._attachment import Attachment
from kvloft._connection import Connection
from kvloft._errors import InvalidArgument
from kvloft._keys import chain_keys, pack_keys
from kvloft._layout import Layout
from kvloft._lookup import Ending, Hit, Lease, Lookup, load_request
from kvloft._memory import Blocks, HostBuffer, Memory, check_memory
from kvloft._namespace import Group, Namespace
from kvloft._prefill import PrefillCost, prefill_message
from kvloft._ranking import MAX_RANKED_KEYS, Ranking
from kvloft._route import CopyPath
from kvloft._transfer import Event, Transfer, event_query
from kvloft._watch import ChunkEvent, Watch, read_events
from kvloft.v1 import kvloft_pb2 as pb


class Cache:
    """Comes from `Client.open`. Any thread may call it.

    `keys` is always a chain from its first key, and `start` a position in it.
    """

    def __init__(self, connection: Connection, namespace: Namespace) -> None:
        self._connection = connection
        self._namespace = namespace

    @property
    def name(self) -> str:
        return self._namespace.name

    @property
    def chunk_tokens(self) -> int:
        return self._namespace.chunk_tokens

    @property
    def groups(self) -> tuple[Group, ...]:
        return self._namespace.groups

    @property
    def chunk_bytes(self) -> int:
        """Of all groups together."""
        return sum(group.chunk_bytes for group in self.groups)

    def keys(self, token_ids: Iterable[int], salt: bytes | str = b"") -> list[bytes]:
        """One chained 16-byte key for each whole chunk."""
        return chain_keys(token_ids, self.chunk_tokens, salt)

    def host_buffer(self, slots: int) -> HostBuffer:
        """Registered shared memory for `slots` chunks."""
        return HostBuffer(self._connection, self._namespace, slots)

    def register(
        self,
        tensors: Sequence[object],
        layouts: Layout | Sequence[Layout] | None = None,
        *,
        copy_path: CopyPath = "direct",
    ) -> Memory:
        """Lets the daemon copy into and out of a rank's tensors, with a layout for each group.

        They are all on one GPU, or all on the host. Without a layout, each tensor's first
        dimension is the block id, and a chunk is whole blocks of all the tensors.

        With `copy_path` "direct" the daemon maps them, so host tensors must be built on
        `SharedMemory`. With "staged" this process copies them through a shared buffer, with torch.
        "auto" stages only what the daemon cannot map.
        """
        if not isinstance(tensors, list | tuple):
            raise InvalidArgument(f"tensors must be a list, not {type(tensors).__name__}")
        if layouts is not None:
            layouts = [layouts] if isinstance(layouts, Layout) else layouts
            layouts = _arguments.items("layouts", layouts)
        return Memory(self._connection, self._namespace, tensors, layouts, copy_path)

    def store(
        self,
        keys: Iterable[bytes],
        buffer: Memory,
        slots: Blocks,
        start: int = 0,
        *,
        event: Event | int | None = None,
        slices: int = 1,
        store_id: bytes | str = b"",
        keep_seconds: float = 0,
        engine_cache: int = 0,
    ) -> Transfer:
        """Copies chunk `start + i` out of `slots[i]`, once `event` has fired.

        With several ranks, each sends its slice under the same `store_id`, unique to this store.
        The whole chain counts as used, so a store of no slots keeps a prefix warm.
        `keep_seconds` asks that it is not evicted for so long, within the daemon's bounds.

        With the id of a reported `engine_cache`, the engine keeps these blocks, and will `offer`
        them before it evicts them. A pool that is short of room then need not keep its copies.
        """
        request = self._store_request(keys, buffer, slots, start, slices, store_id)
        request.keep_seconds = _whole_seconds(keep_seconds)
        request.engine_cache = _uint64("engine_cache", engine_cache)
        return Transfer(buffer, request if request.keys else None, event_query(event))

    def offer(
        self,
        keys: Iterable[bytes],
        buffer: Memory,
        slots: Blocks,
        origins: Iterable[bytes],
        start: int = 0,
        *,
        event: Event | int | None = None,
        slices: int = 1,
        store_id: bytes | str = b"",
    ) -> Transfer:
        """Like `store`, for chunks that the engine's own cache is about to evict.

        `origins[i]` is what `Transfer.origins` had for chunk `start + i`. An offer is no use of the
        chain, and brings back nothing that was purged or has expired. The pool may decline it.
        """
        request = self._store_request(keys, buffer, slots, start, slices, store_id)
        for origin in _arguments.items("origins", origins):
            request.origins.append(bytes(_arguments.byte_view("an origin", origin)))
        chunks = len(request.groups[0].ids) // buffer._route.layouts[0].blocks_per_chunk
        if len(request.origins) != chunks:
            raise InvalidArgument(
                f"an offer of {chunks} chunks needs as many origins, not {len(request.origins)}; "
                "offer only chunks whose store gave origins"
            )
        return Transfer(buffer, request if chunks else None, event_query(event))

    def _store_request(
        self,
        keys: Iterable[bytes],
        buffer: Memory,
        slots: Blocks,
        start: int,
        slices: int,
        store_id: bytes | str,
    ) -> pb.StoreRequest:
        check_memory(buffer, self._connection, self._namespace)
        packed, key_count = pack_keys(keys)
        groups, chunks = buffer._block_ids(slots, distinct=False)
        if isinstance(store_id, str):
            store_id = _arguments.text("store_id", store_id).encode()
        request = pb.StoreRequest(
            keys=packed,
            start=_check_start(start, chunks, key_count, "slots"),
            groups=groups,
            slices=_arguments.integer("slices", slices, low=1),
            store_id=bytes(_arguments.byte_view("store_id", store_id)),
        )
        if slices > 1 and not store_id:
            raise InvalidArgument("a store of several slices needs a store_id")
        return request

    def report_engine_cache(
        self, engine_cache: int, capacity_bytes: int, keys: Iterable[bytes] = ()
    ) -> Ranking:
        """Announces the engine's own prefix cache, and asks what the chunks of `keys` are worth.

        `engine_cache` is a random 64-bit id. Another one starts an empty cache, and 0 ends it. It
        lasts as long as the client and the daemon do. An older daemon's answer is an `Error`.
        """
        packed, key_count = pack_keys(keys)
        if key_count > MAX_RANKED_KEYS:
            raise InvalidArgument(f"a report takes at most {MAX_RANKED_KEYS} keys, not {key_count}")
        request = pb.ReportEngineCacheRequest(
            engine_cache=_uint64("engine_cache", engine_cache),
            capacity_bytes=_uint64("capacity_bytes", capacity_bytes),
            keys=packed,
        )
        return Ranking(self._connection, self._namespace, request)

    def lookup(
        self,
        keys: Iterable[bytes],
        start: int = 0,
        *,
        limit: int | None = None,
        readers: int = 1,
        request_id: str = "",
        lease_seconds: float = 60,
        prefill: PrefillCost | None = None,
        counts_misses: bool = True,
        last_chunk_tokens: int = 0,
        session: str = "",
    ) -> Hit:
        """Finds and leases the longest hit that ends after `start` and at `limit` at the latest.

        `readers` is how many ranks will load it. Lookups under one `request_id` count their tokens
        once, and each ends the lease of the one before. With `prefill` the hit ends where computing
        becomes quicker than restoring.

        Turn `counts_misses` off for tokens that something else supplies on a miss, or that were
        counted already. The daemon then counts only those that a load asks for. Such a lookup may
        say with `last_chunk_tokens` that its last chunk is only partly filled.

        `session` is an id that the turns of one conversation share. It informs the order of
        eviction, and the daemon gets only its hash.
        """
        return self.lookup_async(
            keys,
            start,
            limit=limit,
            readers=readers,
            request_id=request_id,
            lease_seconds=lease_seconds,
            prefill=prefill,
            counts_misses=counts_misses,
            last_chunk_tokens=last_chunk_tokens,
            session=session,
        ).wait()

    def lookup_async(
        self,
        keys: Iterable[bytes],
        start: int = 0,
        *,
        limit: int | None = None,
        readers: int = 1,
        request_id: str = "",
        lease_seconds: float = 60,
        prefill: PrefillCost | None = None,
        counts_misses: bool = True,
        last_chunk_tokens: int = 0,
        session: str = "",
    ) -> Lookup:
        """`lookup` without waiting."""
        request = _lookup_request(keys, start, limit, prefill, session)
        request.readers = _arguments.integer("readers", readers, low=1)
        request.request_id = _arguments.text("request_id", request_id)
        if _arguments.seconds("lease_seconds", lease_seconds) > 600:
            raise InvalidArgument(f"lease_seconds must be at most 600, not {lease_seconds}")
        request.lease_ms = math.ceil(lease_seconds * 1000)
        request.ignore_misses = not _arguments.switch("counts_misses", counts_misses)
        request.last_chunk_tokens = _arguments.integer("last_chunk_tokens", last_chunk_tokens)
        return Lookup(self._connection, self._namespace, request)

    def prefetch(
        self,
        keys: Iterable[bytes],
        start: int = 0,
        *,
        limit: int | None = None,
        prefill: PrefillCost | None = None,
        session: str = "",
        ending: Ending | None = None,
    ) -> Lookup:
        """Starts moving a hit into the pool, without a lease. Nobody need wait for the result.

        After a request, `ending` tells the eviction policy how its answer ended. With `start` at
        the end of the chain, nothing is moved.
        """
        request = _lookup_request(keys, start, limit, prefill, session)
        if ending is not None:
            _arguments.choice("ending", ending, get_args(Ending))
            request.ending = getattr(pb, f"ENDING_{ending.upper()}")
        return Lookup(self._connection, self._namespace, request)

    def load(
        self,
        lease: Lease,
        buffer: Memory,
        slots: Blocks,
        start: int | None = None,
        *,
        event: Event | int | None = None,
    ) -> Transfer:
        """`Hit.load` for a rank that was sent the lease."""
        if not isinstance(lease, Lease):
            raise InvalidArgument(f"lease must come from Hit.share, not be {type(lease).__name__}")
        check_memory(buffer, self._connection, self._namespace)
        return Transfer(buffer, load_request(lease, buffer, slots, start), event_query(event))

    def put(
        self,
        keys: Iterable[bytes],
        chunks: Iterable[Any],
        start: int = 0,
        *,
        keep_seconds: float = 0,
    ) -> int:
        """Stores bytes-like `chunks[i]` as chunk `start + i`. Returns how many are now held."""
        self._check_inline()
        packed, key_count = pack_keys(keys)
        views = []
        for index, chunk in enumerate(_arguments.items("chunks", chunks)):
            views.append(_arguments.byte_view(f"chunk {index}", chunk))
            if len(views[-1]) != self.chunk_bytes:
                raise InvalidArgument(
                    f"chunk {index} has {len(views[-1])} bytes; chunk_bytes is {self.chunk_bytes}"
                )
        start = _check_start(start, len(views), key_count, "chunks")
        keep = _whole_seconds(keep_seconds)

        def step(attachment: Attachment, deadline: float) -> int:
            namespace_id = attachment.open(self._namespace, deadline)
            header = pb.PutRequest(
                namespace_id=namespace_id, keys=packed, start=start, keep_seconds=keep
            )
            return _inline.put(attachment.channel, header, views, deadline)

        return self._connection.call(step) if views or keep else 0

    def get(self, keys: Iterable[bytes], start: int = 0) -> list[bytes]:
        """The chunks from `start` on that are held, up to the first that is not."""
        self._check_inline()
        packed, key_count = pack_keys(keys)
        start = _check_start(start, 0, key_count, "chunks")

        def step(attachment: Attachment, deadline: float) -> list[bytes]:
            namespace_id = attachment.open(self._namespace, deadline)
            request = pb.GetRequest(namespace_id=namespace_id, keys=packed, start=start)
            return _inline.get(attachment.channel, request, self.chunk_bytes, deadline)

        return self._connection.call(step) if start < key_count else []

    def pin(
        self,
        name: bytes | str,
        keys: Iterable[bytes],
        seconds: float,
        *,
        ticket: int = 0,
        batch: int = 0,
    ) -> int:
        """Adds the chain to the pin of that name, which then lasts at least `seconds` more.

        Its chunks are not evicted, within the daemon's bounds, whether they are held or come later.
        Returns a ticket, and with 0 seconds does nothing else. A call that passes one does nothing
        if the name has been unpinned since, unless that was with the same non-zero `batch`.
        """
        return _named_pins.pin(
            self._connection, self._namespace, name, keys, seconds, ticket, batch
        )

    def unpin(self, name: bytes | str, *, drop: bool = False, batch: int = 0) -> list[bytes]:
        """Ends the pin. `drop` also removes from the pool what nothing else protects.

        Returns the keys that were dropped, in any order.
        """
        return _named_pins.unpin(self._connection, self._namespace, name, drop, batch)

    def watch(self, *, list_held: bool = False) -> Watch:
        """Follows the chunks that enter and leave each tier. `list_held` adds those held now."""
        return Watch(self._connection, self._namespace, list_held)

    def locate(self, keys: Iterable[bytes]) -> list[ChunkEvent]:
        """Which tiers hold any keys, as "stored" events. It neither counts nor moves anything."""
        packed, _ = pack_keys(keys)

        def step(attachment: Attachment, deadline: float) -> list[ChunkEvent]:
            namespace_id = attachment.open(self._namespace, deadline)
            request = pb.LocateRequest(namespace_id=namespace_id, keys=packed)
            return read_events(attachment.channel.call("Locate", request, deadline).events)

        return self._connection.call(step)

    def report_audits(self, passed: int = 0, failed: int = 0, stopped: str = "") -> None:
        """Tells the daemon how many hits have passed and failed an audit since the last report.

        `stopped` is why this engine no longer uses or feeds the namespace, or empty if it does.
        It holds until the next report, or until the client or the daemon ends.
        """
        request = pb.ReportAuditsRequest(
            passed=_arguments.integer("passed", passed),
            failed=_arguments.integer("failed", failed),
            stopped=_arguments.text("stopped", stopped),
        )

        def step(attachment: Attachment, deadline: float) -> None:
            request.attachment = attachment.id
            request.namespace_id = attachment.open(self._namespace, deadline)
            attachment.channel.call("ReportAudits", request, deadline)

        self._connection.call(step)

    def _check_inline(self) -> None:
        self._connection.check_usable()
        if len(self.groups) > 1 or self.groups[0].window_chunks:
            raise InvalidArgument("put and get need one group without a window; use store and load")


def _check_start(start: int, chunks: int, key_count: int, what: str) -> int:
    start = _arguments.integer("start", start)
    if start > key_count:
        raise InvalidArgument(f"start is {start}, but there are only {key_count} keys")
    if start + chunks > key_count:
        raise InvalidArgument(
            f"more {what} than keys: {chunks} chunks from position {start} on need "
            f"{start + chunks} keys, not {key_count}; pass the whole chain"
        )
    return start


def _whole_seconds(keep_seconds: float) -> int:
    return math.ceil(_arguments.number("keep_seconds", keep_seconds))


def _uint64(name: str, value: int) -> int:
    return _arguments.integer(name, value, high=_arguments.UINT64_MAX)


def _session_hash(session: str) -> int:
    if not isinstance(session, str):
        raise InvalidArgument(f"session must be a string, not {session!r}")
    if not session:
        return 0
    digest = hashlib.sha256(session.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little")


def _lookup_request(
    keys: Iterable[bytes], start: int, limit: int | None, prefill: PrefillCost | None, session: str
) -> pb.LookupRequest:
    packed, key_count = pack_keys(keys)
    return pb.LookupRequest(
        keys=packed,
        start=_check_start(start, 0, key_count, "chunks"),
        limit=key_count if limit is None else min(_arguments.integer("limit", limit), key_count),
        prefill=prefill_message(prefill),
        session=_session_hash(session),
    )
