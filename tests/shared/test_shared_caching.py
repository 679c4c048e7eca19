"""What the client of a network file system has cached, or keeps of a deleted file, misleads nobody.

Consecutive daemons use different mounts under `./dev test-nfs`, where a client believes "not found"
for 30 s or more. A daemon with `poll=1h` looks at the tier only when it starts, writes or purges.
"""

import contextlib
import os

import pytest
from daemon import wait_until

from e2e import oracle
from e2e.oracle import chain

KEYS = chain("prompt", 8)
pytestmark = pytest.mark.parametrize("storage", ["folder"], indirect=True)


def seen_by(storage, node, name):
    return storage.place(node)["path"] / name


def look_in_vain(storage, node, name):
    """Leaves a fresh "not found" in the cache of that daemon's mount."""
    os.listdir(seen_by(storage, node, name).parent)
    assert not seen_by(storage, node, name).exists()


def holds_bytes_of(storage, cache):
    start = oracle.content(cache, KEYS[0])[:64]
    return any(start in storage.read(name) for name in storage.files() if name.startswith("packs"))


@pytest.mark.parametrize("read_only", ["false", "true"])
def test_a_daemon_that_found_no_packs_loads_the_first_one_at_once(join, storage, read_only):
    reader, writer = join(read_only=read_only), join()
    look_in_vain(storage, 0, "packs")
    writer.store(KEYS)
    assert reader.learns_of(len(KEYS)).load(KEYS) == len(KEYS)


def test_a_purge_of_another_name_declares_no_pack_deleted(join, storage):
    purger, writer = join(poll="1h"), join()
    look_in_vain(storage, 0, "packs")
    writer.store(KEYS)
    purger.client.purge(namespace="first")  # Its poll tells of the pack, and the next one sweeps.
    purger.client.purge(namespace="second")
    assert purger.tier()["chunks"] == writer.tier()["chunks"] == len(KEYS)


def test_a_purge_deletes_packs_in_a_folder_that_was_not_there_before(join, storage):
    purger, writer = join(poll="1h"), join()
    look_in_vain(storage, 0, "packs")
    writer.store(KEYS)
    writer.daemon.kill()
    purger.client.purge(all=True)
    assert storage.packs() == []


def test_a_purge_deletes_a_pack_that_was_looked_for_before_it_was_written(join, storage):
    purger = join(poll="1h")
    purger.store(KEYS)
    pack = min(storage.packs())  # A slow machine splits the store into several.
    late = f"packs/00/{0:016x}-{pack.split('-', 1)[1]}"
    storage.write("packs/00/notes.txt", b"")
    os.listdir(seen_by(storage, 0, "packs"))
    look_in_vain(storage, 0, late)
    storage.write(late, storage.read(pack))
    purger.client.purge(all=True)
    assert storage.packs() == []


def test_a_read_only_daemon_that_found_no_journal_learns_of_a_purge(join, storage):
    reader = join(read_only="true")
    reader.store(KEYS)
    look_in_vain(storage, 0, "journal")
    join().client.purge(all=True)
    wait_until(lambda: oracle.held(reader.cache, KEYS) == 0, "the purge to arrive", 10)


def test_a_journal_file_that_leaves_its_folders_timestamp_as_it_was_is_found(join, storage):
    reader, writer = join(read_only="true", poll="20ms"), join(poll="20ms")
    for number in range(1, 7):  # Several fall into one tick of the server's clock.
        writer.store(chain(number, 1))
        wait_until(lambda: reader.tier()["chunks"] == number, "the pack", 10)  # noqa: B023


def test_a_purge_leaves_nothing_of_a_pack_that_is_open(join, storage):
    node = join()
    node.store(KEYS)
    with contextlib.closing(seen_by(storage, 0, storage.packs()[0]).open("rb")):
        node.client.purge(all=True)
        assert not holds_bytes_of(storage, node.cache)


def test_a_purge_deletes_what_a_dead_nfs_client_had_left_of_a_pack(join, storage):
    node = join()
    node.store(KEYS)
    pack = min(storage.packs())  # A slow machine splits the store into several.
    storage.write(f"packs/00/.nfs{7:016x}{1:08x}", storage.read(pack))
    storage.write("packs/00/.nfs-notes", b"precious")
    node.client.purge(all=True)
    assert [name for name in storage.files() if "packs" in name] == ["packs/00/.nfs-notes"]
