"""Running out of threads costs a call and not the daemon, and is a clear error at start-up."""

import concurrent.futures
import contextlib
import os
import subprocess

import grpc
import oracle
import pytest
import wire
from daemon import wait_until
from oracle import KIB, MIB, chain

import kvloft
from confined import WithThreadLimit
from kvloft.v1 import kvloft_pb2 as pb

KEYS = chain("prompt", 8)


def test_streams_are_refused_at_the_limit_and_served_again_after_it():
    def put_works():
        with contextlib.suppress(kvloft.Error):
            return oracle.put(cache, KEYS) == len(KEYS)

    with WithThreadLimit() as daemon, oracle.connect(daemon) as client:
        cache = client.open("model", 64 * KIB)
        daemon.restart()  # So that no thread of an earlier stream is left.
        with daemon.out_of_threads(), wire.Wire(daemon.address) as raw:
            # More often than gRPC may have threads.
            for _ in range(400):
                with wire.refused(grpc.StatusCode.RESOURCE_EXHAUSTED, "Threadpool"):
                    raw.call("Drain", pb.DrainRequest())
            assert oracle.store(cache, KEYS) == oracle.load(cache, KEYS) == len(KEYS)
        wait_until(put_works, "a Put to be served")
        assert "a call is refused: cannot start a thread" in daemon.log()


def test_no_connection_hangs_when_grpc_wants_more_threads_for_its_writes():
    def read_and_look_up(_):
        with kvloft.connect(daemon.address, timeout=20) as client:
            cache = client.open("model", 4 * MIB)
            for _ in range(10):
                try:
                    assert len(cache.get(KEYS[:2])) == 2
                except kvloft.Error as error:
                    assert "Threadpool" in str(error)
                assert oracle.held(cache, KEYS[:2]) == 2

    with WithThreadLimit() as daemon, concurrent.futures.ThreadPoolExecutor(8) as threads:
        with oracle.connect(daemon) as client:
            assert oracle.put(client.open("model", 4 * MIB), KEYS[:2]) == 2
        with daemon.out_of_threads():
            list(threads.map(read_and_look_up, range(8)))
        assert daemon.terminate() == 0


def test_a_shared_tier_goes_on_writing_and_reading_at_the_limit():
    daemon = WithThreadLimit(memory="1MiB")
    daemon.flags += ["--tier", f"type=fs,path={daemon.folder}/shared,size=64MiB,admit=all"]
    with daemon, oracle.connect(daemon) as client, daemon.out_of_threads():
        cache = client.open("model", 64 * KIB)
        for number in range(4):
            assert oracle.store(cache, chain(number, 8)) == 8
            written = 8 * (number + 1)
            wait_until(lambda n=written: daemon.tier("fs")["chunks"] == n, "the tier's writes")
        assert oracle.load(cache, chain(0, 8)) == 8
        assert daemon.tier("fs")["read_bytes"] > 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give the daemon a user of its own")
def test_too_few_threads_to_start_is_a_clear_error():
    with WithThreadLimit(disk="8MiB") as daemon:
        needed = len(os.listdir(f"/proc/{daemon.pid}/task"))
        daemon.kill()
        # The last few come and go.
        for daemon.threads in range(1, needed - 2):
            ended = subprocess.run(daemon.command(), capture_output=True, text=True, timeout=20)
            assert ended.returncode == 1, (daemon.threads, ended.stderr)
            assert "pids limit" in ended.stderr.splitlines()[-1], (daemon.threads, ended.stderr)
