"""The dashboard's queries and the alerts, in a real Prometheus."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import urllib.parse
from pathlib import Path

import pytest
import yaml
from daemon import ROOT, Daemon, free_port, http_get, wait_until
from manifests import CHART

import kvloft

ALERTS_FILE = CHART / "monitoring/alerts.yaml"
(ALERTS,) = (group["rules"] for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"])
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLES = {"$namespace": ".*", "$instance": ".*", "$tier": "disk", "$__rate_interval": "5m"}
CHUNK_BYTES = 1 << 16


def program(name):
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    path = shutil.which(name, path=folders)
    assert path, f"./dev test installs {name}"
    return path


class Prometheus:
    def __init__(self, folder, target):
        job = {"job_name": "kvloft", "static_configs": [{"targets": [target]}]}
        config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{free_port()}"
        self.process = subprocess.Popen(
            [
                program("prometheus"),
                f"--config.file={folder}/config.yaml",
                f"--storage.tsdb.path={folder}/data",
                f"--web.listen-address={self._address}",
                "--log.level=warn",
            ]
        )

    def ready(self):
        try:
            return http_get(f"http://{self._address}/-/ready")
        except OSError:
            return False

    def query(self, text):
        """The labels and the value of each series. One that is not a number draws nothing."""
        for variable, value in VARIABLES.items():
            text = text.replace(variable, value)
        parameters = urllib.parse.urlencode({"query": text})
        answer = json.loads(http_get(f"http://{self._address}/api/v1/query?{parameters}"))
        samples = [(each["metric"], each["value"][1]) for each in answer["data"]["result"]]
        return [(labels, float(value)) for labels, value in samples if value != "NaN"]

    def scrapes(self):
        return sum(value for _, value in self.query("sum_over_time(up[1h])"))


def serve_requests(cache, buffer, dice):
    """Prompts of 8 chunks, half of them new. The others fit the disk and not the pool."""
    slots = list(range(8))
    for _ in range(60):
        prompt = dice.randrange(20) if dice.random() < 0.5 else dice.randrange(20, 1 << 30)
        keys = cache.keys([prompt] * len(slots))
        with cache.lookup(keys) as hit:
            hit.load(buffer, slots[: hit.count]).wait()
        cache.store(keys, buffer, slots).wait()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has scraped a daemon before, under and after a load."""
    with (
        Daemon(memory="4MiB", disk="64MiB") as daemon,
        kvloft.connect(daemon.address, timeout=20) as client,
    ):
        server = Prometheus(tmp_path_factory.mktemp("prometheus"), daemon.metrics_address)
        try:
            wait_until(server.ready, "Prometheus to start", timeout_s=90)
            wait_until(server.scrapes, "the first scrape", timeout_s=90)
            cache = client.open("model", chunk_bytes=CHUNK_BYTES, chunk_tokens=1)
            buffer, dice = cache.host_buffer(8), random.Random(1)
            for _ in range(4):
                serve_requests(cache, buffer, dice)
                client.drain()
            scrapes = server.scrapes()
            wait_until(lambda: server.scrapes() >= scrapes + 2, "more scrapes", timeout_s=90)
            server.status = client.status()
            yield server
        finally:
            server.process.kill()
            server.process.wait()


def panel_series(prometheus, title):
    """The panel's values, by the legend that Grafana gives them."""
    (panel,) = [panel for panel in DASHBOARD["panels"] if panel["title"] == title]
    series = {}
    for target in panel["targets"]:
        for labels, value in prometheus.query(target["expr"]):
            legend = target["legendFormat"].replace("{{", "{0[").replace("}}", "]}")
            series[legend.format(labels)] = value
    return series


def test_every_query_on_kvloft_returns_data(prometheus):
    answers = {query: prometheus.query(query) for query in QUERIES}
    assert [query for query in QUERIES if not answers[query] and "vllm:" not in query] == []


def test_the_dashboard_agrees_with_the_status(prometheus):
    status = prometheus.status
    looked_up = status["lookup_tokens"]
    hits = {tier["name"]: tier["hit_tokens"] / looked_up for tier in status["tiers"]}
    misses = {reason: count / looked_up for reason, count in status["missed_tokens"].items()}
    assert min(hits.values()) > 0
    # A rate is extrapolated a little differently for each series.
    assert panel_series(prometheus, "Hit rate by tier") == pytest.approx(hits, rel=0.02)
    assert panel_series(prometheus, "Misses by reason") == pytest.approx(
        {reason: share for reason, share in misses.items() if share}, rel=0.02
    )
    curve = status["tiers"][1]["hit_rate_curve"]
    assert panel_series(prometheus, "Capacity curve of $tier") == pytest.approx(
        {f"size x{point['scale']:g}": point["hit_rate"] for point in curve}
    )
    assert [name.split()[1] for name in panel_series(prometheus, "SSD writes a day")] == ["disk"]
    assert panel_series(prometheus, "Engine ranks by copy path")["host"] == 1


def test_every_series_that_an_alert_names_exists(prometheus):
    for alert in ALERTS:
        for name, matchers in re.findall(r"\b(kvloft_\w+|up)(?:\{(.*?)\})?", alert["expr"]):
            label, _, choices = re.split(r'(=~?")', matchers or 'job="kvloft"')
            for choice in choices.rstrip('"').split("|"):
                assert prometheus.query(f'{name}{{{label}="{choice}"}}'), (name, choice)


def test_the_manual_has_exactly_the_alerts():
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert re.findall(r"^\| `(Kvloft\w+)` \|", manual, re.M) == [each["alert"] for each in ALERTS]


def alert_test(case):
    """In promtool's form. The instance "bad" has the fault, and "good" comes close."""
    alert = next(alert for alert in ALERTS if alert["alert"] == case["alert"])
    fired = {
        "exp_labels": case["labels"] | alert["labels"],
        "exp_annotations": {"summary": case["summary"], "action": alert["annotations"]["action"]},
    }
    return {
        "name": case["alert"],
        "interval": "1m",
        "input_series": [{"series": name, "values": text} for name, text in case["series"].items()],
        "alert_rule_test": [
            {"alertname": case["alert"], "eval_time": case["quiet_at"], "exp_alerts": []},
            {"alertname": case["alert"], "eval_time": case["fires_at"], "exp_alerts": [fired]},
        ],
    }


def test_each_alert_fires_on_its_fault_alone(tmp_path):
    cases = yaml.safe_load(Path(__file__).with_name("alert_cases.yaml").read_text())
    assert {case["alert"] for case in cases} == {alert["alert"] for alert in ALERTS}
    tests = {"rule_files": [str(ALERTS_FILE)], "tests": [alert_test(case) for case in cases]}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))
    for command in ("check", "rules", ALERTS_FILE), ("test", "rules", tmp_path / "tests.yaml"):
        result = subprocess.run([program("promtool"), *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
