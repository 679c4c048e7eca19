"""Builds a multimodal model's configuration as vLLM's API server does, in a process of its own.

Usage: configure_multimodal.py FOLDER CASES, where CASES is a JSON list of [with_plugin, arguments].
For each it prints whether embeddings are accepted, and whether their tensors may be left out. Each
case runs in a fork, which has yet to import anything of kvloft.
"""

import simulated_platform  # noqa: F401  # isort: skip

import json
import multiprocessing
import sys

import transformers
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models import ModelRegistry, paligemma


def accepted(folder, with_plugin, arguments):
    assert "kvloft" not in sys.modules
    if with_plugin:
        from kvloft import _vllm_plugin

        _vllm_plugin.register()
    if transfer := arguments.pop("kv_transfer_config", None):
        arguments["kv_transfer_config"] = KVTransferConfig(**transfer)
    config = AsyncEngineArgs(
        model=folder, skip_tokenizer_init=True, enforce_eager=True, **arguments
    ).create_engine_config()
    media = config.model_config.multimodal_config
    first = [media.enable_mm_embeds, getattr(media, "allow_missing_mm_embeddings", False)]
    config.__post_init__()  # As the engine's process does with its copy.
    assert first == [media.enable_mm_embeds, getattr(media, "allow_missing_mm_embeddings", False)]
    return first


def main(folder, cases):
    transformers.PaliGemmaConfig(
        architectures=["PaliGemmaForConditionalGeneration"]
    ).save_pretrained(folder)
    # Or vLLM would start a process to inspect the class.
    ModelRegistry.register_model(
        "PaliGemmaForConditionalGeneration", paligemma.PaliGemmaForConditionalGeneration
    )
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results = pool.starmap(accepted, [(folder, *case) for case in json.loads(cases)], 1)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
