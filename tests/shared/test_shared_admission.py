"""Admission and hints on a tier that other daemons read."""

from daemon import wait_until

from e2e import oracle
from e2e.oracle import KIB, MIB, chain


def test_a_daemon_whose_writes_only_others_read_writes_everything_again(join):
    writer, reader = join(memory="256KiB", size="2400KiB"), join(size="2400KiB")
    writing, reading = (node.client.open("small", 4 * KIB) for node in (writer, reader))
    for name in range(320):
        assert oracle.get(writing, chain(name, 1)) == 0
        oracle.put(writing, chain(name, 1))
        writer.client.drain()
    # The tier holds 300 packs of one chunk and a footer, and it is filled up to its margin.
    assert writer.tier()["chunks"] in range(290, 295)
    assert writer.tier()["unread_namespaces"] == 1
    reader.learns_of(writer.tier()["chunks"])

    assert oracle.get(reading, chain(100, 1)) == 1
    wait_until(lambda: writer.tier()["unread_namespaces"] == 0, "the writer to hear of the read")


def test_hints_for_the_heads_of_packs_do_not_pin_the_tier(join):
    node = join(size="16MiB")
    for name in range(14):
        node.store(chain(name, 16))
        node.cache.put(chain(name, 1), [], keep_seconds=600)
    assert 0 < node.tier()["kept_bytes"] <= node.tier()["pinned_bytes"] <= 5 * MIB
