"""Runs `kvloft plan` and `kvloft-bench play`, and writes what they read."""

import json
import os
import subprocess

from daemon import BIN_DIR


def run(program, *arguments, env=None):
    return subprocess.run(
        [BIN_DIR / program, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
        env=os.environ | {"no_proxy": "*"} | (env or {}),
    )


def _json(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def plan(model, *arguments, env=None):
    return _json(run("kvloft", "plan", "--json", "--model", model, *arguments, env=env))


def play(trace, url, *arguments):
    return _json(
        run("kvloft-bench", "play", "--json", "--trace", trace, "--server", url, *arguments)
    )


def write_model(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_trace(path, requests):
    """Each request is its ids, and how many tokens follow their whole chunks."""
    lines = ({"input_length": 512 * len(ids) + more, "hash_ids": ids} for ids, more in requests)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
