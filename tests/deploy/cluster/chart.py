"""Helm, and the chart's main variants."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import yaml
from manifests import CHART, parse

VARIANTS = yaml.safe_load(Path(__file__).with_name("variants.yaml").read_text())
NEEDED = {"image": "kvloft:test", "engineNamespaces": ["engines"]}


def tool(*command, text=None, kubeconfig=os.devnull):
    """Runs a client that knows of no cluster but that of `kubeconfig`."""
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": str(kubeconfig)}
        return subprocess.run(
            command, input=text, env=env, capture_output=True, text=True, timeout=120
        )


def helm_template(values):
    command = ["helm", "template", "kvloft", CHART, "--namespace=kvloft", "--values=-"]
    return tool(*command, "--api-versions=monitoring.coreos.com/v1", text=json.dumps(values))


def render(values):
    result = helm_template(NEEDED | values)
    assert result.returncode == 0, result.stderr
    return parse(result.stdout)
