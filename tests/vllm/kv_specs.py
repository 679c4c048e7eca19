"""Prints vLLM's own KV cache specs for the models in model_shapes.py, as JSON.

Each model is built on the meta device, with no weights. It runs in a process of its own, because it
only pretends to have several ranks.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from daemon import free_port
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import ModelRegistry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from model_shapes import MODELS
from planner import write_model

# A vision tower keeps no KV, and vLLM cannot build one without torchvision.
LANGUAGE_MODELS = {"gemma3": "Gemma3ForCausalLM", "qwen3_5_moe": "Qwen3_5MoeForCausalLM"}


class Attributes(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return Attributes(self[name]) if isinstance(self[name], dict) else self[name]


class NasConfig(transformers.LlamaConfig):
    """Stands for the class that such checkpoints bring along, which gives blocks attributes."""

    model_type = "nemotron-nas"

    def __post_init__(self, **fields):
        super().__post_init__(**fields)
        self.block_configs = [Attributes(block) for block in getattr(self, "block_configs", [])]


def write_language_model(folder, config):
    write_model(folder, config)
    if architecture := LANGUAGE_MODELS.get(config["model_type"]):
        text = transformers.AutoConfig.from_pretrained(folder).get_text_config()
        text.architectures = [architecture]
        text.save_pretrained(folder)
    import_model(architecture or config["architectures"][0])
    return folder


def import_model(architecture):
    """Or vLLM would start a process to inspect it."""
    entry = ModelRegistry.models[architecture]
    if hasattr(entry, "module_name"):
        model = getattr(importlib.import_module(entry.module_name), entry.class_name)
        ModelRegistry.register_model(architecture, model)


def specs_of(folder, ranks, kv_dtype):
    arguments = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        kv_cache_dtype=kv_dtype,
    )
    # With these instructions the CPU backend keeps every state in float32, which a GPU does not.
    with mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: False):
        config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        address = f"tcp://127.0.0.1:{free_port()}"
        distributed.init_distributed_environment(1, 0, address, 0, backend="gloo")
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel()
        distributed.get_tp_group().world_size = config.parallel_config.tensor_parallel_size = ranks
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)
        return list(get_kv_cache_layer_configs(config).values())


def summary(layers):
    result = {"bytes_per_token": 0, "state_bytes": 0, "windows": {}}
    for layer in layers:
        spec = layer.spec
        if isinstance(spec, MambaSpec):
            parts = zip(spec.shapes, spec.dtypes, strict=True)
            result["state_bytes"] += sum(torch.Size(s).numel() * d.itemsize for s, d in parts)
            continue
        each = spec.page_size_bytes // spec.block_size
        result["bytes_per_token"] += each
        if window := getattr(layer.manager_config.params, "sliding_window", None):
            result["windows"][window] = result["windows"].get(window, 0) + each
    return result


def prepare():
    transformers.AutoConfig.register(NasConfig.model_type, NasConfig)
    # Qwen's language model imports these, and they import torchvision.
    for module in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
        sys.modules[f"transformers.models.{module}"] = mock.MagicMock()
    # No kernel runs, so it does not matter whether this CPU has one for FP8.
    CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda *_: True)


def main(cases, output):
    prepare()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, ranks, kv_dtype in json.loads(cases):
            model = write_language_model(Path(folder) / name, MODELS[name])
            results.append(summary(specs_of(model, ranks, kv_dtype)))
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
