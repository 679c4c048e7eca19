"""Stores a prompt for each model named, from a process that may have another vLLM.

Usage: store_prompts.py ADDRESS FOLDER MODEL...
"""

import simulated_platform  # noqa: F401  # isort: skip

import sys
from pathlib import Path

from scheduled_engine import HIT_TOKENS, PROMPT_TOKENS, ScheduledEngine, kvloft_connector
from simulated_models import MODELS, SUPPORTED, VOCABULARY

import kvloft

PROMPT = [index % VOCABULARY for index in range(PROMPT_TOKENS)]


def main(address, folder, *models):
    with kvloft.connect(address, timeout=30) as client:
        for model in set(models) & set(SUPPORTED):
            connector = kvloft_connector(MODELS[model], address)
            engine = ScheduledEngine(
                MODELS[model], Path(folder, model), connector, client, tensor_parallel_size=2
            )
            engine.ask(PROMPT)
            assert engine.loaded(PROMPT) == HIT_TOKENS
            engine.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
