"""A GPU that fails under the daemon. Only the stand-in can be made to."""

import urllib.error

from daemon import Daemon, http_get, wait_until
from driver_round_trip import BLOCK_BYTES, Gpu
from stand_in_controls import share_settings

import kvloft

CUDA_ERROR_ILLEGAL_ADDRESS = 700


def health(daemon):
    try:
        return http_get(f"http://{daemon.metrics_address}/healthz")
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"


def check(daemon, cache, gpu, settings):
    layout = kvloft.Layout(
        block_count=1, pieces=[kvloft.Piece(block_stride_bytes=0, size_bytes=BLOCK_BYTES)]
    )
    tensor, keys = kvloft.DevicePointer(gpu.pointer.value, BLOCK_BYTES), cache.keys([1])
    memory = cache.register([tensor], layout, copy_path="auto")
    assert (memory.copy_path, health(daemon)) == ("cuda-ipc", "ok\n")

    settings.fault = CUDA_ERROR_ILLEGAL_ADDRESS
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
    settings = share_settings()
    gpu = Gpu()
    with Daemon(memory="16MiB") as daemon, kvloft.connect(daemon.address, 60) as client:
        check(daemon, client.open("model", BLOCK_BYTES, 1), gpu, settings)
    print("the daemon reported the failure, and served again after a restart")


if __name__ == "__main__":
    main()
