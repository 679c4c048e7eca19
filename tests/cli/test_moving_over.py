"""The daemon and the connector take every flag and setting that docs/moving-over.md gives them."""

import json
import re
import runpy
import shlex

import pytest
from command_line import run
from daemon import ROOT

PAGE = (ROOT / "docs" / "moving-over.md").read_text()
ROWS = [line.split(" | ") for line in PAGE.splitlines() if line.startswith("| ")]
MAPPED = sorted({span for row in ROWS for span in re.findall(r"`(.*?)`", row[1])})
AFTER = re.findall(r"After:\n\n```sh\n(.*?)```", PAGE, re.S)

# By its path, since the package around it imports vLLM.
SETTINGS = runpy.run_path(str(ROOT / "client/python/kvloft/vllm/_settings.py"))


def assert_daemon_takes(flags):
    result = run("serve", "--check", *flags)
    assert result.returncode == 0, result.stderr


def assert_connector_takes(settings):
    parsed = SETTINGS["parse_settings"](settings)
    assert {name: getattr(parsed, name) for name in settings} == settings


def test_the_page_still_has_the_shape_that_these_tests_read():
    assert len(AFTER) == PAGE.count("\n## From ") > 0
    assert {len(row) for row in ROWS} <= {2, 3}
    assert {span[0] for span in MAPPED} == {"-", '"'}


@pytest.mark.parametrize("span", MAPPED)
def test_what_a_table_maps_to_exists(span):
    if span.startswith("--"):
        assert_daemon_takes(span.split())
    else:
        assert_connector_takes(json.loads(f"{{{span}}}"))


@pytest.mark.parametrize("commands", AFTER, ids=range(len(AFTER)))
def test_the_commands_after_the_move_are_valid(commands):
    daemon, engine = map(shlex.split, commands.replace("\\\n", "").split(" &\n"))
    assert daemon[:2] == ["kvloft", "serve"]
    assert_daemon_takes(daemon[2:])
    config = json.loads(engine[engine.index("--kv-transfer-config") + 1])
    assert config["kv_connector"] == "KvloftConnector"
    assert_connector_takes(config.get("kv_connector_extra_config", {}))
