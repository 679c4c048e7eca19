"""How far a purge reaches: all that its daemon has or has had, and nothing that it meets later."""

import re
import shutil
from pathlib import Path

import oracle
import pytest
from daemon import wait_until

import kvloft
import peers

CHUNK_BYTES = 16 * oracle.KIB
KEYS = oracle.chain("prompt", 8)
OTHER_KEYS = oracle.chain("another prompt", 8)


def store(daemon, keys=KEYS, name="model"):
    with kvloft.connect(daemon.address, timeout=60) as client:
        assert oracle.store(client.open(name, CHUNK_BYTES), keys) == len(keys)
        client.drain()


def load(daemon, keys=KEYS, name="model"):
    with kvloft.connect(daemon.address, timeout=60) as client:
        return oracle.load(client.open(name, CHUNK_BYTES), keys)


def purge(daemon, *scope):
    result = daemon.run("purge", *(scope or ["--all"]))
    assert result.returncode == 0, result.stderr


def failed_purge(daemon):
    result = daemon.run("purge", "--all")
    assert result.returncode == 1, result.stderr
    return result.stderr


def shared_tier(folder):
    return ["--tier", f"type=fs,path={folder},size=64MiB,poll=20ms"]


def reboot(daemon):
    daemon.kill()
    daemon.wipe_pool()
    return daemon.start()


def empty_hosts(hosts):
    """The environment in which a daemon resolves names by that file, which it empties."""
    library = next(Path("/usr/lib").glob("*/libnss_wrapper.so"), None)
    if library is None:
        pytest.skip("libnss-wrapper, which gives the daemon a hosts file, is not installed")
    hosts.write_text("")
    return {"LD_PRELOAD": str(library), "NSS_WRAPPER_HOSTS": str(hosts)}


def assert_not_purged(member, by):
    """A later purge from `by` has arrived, and so any earlier one would have."""
    store(member, name="later")
    by.run("purge", "--namespace", "later")
    wait_until(lambda: load(member, name="later") == 0, "the later purge to arrive")
    assert load(member) == len(KEYS)


@pytest.mark.parametrize("link", ["fs", "peer"])
def test_a_node_and_a_fleet_that_were_each_purged_join_without_a_loss(start_daemon, tmp_path, link):
    newcomer = start_daemon(disk="16MiB")
    if link == "fs":
        tier = shared_tier(tmp_path / "shared")
        member = start_daemon(*tier, disk="16MiB")
    else:
        member = start_daemon(tcp=True, disk="16MiB")
        tier = peers.tier(member.tcp_address)
        peers.wait_for_peers(start_daemon(*tier), 1)
    for daemon, keys in ((newcomer, OTHER_KEYS), (member, KEYS)):
        purge(daemon)
        store(daemon, keys)

    newcomer.flags += tier
    newcomer.restart()
    wait_until(lambda: load(newcomer) == len(KEYS), "the fleet's chunks to reach the newcomer")
    assert load(reboot(newcomer), OTHER_KEYS) == len(KEYS)
    assert load(reboot(member)) == len(KEYS)
    assert [tier["purged_chunks"] for tier in member.status()["tiers"]] in ([0, 0], [0, 0, 0])

    # From now on they are one fleet.
    purge(member)
    wait_until(lambda: load(newcomer, OTHER_KEYS) == 0, "a later purge to reach the newcomer")
    store(newcomer)
    if link == "fs":
        wait_until(lambda: load(member) == len(KEYS), "the newcomer's chunks to be shared")


def test_a_drive_that_was_purged_elsewhere_and_a_purged_node_keep_their_chunks(start_daemon):
    elsewhere, node = start_daemon(disk="16MiB"), start_daemon()
    for daemon, keys in ((elsewhere, OTHER_KEYS), (node, KEYS)):
        purge(daemon)
        store(daemon, keys)
    elsewhere.kill()
    node.disk, node.disk_path = elsewhere.disk, elsewhere.disk_path
    node.restart()
    assert load(node) == load(node, OTHER_KEYS) == len(KEYS)


