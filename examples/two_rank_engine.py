"""A toy engine with paged KV and two tensor-parallel ranks, which keeps its prompts in kvloft.

    kvloft serve &
    python examples/two_rank_engine.py    # computes the prompt, and stores it
    python examples/two_rank_engine.py    # loads it, and predicts the same

It runs on the CPU. On a GPU, register an ordinary CUDA tensor, and give `store` and `load` an
`event`. A real engine also takes each `kvloft.Error` for a miss; docs/python.md says how.
"""

import math
import tempfile
import uuid
from typing import Any

import torch
import torch.distributed as dist

import kvloft

RANKS, LAYERS, HEADS, HEAD_SIZE, VOCABULARY = 2, 2, 4, 32, 1000
BLOCKS, BLOCK_TOKENS, CHUNK_BLOCKS = 32, 16, 2
CHUNK_TOKENS = CHUNK_BLOCKS * BLOCK_TOKENS
# One rank's share of a block. With the heads outermost, the ranks' shares lie side by side.
SHARE_SHAPE = (HEADS // RANKS, LAYERS, 2, BLOCK_TOKENS, HEAD_SIZE)
SHARE_BYTES = math.prod(SHARE_SHAPE) * torch.float32.itemsize
PROMPT = list(range(200))


def forward(rank: int, kv: torch.Tensor, blocks: list[int], start: int) -> torch.Tensor:
    """Computes the prompt from token `start` on, with this rank's heads. Returns the logits."""
    seeded = torch.Generator().manual_seed(0)
    width = HEADS * HEAD_SIZE
    embedding = torch.randn(VOCABULARY, width, generator=seeded)
    weights = torch.randn(LAYERS, 4, HEADS, width, HEAD_SIZE, generator=seeded) / width**0.5

    positions = torch.arange(len(PROMPT))
    block, slot = torch.tensor(blocks)[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
    hidden = embedding[PROMPT[start:]]
    for layer, own in enumerate(weights.chunk(RANKS, dim=2)[rank]):
        projected = torch.einsum("td,shde->thse", hidden, own[:3])
        kv[block[start:], :, layer, :, slot[start:]] = projected[:, :, 1:]
        keys, values = kv[block, :, layer, :, slot].permute(2, 1, 0, 3)
        attended = torch.nn.functional.scaled_dot_product_attention(
            projected[:, :, 0].transpose(0, 1), keys, values, positions <= positions[start:, None]
        )
        update = torch.einsum("hte,hde->td", attended, own[3]).contiguous()
        dist.all_reduce(update)
        hidden = hidden + update
    return embedding @ hidden[-1]


def from_rank_0(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def restore(
    rank: int, cache: kvloft.Cache, memory: kvloft.Memory, keys: list[bytes], blocks: list[int]
) -> int:
    """Returns how many chunks every rank has loaded."""
    lease = None
    if rank == 0:  # The last token must be computed, for its logits.
        limit = (len(PROMPT) - 1) // CHUNK_TOKENS
        lease = cache.lookup(keys, limit=limit, readers=RANKS).share()
    lease = from_rank_0(lease)
    arrived = torch.tensor(cache.load(lease, memory, blocks[: lease.count * CHUNK_BLOCKS]).wait())
    dist.all_reduce(arrived, dist.ReduceOp.MIN)
    return int(arrived)


def run_rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    shared = kvloft.SharedMemory(BLOCKS * SHARE_BYTES)
    kv = torch.frombuffer(shared, dtype=torch.float32).view(BLOCKS, *SHARE_SHAPE)
    blocks = from_rank_0(torch.randperm(BLOCKS).tolist())  # The prompt's, in order.

    with kvloft.connect(timeout=30, engine="two-rank-example", rank=rank, ranks=RANKS) as client:
        cache = client.open(
            "toy-model",
            chunk_bytes=CHUNK_BLOCKS * RANKS * SHARE_BYTES,
            chunk_tokens=CHUNK_TOKENS,
            fingerprint={"weights": "seed 0", "dtype": "float32", "torch": torch.__version__},
        )
        share = kvloft.Piece(
            block_stride_bytes=SHARE_BYTES,
            size_bytes=SHARE_BYTES,
            part_offset_bytes=rank * SHARE_BYTES,
        )
        layout = kvloft.Layout(block_count=BLOCKS, blocks_per_chunk=CHUNK_BLOCKS, pieces=[share])
        memory = cache.register([kv], layout)
        keys = cache.keys(PROMPT)

        loaded_tokens = restore(rank, cache, memory, keys, blocks) * CHUNK_TOKENS
        logits = forward(rank, kv, blocks, loaded_tokens)

        store_id = from_rank_0(uuid.uuid4().hex)
        filled = blocks[: len(keys) * CHUNK_BLOCKS]
        cache.store(keys, memory, filled, slices=RANKS, store_id=store_id).wait()
        dist.barrier()  # A rank that left now would take its slice of an unfinished store along.

    if rank == 0:
        print(f"loaded {loaded_tokens} of {len(PROMPT)} tokens; logits", *logits[:4].tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as meeting_folder:
        torch.multiprocessing.start_processes(
            run_rank, (meeting_folder,), nprocs=RANKS, start_method="fork"
        )
