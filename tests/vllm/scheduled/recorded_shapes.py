"""The distinct shapes of real models' KV caches, which survey_models.py has found.

A shape has, for 1 and for 8 ranks, the layout and each kind of layer that vLLM gave the model.
"""

import json
from pathlib import Path

from simulated_models import Layer, Model

RANKS = (1, 8)
_FILE = Path(__file__).with_name("kv_shapes.json")
_COPIES = 2  # Of each kind of layer, so that two layers in each other's place would show.


def read():
    return json.loads(_FILE.read_text())


def write(shapes):
    """With a line for each layer, so that a change is easy to review."""
    layers = []

    def placeholder(layer):
        layers.append(json.dumps(layer))
        return "%s"

    outline = {
        name: {
            ranks: each | {"layers": list(map(placeholder, each["layers"]))}
            for ranks, each in shape.items()
        }
        for name, shape in shapes.items()
    }
    text = json.dumps(outline, indent=1).replace('"%s"', "\0").split("\0")
    _FILE.write_text(
        "".join(part + layer for part, layer in zip(text, [*layers, "\n"], strict=True))
    )


def kind_of(layer):
    """In the words of docs/internals/vllm-models.md."""
    spec, params = layer["spec"], layer["params"]
    if layer.get("draft"):
        return "DFlash window" if params else "DFlash"
    if params.get("bounded_replay"):
        return "replayed window"
    if layer["manager"] != "FullAttentionManager":
        return {
            "ChunkedLocalAttentionManager": "chunked local",
            "CircularBufferManager": "ring",
            "MambaManager": "recurrent state",
            "SlidingWindowManager": "sliding window",
        }[layer["manager"]]
    if any(word in layer["backend"] for word in ("INDEX", "SUMMARY")) or spec.get(
        "cache_role", ""
    ).endswith("INDEXER"):
        return "indexer"
    if layer["spec_class"] == "MLAAttentionSpec":
        return "compressed MLA" if spec.get("tokens_per_state", 1) > 1 else "MLA"
    return "grouped-query"


def model_of(shape, ranks):
    """A small model with those layers. Its configuration is the same for any number of ranks."""
    declared = shape[str(ranks)]["layers"]
    slot_tokens = max(layer["spec"].get("tokens_per_state", 1) for layer in declared)
    layers = [_layer(each, shape, ranks, slot_tokens) for each in declared] * _COPIES
    kv_heads = shape[str(ranks)]["kv_heads"]
    config = {
        "architectures": ["SimulatedForCausalLM"],
        "num_attention_heads": 128 * 3,
        "hidden_size": 128 * 3,
        "head_dim": 32,
        "num_key_value_heads": kv_heads or 8,
        "other_kv_heads": None if kv_heads else 1,  # The layers differ in their count of heads.
        "max_position_embeddings": 1 << 16,
        "simulated_layers": json.dumps(shape),
    }
    return Model(tuple(layers), config=config)


def _layer(declared, shape, ranks, ring_tokens):
    spec, params = declared["spec"], declared["params"]
    kind = {
        "chunked local": "chunked",
        "recurrent state": "state",
        "replayed window": "replayed",
        "ring": "ring",
    }.get(kind_of(declared), "sliding" if "sliding_window" in params else "full")
    return Layer(
        kind,
        heads=_heads(declared, shape, ranks),
        reach=params.get("sliding_window") or params.get("attention_chunk_size", 0),
        projected=declared.get("draft", False),
        slot_tokens=ring_tokens if kind == "ring" else spec.get("tokens_per_state", 1),
        declaration=declared,
    )


def _heads(declared, shape, ranks):
    """Of the whole model. Ranks have equal bytes only where vLLM says so, or repeats a head."""
    spec = declared["spec"]
    if spec.get("max_tp_shards") == 1 or spec.get("tp_replicated"):
        return 1
    if declared["spec_class"] != "AttentionSpec" or kind_of(declared) in ("indexer", "ring"):
        return 0
    if ranks == 1 or spec["num_kv_heads"] > 1:
        return spec["num_kv_heads"] * ranks
    on_one_rank = [
        other["spec"]["num_kv_heads"]
        for other in shape.get("1", {}).get("layers", ())
        if (kind_of(other), other["spec"].get("head_size"))
        == (kind_of(declared), spec["head_size"])
    ]
    return on_one_rank[0] if on_one_rank else shape[str(ranks)]["kv_heads"] or 0
