"""A model to plan for."""

import pytest

from model_shapes import MODELS
from planner import write_model


@pytest.fixture
def qwen(tmp_path):
    """Qwen3-8B, which has 144 KiB a token."""
    return write_model(tmp_path / "qwen", MODELS["qwen3-8b"])
