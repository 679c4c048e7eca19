"""Bits that flip in the pool, and its files deleted, under a running daemon."""

import itertools
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oracle
import pytest
from daemon import BIN_DIR, wait_until
from oracle import KIB, MIB, chain, connect
from test_confinement import WithMounts
from test_peers import start_borrower

CHUNK_BYTES = 64 * KIB
KEYS = chain("prompt", 8)


def flip_bits(daemon, cache, keys):
    with (daemon.memory_path / "kvloft.data").open("r+b") as file:
        pool = file.read()
        for key in keys:
            at = pool.index(oracle.content(cache, key)) + 1000
            os.pwrite(file.fileno(), bytes([pool[at] ^ 1]), at)


def wait_for_new_files(daemon, losses=1):
    def renewed():
        pool = daemon.tier("memory")
        return pool["io_errors"] == losses and pool["healthy"]

    wait_until(renewed, "the pool to move to new files")


@pytest.mark.parametrize("read", [oracle.load, oracle.get])
def test_a_flipped_bit_is_mended_from_a_tier_within_the_load(start_daemon, read):
    daemon = start_daemon(memory="8MiB", disk="16MiB")
    with connect(daemon) as client:
        cache = client.open("model", CHUNK_BYTES)
        oracle.store_on_every_tier(client, cache, KEYS)
        flip_bits(daemon, cache, KEYS[2:4])
        assert read(cache, KEYS) == read(cache, KEYS) == len(KEYS)
    assert daemon.tier("memory")["checksum_failures"] == 2
    assert daemon.tier("disk")["read_bytes"] == 2 * CHUNK_BYTES
    wait_until(lambda: "with a wrong checksum" in daemon.log())


def test_without_a_tier_flipped_bits_are_a_miss_that_one_store_mends(start_daemon):
    daemon = start_daemon("--threads", "1", memory="32MiB")
    keys = chain("long", 16)
    with connect(daemon) as client:
        cache = client.open("model", MIB)
        oracle.store(cache, keys)
        flip_bits(daemon, cache, keys[3:])
        assert oracle.load(cache, keys) == 3
        assert daemon.status()["missed_tokens"]["damaged"] > 0
        oracle.store(cache, keys)
        assert oracle.load(cache, keys) == len(keys)


def test_a_peer_is_lent_the_tiers_copy_of_a_chunk_with_a_flipped_bit(start_daemon):
    lender = start_daemon(tcp=True, memory="8MiB", disk="16MiB")
    with connect(lender) as client:
        cache = client.open("model", CHUNK_BYTES)
        oracle.store_on_every_tier(client, cache, KEYS)
        flip_bits(lender, cache, KEYS[2:3])
    with connect(start_borrower(start_daemon, lender.tcp_address)) as client:
        assert oracle.load(client.open("model", CHUNK_BYTES), KEYS) == len(KEYS)
    assert lender.tier("memory")["checksum_failures"] == 1


@pytest.mark.parametrize("name", ["kvloft.data", "kvloft.table", ""])
def test_a_deleted_pool_is_made_again_with_its_chunks_and_purges(start_daemon, name):
    daemon = start_daemon(memory="20MiB")
    with connect(daemon) as client:
        kept, purged = client.open("kept", CHUNK_BYTES), client.open("purged", CHUNK_BYTES)
        assert daemon.run("purge", "--all").returncode == 0
        oracle.store(kept, KEYS)
        oracle.store(purged, KEYS)
        (daemon.memory_path / name).unlink() if name else shutil.rmtree(daemon.memory_path)
        assert daemon.run("purge", "--namespace", "purged").returncode == 0
        wait_for_new_files(daemon)
        assert (
            oracle.content(purged, KEYS[0]) not in (daemon.memory_path / "kvloft.data").read_bytes()
        )
        assert "(deleted)" not in "".join(
            line
            for line in Path(f"/proc/{daemon.pid}/maps").read_text().splitlines()
            if str(daemon.memory_path) in line
        )
        oracle.store(kept, chain("after", 8))
        daemon.restart()
        assert oracle.load(kept, KEYS) == oracle.load(kept, chain("after", 8)) == 8
        assert oracle.load(purged, KEYS) == 0
    assert daemon.tier("memory")["checksum_failures"] == 0


def test_a_deleted_ledger_is_written_again(start_daemon):
    daemon = start_daemon(memory="8MiB")
    assert daemon.run("purge", "--all").returncode == 0
    (daemon.memory_path / "kvloft.purges").unlink()
    wait_until((daemon.memory_path / "kvloft.purges").exists)


def test_transfers_lose_nothing_while_the_pool_moves(start_daemon):
    daemon = start_daemon(memory="80MiB")
    stop = threading.Event()

    def store_and_load(cache):
        numbers = itertools.count()
        while not stop.is_set():
            keys = chain(next(numbers), 4)
            assert oracle.store(cache, keys) == oracle.load(cache, keys) == len(keys)
        return keys

    with connect(daemon) as client, ThreadPoolExecutor() as threads:
        cache = client.open("model", 300 * KIB)
        traffic = threads.submit(store_and_load, cache)
        try:
            for losses in (1, 2):
                shutil.rmtree(daemon.memory_path)
                wait_for_new_files(daemon, losses)
        finally:
            stop.set()
        last = traffic.result()
        assert daemon.tier("memory")["checksum_failures"] == 0
        daemon.kill()
        fsck = [BIN_DIR / "kvloft", "fsck", daemon.memory_path]
        assert subprocess.run(fsck, check=False, timeout=60).returncode == 0
        daemon.start()
        assert oracle.load(cache, last) == len(last)


def test_a_pool_that_fills_its_file_system_moves_within_it():
    daemon = WithMounts('mount -t tmpfs -o size=25m tmpfs "$0"', memory="24MiB")
    with daemon, connect(daemon) as client:
        cache = client.open("model", MIB)
        keys = chain("all", 24)
        assert oracle.store(cache, keys) == len(keys)
        folder = Path(f"/proc/{daemon.pid}/root{daemon.memory_path}")
        for file in folder.iterdir():
            file.unlink()
        wait_for_new_files(daemon)
        assert oracle.load(cache, keys) == len(keys)
        assert oracle.content(cache, keys[-1]) in (folder / "kvloft.data").read_bytes()


def test_the_pool_serves_and_says_why_while_its_folder_is_somebody_elses(start_daemon):
    daemon = start_daemon(memory="8MiB")
    with connect(daemon) as client:
        cache = client.open("model", CHUNK_BYTES)
        oracle.store(cache, KEYS)
        daemon.freeze()
        shutil.rmtree(daemon.memory_path)
        daemon.memory_path.mkdir()
        (daemon.memory_path / "thesis.tex").touch()
        daemon.thaw()
        wait_until(lambda: "is not kvloft's" in daemon.tier("memory")["last_error"])
        assert not daemon.tier("memory")["healthy"]
        assert os.listdir(daemon.memory_path) == ["thesis.tex"]
        assert oracle.load(cache, KEYS) == len(KEYS)
        (daemon.memory_path / "thesis.tex").unlink()
        wait_for_new_files(daemon)
