"""Memory from cuMemCreate through the Python client, across a sleep, a wake-up and a restart."""

import ctypes
import os
import random
import resource
import tempfile

from daemon import Daemon
from driver_round_trip import Gpu

import kvloft

# More allocations than one packet has descriptors, and blocks that straddle them.
ALLOCATIONS, ALLOCATION_BYTES, HOLE = 260, 2 << 20, 100
BLOCK_BYTES, MARGIN_BYTES = 384 << 10, 4096
SIZE_BYTES = ALLOCATIONS * ALLOCATION_BYTES
BLOCKS = 520
TENSOR_BYTES = BLOCKS * BLOCK_BYTES
# The second lies behind a hole, and ends in the last allocation.
TENSOR_OFFSETS = (MARGIN_BYTES, SIZE_BYTES - MARGIN_BYTES - TENSOR_BYTES)
CHUNK_BYTES = 2 * BLOCK_BYTES

u64 = ctypes.c_uint64


class VirtualMemory:
    """Addresses that stay while the memory behind them comes and goes, as in vLLM's sleep mode."""

    def __init__(self, gpu, allocations=ALLOCATIONS, exportable=True):
        self.gpu, self.base, device = gpu, u64(), ctypes.c_int()
        self.indices = [index for index in range(allocations) if index != HOLE]
        gpu.call("cuCtxGetDevice", ctypes.byref(device))
        self.properties = (ctypes.c_int * 8)(1, int(exportable), 1, device.value)
        self.access = (ctypes.c_int * 3)(1, device.value, 3)
        size = u64(allocations * ALLOCATION_BYTES)
        gpu.call("cuMemAddressReserve", ctypes.byref(self.base), size, u64(0), u64(0), u64(0))
        self.wake()

    def addresses(self):
        return [u64(self.base.value + index * ALLOCATION_BYTES) for index in self.indices]

    def wake(self):
        size, handle = u64(ALLOCATION_BYTES), u64()
        for address in self.addresses():
            self.gpu.call("cuMemCreate", ctypes.byref(handle), size, self.properties, u64(0))
            self.gpu.call("cuMemMap", address, size, u64(0), handle, u64(0))
            self.gpu.call("cuMemSetAccess", address, size, self.access, u64(1))
            self.gpu.call("cuMemRelease", handle)

    def sleep(self):
        """Returns how many bytes of the GPU that freed."""
        before_bytes = self.free_bytes()
        for address in self.addresses():
            self.gpu.call("cuMemUnmap", address, u64(ALLOCATION_BYTES))
        return self.free_bytes() - before_bytes

    def free_bytes(self):
        free, total = u64(), u64()
        self.gpu.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def runs(self, block):
        """The address and size of each of the block's runs within one allocation."""
        for offset_bytes in TENSOR_OFFSETS:
            at, end = (offset_bytes + each * BLOCK_BYTES for each in (block, block + 1))
            while at < end:
                size_bytes = min(end - at, ALLOCATION_BYTES - at % ALLOCATION_BYTES)
                yield u64(self.base.value + at), size_bytes
                at += size_bytes

    def write(self, block, chunk):
        for address, size_bytes in self.runs(block):
            self.gpu.call("cuMemcpyHtoDAsync_v2", address, chunk, u64(size_bytes), None)
            self.gpu.call("cuStreamSynchronize", None)
            chunk = chunk[size_bytes:]

    def read(self, block):
        chunk = b""
        for address, size_bytes in self.runs(block):
            run = ctypes.create_string_buffer(size_bytes)
            self.gpu.call("cuMemcpyDtoHAsync_v2", run, address, u64(size_bytes), None)
            self.gpu.call("cuStreamSynchronize", None)
            chunk += run.raw
        return chunk


def register(cache, memory, spans):
    tensors = [kvloft.DevicePointer(memory.base.value + at, size) for at, size in spans]
    pieces = [
        kvloft.Piece(
            tensor=index,
            block_stride_bytes=BLOCK_BYTES,
            size_bytes=BLOCK_BYTES,
            part_offset_bytes=index * BLOCK_BYTES,
        )
        for index in range(2)
    ]
    layout = kvloft.Layout(block_count=spans[0][1] // BLOCK_BYTES, pieces=pieces)
    return cache.register(tensors, layout)


def refusal(cache, memory, spans):
    try:
        register(cache, memory, spans)
    except kvloft.InvalidArgument as error:
        return str(error)
    raise AssertionError("the memory was registered")


def load(cache, keys, registered, memory, blocks):
    assert cache.lookup(keys).load(registered, blocks).wait() == len(keys)
    return [memory.read(block) for block in blocks]


def check(daemon, cache, gpu):
    memory, sources = VirtualMemory(gpu), [5, 0, BLOCKS - 1, 261, 10]
    # The third is in no layout. It fills the space between the hole and the second.
    filler = (HOLE + 1) * ALLOCATION_BYTES
    spans = [(at, TENSOR_BYTES) for at in TENSOR_OFFSETS] + [(filler, TENSOR_OFFSETS[1] - filler)]
    mapped_bytes = len(memory.indices) * ALLOCATION_BYTES
    keys = cache.keys(range(len(sources)))
    chunks = [random.Random(block).randbytes(CHUNK_BYTES) for block in sources]
    for block, chunk in zip(sources, chunks, strict=True):
        memory.write(block, chunk)

    with register(cache, memory, spans) as registered:
        assert registered.copy_path == daemon.status()["engines"][0]["copy_path"] == "cuda-vmm"
        assert cache.store(keys, registered, sources).wait() == len(keys), daemon.log()
        assert cache.get(keys) == chunks, "the pool holds other bytes"
    assert memory.sleep() >= mapped_bytes, "close left memory with the daemon"

    memory.wake()
    with register(cache, memory, spans) as registered:
        assert load(cache, keys, registered, memory, [21, 5, 300, 0, 511]) == chunks
        daemon.run("drain").check_returncode()
        daemon.restart()
        assert load(cache, keys, registered, memory, [1, 2, 3, 4, 6]) == chunks
        assert memory.sleep() < mapped_bytes // 2, "the daemon's mapping must be what holds it"

    memory.wake()
    assert "must be mapped" in refusal(cache, memory, [(0, SIZE_BYTES)] * 2)
    private = VirtualMemory(gpu, allocations=1, exportable=False)
    assert "POSIX_FILE_DESCRIPTOR" in refusal(cache, private, [(0, BLOCK_BYTES)] * 2)


def main():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with tempfile.NamedTemporaryFile() as controls:
        # So that the stand-in, if it is the driver, counts both processes' memory.
        os.environ["CUDA_STAND_IN_CONTROLS"] = controls.name
        gpu = Gpu()
        with Daemon(memory="16MiB") as daemon, kvloft.connect(daemon.address, 60) as client:
            check(daemon, client.open("model", chunk_bytes=CHUNK_BYTES, chunk_tokens=1), gpu)
    print(f"the chunks came back exactly, and sleep freed the memory, on {gpu.name}")


if __name__ == "__main__":
    main()
