"""A file that would take too much memory or time is refused quickly, with the limit's name."""

import re
import subprocess

import pytest
from daemon import BIN_DIR

CONFIG = ["kvloft", "serve", "--check", "--config"]
TRACE = ["kvloft-bench", "simulate", "--chunks", "100", "--trace"]
MODEL = ["kvloft", "plan", "--model"]
REQUEST = '{"input_length": 512, "hash_ids": [1], "x": '
LLAMA = '{"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2, '
LLAMA += '"hidden_size": 128, "torch_dtype": "float16", "x": '
VALUES, LEVELS = "limit of 1048576 values", "limit of 64 levels"


def doubling_aliases():
    return "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


# Each text is a function, so that only one is in memory at a time.
CASES = {
    "yaml lists": (CONFIG, lambda: "tiers: " + "[" * 500_000, "limit of 16 levels"),
    "yaml maps": (CONFIG, lambda: "{a: " * 200_000, "limit of 16 levels"),
    "yaml cycle": (CONFIG, lambda: "tiers: &a [*a]", "nests without end"),
    "yaml aliases of aliases": (CONFIG, doubling_aliases, "limit of 262144 keys and values"),
    "yaml aliases of a list": (
        CONFIG,
        lambda: "tiers: [&a {path: [" + "a," * 50_000 + "]}" + ",*a" * 50_000 + "]",
        "limit of 262144 keys and values",
    ),
    "yaml aliases of a text": (
        CONFIG,
        lambda: "listen: [&a " + "x" * 400_000 + ",*a" * 50_000 + "]",
        "limit of 4 MiB of text",
    ),
    "trace nesting": (TRACE, lambda: REQUEST + "[" * 30_000_000, LEVELS),
    "trace objects": (TRACE, lambda: REQUEST + "[" + '{"a":1},' * 5_000_000 + "1]}", VALUES),
    "trace ids": (TRACE, lambda: '{"hash_ids": [' + "1," * 30_000_000 + "1]}", VALUES),
    "trace beside plain ids": (TRACE, lambda: REQUEST + '{"a":' * 10_000_000, LEVELS),
    "trace tabs": (TRACE, lambda: REQUEST + "\t" * 60_000_000 + "!", "limit of 1 MiB"),
    "trace string": (TRACE, lambda: REQUEST + '"' + "x" * 60_000_000, "limit of 16 MiB"),
    "model objects": (MODEL, lambda: LLAMA + "[" + '{"":1},' * 2_000_000 + "1]}", VALUES),
    "model quote in a comment": (MODEL, lambda: LLAMA + '/* " */' + "[" * 1_000_000, LEVELS),
}


def run(command, path):
    """With 1 GiB of address space, except under a sanitizer, which reserves far more."""
    program = BIN_DIR / command[0]
    libraries = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    limits = (
        [] if re.search("lib[at]san", libraries) else ["prlimit", f"--as={1 << 30}", "--cpu=10"]
    )
    words = [*limits, program, *command[1:], path]
    return subprocess.run(words, capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize("case", CASES)
def test_an_oversize_file_is_refused_with_its_limit(case, tmp_path):
    command, text, limit = CASES[case]
    path = tmp_path / "file"
    path.write_text(text())
    result = run(command, path)
    path.unlink()
    assert result.returncode == 2, result.stderr[-500:]
    assert limit in result.stderr


@pytest.mark.parametrize(
    ("command", "text"),
    [
        (CONFIG, lambda: "tenants: [{name: a, user: &ids [1, 2]}, {name: b, group: *ids}]"),
        (TRACE, lambda: REQUEST + '"' + '[{,\\"' * 2_000_000 + '"}'),
        (MODEL, lambda: LLAMA + "[" + '{"a": 1},' * 200_000 + "1]}"),
    ],
    ids=["aliases", "long prompt", "many labels"],
)
def test_a_large_file_within_the_limits_is_read(command, text, tmp_path):
    (tmp_path / "file").write_text(text())
    result = run(command, tmp_path / "file")
    assert result.returncode == 0, result.stderr[-500:]
