"""A GPU that fails under the daemon. Only the stand-in can be made to."""

import os
import struct
import tempfile
import urllib.error

from daemon import Daemon, http_get, wait_until
from driver_round_trip import BLOCK_BYTES, Gpu

import kvloft

CUDA_ERROR_ILLEGAL_ADDRESS = 700
FAULT_OFFSET_BYTES = 0  # Of Settings::fault in stand_in/controls.h.


def health(daemon):
    try:
        return http_get(f"http://{daemon.metrics_address}/healthz")
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"


def check(daemon, cache, gpu, controls):
    layout = kvloft.Layout(
        block_count=1, pieces=[kvloft.Piece(block_stride_bytes=0, size_bytes=BLOCK_BYTES)]
    )
    tensor, keys = kvloft.DevicePointer(gpu.pointer.value, BLOCK_BYTES), cache.keys([1])
    memory = cache.register([tensor], layout, copy_path="auto")
    assert (memory.copy_path, health(daemon)) == ("cuda-ipc", "ok\n")

    os.pwrite(controls.fileno(), struct.pack("i", CUDA_ERROR_ILLEGAL_ADDRESS), FAULT_OFFSET_BYTES)
    store = cache.store(keys, memory, [0])
    assert (store.wait(), store.reason) == (0, "copy_failed")
    wait_until(lambda: health(daemon).startswith("503"), "the health check to fail")
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in health(daemon)
    try:
        cache.store(keys, memory, [0]).wait()
    except kvloft.InvalidArgument as error:  # It turned to staging, which takes torch tensors.
        assert "torch" in str(error)
    assert "out of service" in memory.copy_path_reason

    daemon.restart()
    assert cache.store(keys, memory, [0]).wait() == 1
    assert (memory.copy_path, health(daemon)) == ("cuda-ipc", "ok\n")


def main():
    with tempfile.NamedTemporaryFile() as controls:
        os.environ["CUDA_STAND_IN_CONTROLS"] = controls.name
        gpu = Gpu()
        with Daemon(memory="16MiB") as daemon, kvloft.connect(daemon.address, 60) as client:
            check(daemon, client.open("model", BLOCK_BYTES, 1), gpu, controls)
    print("the daemon reported the failure, and served again after a restart")


if __name__ == "__main__":
    main()
