"""What the log, the status, the doctor and the metrics say of an engine's audits of its hits."""

import json

import pytest
from daemon import wait_until

import kvloft

REASON = "layer 3 differs by 0.9"


def open_model(client, name="model"):
    return client.open(name, chunk_bytes=4096, chunk_tokens=1)


def audit_metrics(daemon):
    metrics = daemon.metrics()
    counts = (metrics[f'kvloft_audits_total{{result="{each}"}}'] for each in ("passed", "failed"))
    return *counts, metrics["kvloft_stopped_engines"]


def stops(status):
    spaces = (space for engine in status["engines"] for space in engine["stopped_namespaces"])
    return {space["name"]: space["reason"] for space in spaces}


def logged_errors(daemon):
    lines = map(json.loads, daemon.log().splitlines())
    return [line["message"] for line in lines if line["level"] == "error"]


def doctor_s_stops(daemon):
    findings = json.loads(daemon.run("doctor", "--json").stdout)["findings"]
    return [finding for finding in findings if finding["check"] == "audit_stopped"]


def test_audits_add_up_and_their_counts_outlast_the_engine(daemon):
    assert audit_metrics(daemon) == (0, 0, 0)
    with kvloft.connect(daemon.address, timeout=20) as client:
        open_model(client).report_audits(passed=3)
        open_model(client, "other").report_audits(passed=2, failed=1)
        (engine,) = daemon.status()["engines"]
        assert (engine["audits_passed"], engine["audits_failed"]) == (5, 1)
        assert "audits: failed=1, passed=5" in daemon.run("status").stdout
        assert not doctor_s_stops(daemon)
    wait_until(lambda: daemon.status()["attachments"] == 0)
    assert audit_metrics(daemon) == (5, 1, 0)


def test_a_stop_is_logged_once_and_shown_everywhere(start_daemon):
    daemon = start_daemon("--log-format", "json")
    with kvloft.connect(daemon.address, timeout=20, engine="my-engine") as client:
        for _ in range(3):
            open_model(client).report_audits(failed=1, stopped=REASON)
        assert stops(daemon.status()) == {"model": REASON}
        assert f"STOPPED using model: {REASON}" in daemon.run("status").stdout
        (finding,) = doctor_s_stops(daemon)
        assert finding["severity"] == "problem"
        assert "kvloft purge" in finding["fix"]
        open_model(client, "other").report_audits(stopped="another reason")
        assert audit_metrics(daemon) == (0, 3, 1)
        assert daemon.terminate() == 0
    (line,) = (line for line in logged_errors(daemon) if REASON in line)
    for text in line, finding["text"]:
        assert "my-engine" in text and "namespace model" in text and REASON in text


def test_a_stop_ends_with_an_empty_report_of_its_own_engine_or_with_that_engine(daemon, client):
    with kvloft.connect(daemon.address, timeout=20) as stopped:
        for name in "model", "other":
            open_model(stopped, name).report_audits(stopped=REASON)
        open_model(client).report_audits(passed=1)
        assert set(stops(daemon.status())) == {"model", "other"}
        open_model(stopped).report_audits()
        assert set(stops(daemon.status())) == {"other"}
    wait_until(lambda: audit_metrics(daemon) == (1, 0, 0))


def test_a_stop_can_be_reported_again_after_a_restart(daemon, client):
    cache = open_model(client)
    cache.report_audits(stopped=REASON)
    assert stops(daemon.restart().status()) == {}
    cache.report_audits(stopped=REASON)
    assert stops(daemon.status()) == {"model": REASON}


def test_the_reason_is_bounded_and_stays_one_line_of_text(daemon, client):
    open_model(client).report_audits(stopped="\x1b[2J\n" + "é" * 10_000)
    assert stops(daemon.status()) == {"model": "?[2J?" + "é" * 253}
    wait_until(lambda: "?[2J?é" in daemon.log())


def test_an_engine_stops_at_most_64_namespaces(daemon, client):
    caches = [open_model(client, f"model {number}") for number in range(65)]
    for cache in caches[:64] * 2:
        cache.report_audits(stopped=REASON)
    with pytest.raises(kvloft.ResourceExhausted, match="64 stopped namespaces"):
        caches[64].report_audits(stopped=REASON)
    caches[0].report_audits()
    caches[64].report_audits(stopped=REASON)


@pytest.mark.parametrize("wrong", [{"passed": -1}, {"failed": 0.5}, {"stopped": None}])
def test_a_wrong_report_is_refused(client, wrong):
    with pytest.raises(kvloft.InvalidArgument, match=next(iter(wrong))):
        open_model(client).report_audits(**wrong)
