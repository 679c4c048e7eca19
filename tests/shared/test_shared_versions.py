"""On a bucket with versioning, what is deleted goes with all its versions and delete markers."""

import concurrent.futures
import os
import subprocess
from xml.etree import ElementTree

import pytest
from daemon import Daemon, wait_until

import kvloft
from e2e.oracle import MIB, chain

KEYS = chain("prompt", 8)
either_state = pytest.mark.parametrize("state", ["Enabled", "Suspended"])
with_object_lock = pytest.mark.parametrize("bucket", [{"object_lock": True}], indirect=True)


@pytest.fixture
def storage(bucket):
    return bucket


def set_versioning(minio, storage, state):
    xml = f"<VersioningConfiguration><Status>{state}</Status></VersioningConfiguration>"
    minio.configure(f"/{storage.name}", "versioning", xml)


def kept(minio, storage):
    return [(key, size) for key, size in minio.versions(storage.name) if "/packs/" in key]


def keys_of_a_role(minio, *denied):
    """It has the permissions that a bucket without versioning needs."""
    allowed = ["s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject"]
    statements = [
        {"Effect": effect, "Action": actions, "Resource": "arn:aws:s3:::*"}
        for effect, actions in (("Allow", allowed), ("Deny", denied))
    ]
    keys = minio.temporary_keys({"Version": "2012-10-17", "Statement": statements})
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    return dict(zip(names, keys, strict=True))


def refusal(storage, env):
    daemon = Daemon("--tier", storage.tier(size="32MiB"))
    try:
        env = os.environ | storage.env | env
        ended = subprocess.run(daemon.command(), env=env, capture_output=True, timeout=20)
    finally:
        daemon.close()
    assert ended.returncode == 2
    return ended.stderr.decode()


@either_state
def test_a_purge_leaves_no_version_from_any_state_of_the_bucket(join, storage, minio, state):
    node = join()
    node.store(chain("before versioning", 8))
    set_versioning(minio, storage, "Enabled")
    node.store(KEYS)
    for name in storage.packs():
        storage.write(name, storage.read(name))  # As a PUT does that is repeated.
    set_versioning(minio, storage, state)
    node.store(chain("latest", 8))
    node.client.purge(all=True)
    assert kept(minio, storage) == []


def test_the_tier_keeps_to_its_size(join, storage, minio):
    set_versioning(minio, storage, "Enabled")
    node = join(size="4MiB")
    for number in range(12):
        node.store(chain(number, 16))
    assert 3 * MIB < sum(size or 0 for _, size in kept(minio, storage)) <= 4 * MIB


@either_state
def test_what_plain_deletes_have_left_goes_at_the_start_unless_it_is_foreign(
    join, storage, minio, state
):
    set_versioning(minio, storage, "Enabled")
    earlier = join()
    earlier.store(KEYS)
    earlier.daemon.kill()
    storage.write("packs/00/notes.txt", b"precious")
    set_versioning(minio, storage, state)
    left = {f"tier/{name}" for name in storage.files()}
    storage.erase()
    join()
    notes = "tier/packs/00/notes.txt"
    wait_until(lambda: left & dict(minio.versions(storage.name)).keys() == {notes}, "them to go")
    assert kept(minio, storage) == [(notes, len(b"precious")), (notes, None)]


def test_a_purge_erases_hidden_packs_past_the_first_page_of_versions(join, storage, minio):
    set_versioning(minio, storage, "Enabled")
    node = join()
    node.store(KEYS)
    pack = min(storage.packs())  # A store may become several.

    def leave(number):
        name = f"packs/00/{number << 8:016x}-{pack.split('-', 1)[1]}"
        for _ in range(2):
            storage.write(name, b"purged")
        storage.delete(name)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(leave, range(340)))  # The page ends within one pack's three versions.
    node.client.purge(all=True)
    assert kept(minio, storage) == []


def test_only_a_versioned_bucket_needs_the_permissions_for_versions(join, storage, minio):
    env = keys_of_a_role(minio, "s3:ListBucketVersions", "s3:DeleteObjectVersion")
    node = join(env=env)
    node.store(KEYS)
    node.client.purge(all=True)
    assert kept(minio, storage) == []

    node.store(KEYS)
    set_versioning(minio, storage, "Enabled")
    with pytest.raises(kvloft.Error, match="s3:DeleteObjectVersion"):
        node.client.purge(all=True)
    assert "the bucket has versioning" in refusal(storage, env)


@with_object_lock
def test_a_bucket_that_locks_every_object_is_refused(storage, minio):
    rule = "<Rule><DefaultRetention><Mode>GOVERNANCE</Mode><Days>1</Days></DefaultRetention></Rule>"
    xml = f"<ObjectLockEnabled>Enabled</ObjectLockEnabled>{rule}"
    xml = f"<ObjectLockConfiguration>{xml}</ObjectLockConfiguration>"
    minio.configure(f"/{storage.name}", "object-lock", xml)
    assert "Object Lock" in refusal(storage, {})


@with_object_lock
@pytest.mark.parametrize("hidden", [False, True])
def test_a_purge_names_a_locked_pack_and_succeeds_once_it_is_free(join, storage, minio, hidden):
    node = join()
    node.store(KEYS)
    pack = min(storage.packs())  # A store may become several.
    if hidden:  # No journal knows of this copy.
        content, pack = storage.read(pack), f"packs/00/{0:016x}-{pack.split('-', 1)[1]}"
        storage.write(pack, content)
    path = f"/{storage.name}/tier/{pack}"
    listing = minio.call("GET", f"/{storage.name}", {"versions": "", "prefix": f"tier/{pack}"})
    version = {"versionId": ElementTree.fromstring(listing).findtext("{*}Version/{*}VersionId")}
    minio.configure(path, "legal-hold", "<LegalHold><Status>ON</Status></LegalHold>", version)
    if hidden:
        storage.delete(pack)
    with pytest.raises(kvloft.Error, match=f"{pack}.*Object Lock"):
        node.client.purge(all=True)
    minio.configure(path, "legal-hold", "<LegalHold><Status>OFF</Status></LegalHold>", version)
    node.client.purge(all=True)
    assert kept(minio, storage) == []
