"""Adding kvloft does not make a multimodal server accept embeddings from its clients."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from simulated_platform import VERSION

pytestmark = pytest.mark.skipif(VERSION < (0, 30), reason="this vLLM widens nothing for a consumer")

# Whether embeddings are accepted, and whether their tensors may be left out.
NARROW, CHOSEN, WIDE = [False, False], [True, False], [True, True]


def by_name(role="kv_both"):
    return {"kv_connector": "KvloftConnector", "kv_role": role}


def by_path(role="kv_both"):
    return by_name(role) | {"kv_connector_module_path": "kvloft.vllm"}


def other(role):
    path = {"kv_connector_module_path": "transfer_connector"}
    return {"kv_connector": "TransferConnector", "kv_role": role} | path


def several(*children):
    extra = {"kv_connector_extra_config": {"connectors": children}}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | extra


def cases_of(with_plugin, kvloft):
    way = "plugin" if with_plugin else "module path"
    cases = {
        "both": (kvloft(), {}, NARROW),
        "consumer": (kvloft("kv_consumer"), {}, NARROW),
        "producer": (kvloft("kv_producer"), {}, NARROW),
        "the user's own flag": (kvloft(), {"enable_mm_embeds": True}, CHOSEN),
        "beside a producer": (several(other("kv_producer"), kvloft()), {}, NARROW),
        "nested": (several(several(kvloft("kv_consumer"))), {}, NARROW),
        "beside a consumer": (several(kvloft(), other("kv_consumer")), {}, WIDE),
        "another connector alone": (other("kv_both"), {}, WIDE),
    }
    return {f"{way}, {name}": (with_plugin, *case) for name, case in cases.items()}


CASES = cases_of(True, by_name) | cases_of(False, by_path)


@pytest.fixture(scope="module")
def accepted(tmp_path_factory):
    cases = [
        (with_plugin, {"kv_transfer_config": transfer} | options)
        for with_plugin, transfer, options, _ in CASES.values()
    ]
    script = Path(__file__).with_name("configure_multimodal.py")
    command = [sys.executable, script, tmp_path_factory.mktemp("paligemma"), json.dumps(cases)]
    environment = os.environ | {"VLLM_PLUGINS": ""}  # Where the package is installed.
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return dict(zip(CASES, json.loads(output.splitlines()[-1]), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_embeddings_are_accepted_only_as_they_would_be_without_kvloft(accepted, case):
    assert accepted[case] == CASES[case][-1]
