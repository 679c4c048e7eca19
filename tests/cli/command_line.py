"""Runs the real binary, for the tests of its command line."""

import subprocess

from daemon import BIN_DIR

import kvloft

CHUNK_BYTES = 16 << 10
CHUNK_TOKENS = 4


def run(*arguments, **options):
    command = [BIN_DIR / "kvloft", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def try_to_serve(daemon, **options):
    """For a daemon that is expected not to start."""
    return run(*daemon.command()[1:], **options)


def assert_refused(result, status, *parts):
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    for part in parts:
        assert part in result.stderr.splitlines()[-1], result.stderr


def store(daemon, chunks):
    """Stores one prompt of so many chunks."""
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", chunk_bytes=CHUNK_BYTES, chunk_tokens=CHUNK_TOKENS)
        keys = cache.keys(range(chunks * CHUNK_TOKENS))
        assert cache.put(keys, [bytes([i]) * CHUNK_BYTES for i in range(chunks)]) == chunks


def fetch(daemon, chunks):
    """Asks for so many chunks of that prompt, and returns how many came."""
    with kvloft.connect(daemon.address, timeout=20) as client:
        cache = client.open("model", chunk_bytes=CHUNK_BYTES, chunk_tokens=CHUNK_TOKENS)
        found = cache.get(cache.keys(range(chunks * CHUNK_TOKENS)))
    assert found == [bytes([i]) * CHUNK_BYTES for i in range(len(found))]
    return len(found)