@pytest.mark.parametrize("kind", ["disk", "fs"])
def test_a_purge_names_a_tier_that_is_left_out_and_waits_for_it(start_daemon, tmp_path, kind):
    folder = tmp_path / "tier"
    tier = ["--tier", f"type={kind},path={folder},size=16MiB"]
    daemon = start_daemon(*tier, disk="16MiB")
    store(daemon)
    daemon.flags = []
    reboot(daemon)
    assert str(folder) in failed_purge(daemon)

    reboot(daemon)
    (away,) = daemon.status()["absent_storage"]
    assert (away["location"], away["purge_pending"]) == (str(folder), True)
    assert daemon.metrics()["kvloft_absent_storage_purge_pending"] == 1
    assert str(folder) in daemon.run("status").stdout

    daemon.flags = tier
    assert load(reboot(daemon)) == 0
    with kvloft.connect(daemon.address, timeout=60) as client:
        start = oracle.content(client.open("model", CHUNK_BYTES), KEYS[0])[:64]
    wait_until(lambda: not any(t["purge_pending"] for t in daemon.status()["tiers"]), "erasing")
    assert not any(start in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert daemon.status()["absent_storage"] == []


def test_a_retired_drive_holds_up_no_purge_and_is_purged_if_it_returns(start_daemon):
    daemon = start_daemon(disk="16MiB")
    store(daemon)
    in_use = daemon.run("retire", str(daemon.disk_path))
    assert in_use.returncode == 1
    assert "is in use" in in_use.stderr
    daemon.disk = None
    daemon.restart()
    assert daemon.status()["absent_storage"][0]["purge_pending"] is False
    assert "kvloft retire" in failed_purge(daemon)

    unknown = daemon.run("retire", "/no/such/drive")
    assert unknown.returncode == 1
    assert str(daemon.disk_path) in unknown.stderr
    assert daemon.run("retire", f"{daemon.disk_path}/").returncode == 0
    purge(daemon.restart())
    daemon.disk = "16MiB"
    assert load(daemon.restart()) == 0


def test_a_purge_waits_for_a_peer_that_has_never_answered(start_daemon):
    peer = start_daemon(tcp=True)
    store(peer)
    peer.kill()
    daemon = start_daemon(*peers.tier(peer.tcp_address))
    assert peer.tcp_address in failed_purge(daemon)
    assert daemon.restart().tier("peer")["purge_pending"]
    peer.start()
    wait_until(lambda: not daemon.tier("peer")["purge_pending"], "the peer to be told")
    assert load(peer) == load(daemon) == 0

    peer.kill()
    failed_purge(daemon)
    assert daemon.run("retire", peer.tcp_address).returncode == 0
    purge(daemon)


def test_a_purge_waits_for_peers_whose_name_does_not_resolve_yet(start_daemon, tmp_path):
    peer, hosts = start_daemon(tcp=True), tmp_path / "hosts"
    store(peer)
    daemon = start_daemon(
        *peers.tier(peer.tcp_address.replace("127.0.0.1", "peers.test")), env=empty_hosts(hosts)
    )
    assert "peers.test" in failed_purge(daemon)
    (tmp_path / "new").write_text("127.0.0.1 peers.test\n")
    (tmp_path / "new").rename(hosts)
    wait_until(lambda: not daemon.tier("peer")["purge_pending"], "the peer to be told")
    assert load(peer) == load(daemon) == 0


def test_a_node_that_was_down_learns_a_purge_from_a_tier_that_was_deleted(start_daemon, tmp_path):
    folder = tmp_path / "shared"
    purger, down = (start_daemon(*shared_tier(folder), disk="16MiB") for _ in range(2))
    store(down)
    down.kill()
    purge(purger)
    purger.kill()
    shutil.rmtree(folder)
    purger.start()
    wait_until(lambda: list(folder.glob("journal/*.purges")), "the purge to be written back")
    assert load(down.start()) == 0


def test_each_daemon_logs_a_purge_with_its_origin_and_what_it_removed(start_daemon, tmp_path):
    folder = tmp_path / "shared"
    purger, other = (start_daemon(*shared_tier(folder), disk="16MiB") for _ in range(2))
    store(other)
    purge(purger, "--namespace", "model")
    purge_id = re.search(r"purge (\S+) of namespace 'model' .* is made here", purger.log())[1]
    removed = f"purge {purge_id} removed 8 chunks from memory, 8 chunks from disk"
    wait_until(lambda: removed in other.log(), removed)
    assert re.search(f"purge {purge_id} of namespace 'model' .* comes from {folder}", other.log())


def test_a_lender_whose_drive_missed_its_first_peer_is_known_again_by_that_drive(start_daemon):
    lender = start_daemon(tcp=True, disk="16MiB")
    lender.disk = None
    lender.restart()
    peer = start_daemon(*peers.tier(lender.tcp_address), disk="16MiB")
    peers.wait_for_peers(peer, 1)
    store(peer)
    peer.kill()
    lender.disk = "16MiB"
    purge(reboot(lender))
    peer.start()
    peers.wait_for_peers(peer, 1)
    wait_until(lambda: load(peer) == 0, "the purge to arrive")


@pytest.mark.parametrize("link", ["fs", "peer"])
def test_a_purge_that_is_owed_to_a_peer_spares_a_fleet_that_is_met_meanwhile(
    start_daemon, tmp_path, link
):
    absent = start_daemon(tcp=True)
    daemon = start_daemon(*peers.tier(absent.tcp_address))
    peers.wait_for_peers(daemon, 1)
    store(absent, OTHER_KEYS)
    absent.kill()
    failed_purge(daemon)

    if link == "fs":
        member = start_daemon(*shared_tier(tmp_path))
        daemon.flags += shared_tier(tmp_path)
    else:
        member = start_daemon(tcp=True)
        peers.wait_for_peers(start_daemon(*peers.tier(member.tcp_address)), 1)
        daemon.flags = list(peers.tier(absent.tcp_address, member.tcp_address))
    store(member)
    daemon.restart()
    wait_until(lambda: load(daemon) == len(KEYS), "the fleet to be met")
    absent.start()
    wait_until(lambda: not daemon.tier("peer")["purge_pending"], "the peer to be told")
    assert load(absent, OTHER_KEYS) == 0
    assert_not_purged(member, by=daemon)


def test_a_purge_that_is_owed_to_a_name_spares_other_peers(start_daemon, tmp_path):
    named, member = start_daemon(tcp=True), start_daemon(tcp=True)
    name, hosts = named.tcp_address.replace("127.0.0.1", "peers.test"), tmp_path / "hosts"
    daemon = start_daemon(*peers.tier(name), env=empty_hosts(hosts))
    failed_purge(daemon)
    daemon.kill()
    store(member)
    hosts.write_text("127.0.0.1 peers.test\n")
    daemon.flags = list(peers.tier(name, member.tcp_address))
    peers.wait_for_peers(daemon.start(), 2)
    assert_not_purged(member, by=daemon)


def test_a_stranger_at_a_retired_address_is_owed_no_purge(start_daemon):
    stranger = start_daemon(tcp=True)
    store(stranger)
    stranger.kill()
    daemon = start_daemon(*peers.tier(stranger.tcp_address))
    failed_purge(daemon)
    assert daemon.run("retire", stranger.tcp_address).returncode == 0
    stranger.start()
    peers.wait_for_peers(daemon, 1)
    assert_not_purged(stranger, by=daemon)


def test_a_drive_that_returns_revives_no_debt_that_has_been_paid(start_daemon):
    peer = start_daemon(tcp=True)
    peer.kill()
    daemon = start_daemon(*peers.tier(peer.tcp_address), disk="16MiB")
    failed_purge(daemon)
    daemon.disk = None
    daemon.restart()
    peer.start()
    wait_until(lambda: not daemon.tier("peer")["purge_pending"], "the peer to be told")

    daemon.terminate()
    stranger = reboot(peer)
    store(stranger)
    daemon.disk = "16MiB"
    assert_not_purged(stranger, by=daemon.start())


def test_a_node_whose_list_of_places_is_damaged_brings_no_old_purge_to_a_fleet(
    start_daemon, tmp_path
):
    member, newcomer = start_daemon(*shared_tier(tmp_path)), start_daemon(disk="16MiB")
    store(member)
    purge(newcomer)
    newcomer.kill()
    (newcomer.disk_path / "kvloft.places").write_text("all that is left of a list of places")
    newcomer.flags = shared_tier(tmp_path)
    assert_not_purged(member, by=reboot(newcomer))
