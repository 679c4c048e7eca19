"""A round trip through the Python client, with GPU memory straight from the driver."""

import ctypes
import random

from daemon import Daemon

import kvloft

LAYERS, BLOCKS, BLOCK_BYTES, MARGIN_BYTES = 4, 16, 8192, 512
LAYER_BYTES = MARGIN_BYTES + BLOCKS * BLOCK_BYTES
SIZE_BYTES = LAYERS * LAYER_BYTES


class Gpu:
    """One allocation on the last GPU, whose copies go through pinned memory and a stream."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
        context, self.stream, self.event = (ctypes.c_void_p() for _ in range(3))
        self.pointer, self.size = ctypes.c_uint64(), ctypes.c_size_t(SIZE_BYTES)
        self.host = ctypes.create_string_buffer(SIZE_BYTES)
        self.call("cuInit", 0)
        self.call("cuDeviceGetCount", ctypes.byref(count))
        self.call("cuDeviceGet", ctypes.byref(device), count.value - 1)
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(self.pointer), self.size)
        self.call("cuMemHostRegister_v2", self.host, self.size, 0)
        self.call("cuStreamCreate", ctypes.byref(self.stream), 0)
        self.call("cuEventCreate", ctypes.byref(self.event), 0)
        self.name = name.value.decode()

    def call(self, function, *arguments):
        if result := getattr(self.driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {result}")

    def start_write(self, data):
        """Returns the event that follows the copy."""
        self.host.raw = data
        self.call("cuMemcpyHtoDAsync_v2", self.pointer, self.host, self.size, self.stream)
        self.call("cuEventRecord", self.event, self.stream)
        return self.event.value

    def read(self):
        self.call("cuMemcpyDtoHAsync_v2", self.host, self.pointer, self.size, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return self.host.raw


def place(layer, block):
    start = layer * LAYER_BYTES + MARGIN_BYTES + block * BLOCK_BYTES
    return slice(start, start + BLOCK_BYTES)


def register(cache, gpu):
    tensors = [
        kvloft.DevicePointer(gpu.pointer.value + place(layer, 0).start, BLOCKS * BLOCK_BYTES)
        for layer in range(LAYERS)
    ]
    pieces = [
        kvloft.Piece(
            tensor=layer,
            block_stride_bytes=BLOCK_BYTES,
            size_bytes=BLOCK_BYTES,
            part_offset_bytes=layer * BLOCK_BYTES,
        )
        for layer in range(LAYERS)
    ]
    return cache.register(tensors, kvloft.Layout(block_count=BLOCKS, pieces=pieces))


def main():
    gpu = Gpu()
    sources, targets = [9, 2, 14, 0, 7], [3, 15, 4, 8, 1]
    computed, expected = random.Random(1).randbytes(SIZE_BYTES), bytearray(SIZE_BYTES)
    for source, target in zip(sources, targets, strict=True):
        for layer in range(LAYERS):
            expected[place(layer, target)] = computed[place(layer, source)]
    chunks = [b"".join(computed[place(i, block)] for i in range(LAYERS)) for block in sources]

    with Daemon(memory="16MiB") as daemon, kvloft.connect(daemon.address, timeout=60) as client:
        cache = client.open("model", chunk_bytes=LAYERS * BLOCK_BYTES, chunk_tokens=1)
        keys = cache.keys(range(len(sources)))
        with register(cache, gpu) as memory:
            store = cache.store(keys, memory, sources, event=gpu.start_write(computed))
            assert store.wait() == len(keys), daemon.log()
            assert cache.get(keys) == chunks, "the pool holds other bytes"
            with cache.lookup(keys) as hit:
                load = hit.load(memory, targets, event=gpu.start_write(bytes(SIZE_BYTES)))
                assert load.wait() == len(keys), daemon.log()
            assert gpu.read() == expected, "the GPU holds other bytes"
    print(f"{len(keys)} chunks came back exactly on {gpu.name}")


if __name__ == "__main__":
    main()
