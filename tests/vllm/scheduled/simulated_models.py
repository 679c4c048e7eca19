"""Models as far as their KV goes, and the checkpoints that describe them to vLLM."""

import json
from dataclasses import dataclass, field

from simulated_platform import VERSION

VOCABULARY = 512
LATENT_RANK, LATENT_ROPE = 96, 32
STATE_SHAPES = ((3, 128), (8, 16, 24))  # Of the whole layer. Ranks split the middle of each.


@dataclass(frozen=True)
class Layer:
    kind: str = "full"  # Or "sliding", "chunked", "latent" or "state".
    heads: int = 4
    head_size: int = 32
    reach: int = 0  # The window, or the length of a local chunk.
    draft: bool = False
    shares: int | None = None  # The earlier layer whose KV this one reads.

    def first_read(self, position):
        """The earliest token whose KV the token at `position` attends to."""
        if self.kind == "sliding":
            return max(position - self.reach + 1, 0)
        return position - position % self.reach if self.kind == "chunked" else 0


@dataclass(frozen=True)
class Model:
    layers: tuple[Layer, ...]
    weights: str = "first"
    draft_weights: str = "first"
    config: dict = field(default_factory=dict)

    def has(self, kind):
        return any(layer.kind == kind for layer in self.layers)

    def write(self, folder, draft=False):
        folder.mkdir(parents=True, exist_ok=True)
        attention = next(layer for layer in self.layers if layer.kind != "state")
        config = {
            "architectures": ["SimulatedHybrid" if self.has("state") else "SimulatedForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "vocab_size": VOCABULARY,
            "hidden_size": 256,
            "num_hidden_layers": sum(layer.draft == draft for layer in self.layers),
            "num_attention_heads": 8,
            "num_key_value_heads": attention.heads,
            "head_dim": attention.head_size,
            "max_position_embeddings": 4096,
            "simulated_layers": repr(self.layers),
        }
        if self.has("latent"):
            config |= {
                "model_type": "deepseek_v3",
                "num_key_value_heads": 8,
                "kv_lora_rank": LATENT_RANK,
                "qk_rope_head_dim": LATENT_ROPE,
            }
        (folder / "config.json").write_text(json.dumps(config | self.config))
        (folder / "model.safetensors").write_text(self.draft_weights if draft else self.weights)
        return str(folder)


FULL, STATE = Layer(), Layer("state")
SLIDING = Layer("sliding", reach=72)
NARROW = Layer("sliding", reach=40)  # Less than a chunk.
LATENT = Layer("latent", heads=1, head_size=LATENT_RANK + LATENT_ROPE)
DRAFT = Layer(draft=True)

MODELS = {
    "grouped": Model((FULL,) * 4),
    "two_heads": Model((Layer(heads=2),) * 4),
    "one_head": Model((Layer(heads=1),) * 4),
    "latent": Model((LATENT,) * 4),
    "uneven": Model((FULL, Layer(heads=8), Layer(head_size=64), FULL)),
    "shared_kv": Model((FULL, FULL, FULL, Layer(shares=2))),
    "all_sliding": Model((SLIDING,) * 4),
    "sliding": Model((SLIDING, FULL) * 2),
    "mostly_sliding": Model((NARROW, NARROW, FULL) * 2),
    "uneven_sliding": Model((Layer("sliding", heads=8, reach=72), FULL) * 2),
    "chunked": Model((Layer("chunked", reach=96), FULL) * 2),
    "state": Model((STATE, STATE, FULL) * 2),
    "latent_state": Model((STATE, LATENT) * 2),
    "eagle": Model((FULL,) * 4 + (DRAFT,)),
    "state_eagle": Model((STATE, FULL) * 2 + (DRAFT,)),
}
PLAIN = ("grouped", "two_heads", "one_head", "latent", "uneven", "shared_kv")
SUPPORTED = list(MODELS if VERSION >= (0, 30) else PLAIN)
if (0, 30) <= VERSION < (0, 35):  # Its hits are a block shorter there, and have their own test.
    SUPPORTED.remove("state_eagle")
