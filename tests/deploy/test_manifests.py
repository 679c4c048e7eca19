"""What must hold between the parts of a manifest, and no API server checks."""

import json
import re

import pytest
import yaml
from daemon import ROOT
from manifests import (
    CHART,
    DEPLOY,
    MANIFESTS,
    SIDECARS,
    assert_that_prometheus_finds_the_daemon,
    assert_that_the_pool_fits,
    container,
    manifest,
)

import kvloft


@pytest.mark.parametrize("name", SIDECARS)
def test_the_sidecar_has_no_say_in_the_pods_readiness(name):
    sidecar = container(manifest(name), "kvloft")
    assert (sidecar["restartPolicy"], sidecar["command"][0]) == ("Always", "kvloft-sidecar")
    assert [key for key in sidecar if key.endswith("Probe")] == []


@pytest.mark.parametrize("name", SIDECARS)
def test_the_pool_fits_its_volume_and_the_memory_limit(name):
    assert_that_the_pool_fits(manifest(name))


@pytest.mark.parametrize("name", SIDECARS)
def test_prometheus_finds_the_daemon(name):
    assert_that_prometheus_finds_the_daemon(manifest(name))


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_engine_recomputes_what_fails_to_load(name):
    arguments = container(manifest(name), "vllm")["args"]
    transfer = json.loads(arguments[arguments.index("--kv-transfer-config") + 1])
    assert transfer["kv_connector"] == "KvloftConnector"


def test_every_file_names_this_version():
    files = [*(DEPLOY / "kubernetes").glob("*.yaml"), *(ROOT / "docs").rglob("*.md")]
    tags = {tag for file in files for tag in re.findall(r"\bkvloft:(\d[\d.]*\d)", file.read_text())}
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert tags | {chart["version"], chart["appVersion"]} == {kvloft.__version__}


def test_the_manual_and_the_schema_have_exactly_the_charts_values():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    assert set(schema) - {"global"} == set(values)
    names = set()
    for name, rule in ((name, schema[name]) for name in values):
        names |= {f"{name}.{key}" for key in rule.get("properties", [])} or {name}
    table = (ROOT / "docs/kubernetes.md").read_text().split("### Values")[1].split("\n#")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.M))
    assert set(re.findall(r"`([\w.]+)`", first_cells)) == names
