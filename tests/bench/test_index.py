"""`kvloft-bench lookup` and `scale`, at sizes that say nothing about speed."""

import json
import subprocess

from daemon import BIN_DIR


def rows_of(folder, *arguments):
    command = [BIN_DIR / "kvloft-bench", *arguments, "--rounds", "1", "--json"]
    result = subprocess.run(
        [*command, "--disk-path", folder], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    assert list(folder.iterdir()) == []
    return {(row["name"], row["case"]): row for row in json.loads(result.stdout)}


def test_lookup_times_hits_and_misses_and_has_no_target_for_another_length(tmp_path):
    rows = rows_of(tmp_path, "lookup", "--keys", "1100")
    assert rows["lookup", "256 keys, a hit"]["at_most"] == 1.5
    assert rows["lookup", "1100 keys, a hit"]["at_most"] is None
    assert ("lookup", "1100 keys, a miss") in rows
    for row in rows.values():
        assert min(row["ours"] + row["baseline"] + row["control"]) > 0


def test_scale_compares_two_tiers_and_reports_pauses_and_memory(tmp_path):
    rows = rows_of(tmp_path, "scale", "--chunks", "40960")
    assert rows["40960 chunks", "256 keys, a hit"]["baseline_name"] == "4096 chunks"
    assert rows["longest pause", "a lookup while the tier fills"]["at_most"] == 0.005
    small, large = (rows["memory outside the pool", f"{n} chunks"] for n in (4096, 40960))
    assert large["at_most"] == 64 * 2**20 + 256 * 40960
    assert large["ours"][0] > small["ours"][0] + 100 * (40960 - 4096)
    for row in rows.values():
        assert min(row["ours"]) > 0
