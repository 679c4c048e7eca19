"""Real engines for the tests and the benchmark of the audit, and the bugs that it must catch.

The functions without arguments run in an engine's process.
"""

import dataclasses
from pathlib import Path

import torch
import transformers
from forked_engine import ForkedEngine
from vllm_server import MODEL, REVISION

from kvloft.vllm import _audit, _geometry, _layout, _request_keys

CHUNK_TOKENS = 64
_differences = []


def start_real_model(daemon, prepare, audit=True, **options):
    settings = {"audit": audit, "chunk_tokens": CHUNK_TOKENS, "restore": "always"}
    options = {"dtype": "bfloat16", "revision": REVISION} | options
    return ForkedEngine(MODEL, daemon, settings, prepare, **options)


def prose():
    """Tens of thousands of tokens of English and of code."""
    pages = sorted((Path(__file__).parents[2] / "docs").rglob("*.md"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
    return tokenizer.encode("".join(page.read_text() for page in pages), verbose=False)


def record_differences():
    judge = _audit.Audit.judge

    def record(audit, difference):
        _differences.append(difference)
        return judge(audit, difference)

    _audit.Audit.judge = record


def differences():
    return _differences


def audit_every_hit():
    record_differences()
    _audit._FIRST_AUDITS = 1_000_000


def audit_every_hit_without_amx():
    """With AMX, vLLM's attention misreads FP8 KV and gives NaN, with no connector too."""
    audit_every_hit()
    torch.cpu._is_amx_tile_supported = lambda: False


def swap_k_and_v():
    """The CPU backend keeps a head's keys in the first half of its bytes of a block."""

    def pieces(part, rank):
        swapped = []
        for layer in part._shares[rank]:
            for run in layer.runs:
                piece, half = part._piece(rank, layer, run), run.size_bytes // 2
                swapped += [
                    dataclasses.replace(
                        piece,
                        size_bytes=half,
                        offset_bytes=piece.offset_bytes + half - at,
                        part_offset_bytes=piece.part_offset_bytes + at,
                    )
                    for at in (0, half)
                ]
        return swapped

    _geometry._Part.pieces = pieces


def swap_two_layers():
    """Neighbours late in the model, which are the most alike and sway the fewest others."""
    describe = _layout.describe

    def swapped(*arguments):
        memory = describe(*arguments)
        (layers,) = memory.groups
        first, second = layers[-2:]
        layers[-2:] = [
            dataclasses.replace(layer, tensor=other.tensor, offset_bytes=other.offset_bytes)
            for layer, other in ((first, second), (second, first))
        ]
        return memory

    _layout.describe = swapped


def ignore_the_prefix():
    extend_chain = _request_keys.extend_chain

    def unchained(keys, tokens, size, salt, extras):
        for start in range(0, len(tokens), size):
            alone = []
            extend_chain(alone, tokens[start : start + size], size, salt)
            keys += alone

    record_differences()
    _request_keys.extend_chain = unchained
