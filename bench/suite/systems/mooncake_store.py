"""Mooncake Store with its memory in the engine's own process, which makes a move a memcpy."""

from __future__ import annotations

import os
from pathlib import Path

import mooncake
from mooncake.store import MooncakeDistributedStore

from suite.processes import Failure, free_port, server, wait_until
from suite.system import Addresses, Prompt, Setup, System, address_of, private_layers


class Mooncake(System):
    def __init__(self, setup: Setup) -> None:
        geometry = setup.geometry
        port = free_port()
        command: list[object] = [Path(mooncake.__file__).with_name("mooncake_master")]
        command += ["--rpc_address=127.0.0.1", f"--rpc_port={port}"]
        command += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
        command += ["--enable_metric_reporting=false"]
        if setup.disk:
            # A chunk can be taken out of memory only once its lease has run out.
            command += ["--enable_offload=true", "--default_kv_lease_ttl=1500"]
        setup.stack.enter_context(server("Mooncake's master", command, port))

        os.environ.update(
            MC_STORE_MEMCPY="1",
            MC_MS_AUTO_DISC="0",
            MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER="8192",  # Or a load from disk has too many pieces.
            MOONCAKE_OFFLOAD_USE_URING="true",
            MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS="1",
            MOONCAKE_OFFLOAD_BUCKET_KEYS_LIMIT=str(geometry.chunks),
            MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES=str(3 * geometry.size_bytes),
        )
        self._store = MooncakeDistributedStore()
        setup.stack.callback(delattr, self, "_store")  # Its destructor needs the master.
        status = self._store.setup(
            local_hostname="127.0.0.1",
            metadata_server="P2PHANDSHAKE",
            global_segment_size=max(4 * geometry.size_bytes, 64 << 20),
            local_buffer_size=geometry.size_bytes,
            protocol="tcp",
            rdma_devices="",
            master_server_addr=f"127.0.0.1:{port}",
            enable_ssd_offload=bool(setup.disk),
            ssd_offload_path=str(setup.disk or ""),
        )
        self.layers = private_layers(geometry)
        size_bytes = geometry.layers * geometry.layer_bytes
        if status := status or self._store.register_buffer(address_of(self.layers[0]), size_bytes):
            raise Failure(f"Mooncake's client did not start: status {status}")
        self._addresses = Addresses(self.layers, geometry)
        pieces_per_chunk = geometry.layers * geometry.blocks_per_chunk
        self._sizes = [[geometry.block_bytes] * pieces_per_chunk] * geometry.chunks
        self._in_memory: set[int] = set()

    def store(self, prompt: Prompt, blocks: list[int]) -> None:
        addresses = self._addresses.of(blocks)
        statuses = self._store.batch_put_from_multi_buffers(prompt.names, addresses, self._sizes)
        if any(statuses):
            raise Failure(f"a store ended with status {min(statuses)}")
        self._in_memory.add(prompt.number)

    def lookup(self, prompt: Prompt) -> int:
        return [*self._store.batch_is_exist(prompt.names), 0].index(0)

    def load(self, prompt: Prompt, blocks: list[int]) -> None:
        addresses = self._addresses.of(blocks)
        sizes = self._store.batch_get_into_multi_buffers(prompt.names, addresses, self._sizes)
        if min(sizes) < 0:
            raise Failure(f"a load ended with status {min(sizes)}")

    def wait_for_drive(self, prompt: Prompt) -> None:
        def on_disk() -> bool:
            replicas = self._store.batch_get_replica_desc(prompt.names).values()
            return all(any(each.is_local_disk_replica() for each in some) for some in replicas)

        wait_until(on_disk, "Mooncake to write to disk")

    def leave_on_disk(self, prompt: Prompt) -> None:
        left = set(prompt.names)

        def cleared() -> bool:
            segment = self._store.get_hostname()
            left.difference_update(self._store.batch_replica_clear(list(left), segment))
            return not left

        if prompt.number in self._in_memory:
            wait_until(cleared, "Mooncake to drop its copies in memory", pause_s=0.1)
            self._in_memory.remove(prompt.number)

    def forget(self, prompt: Prompt) -> None:
        self._store.batch_remove(prompt.names, force=True)
