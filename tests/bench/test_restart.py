"""`kvloft-bench restart`, at a size that says nothing about speed."""

import json
import subprocess

from daemon import BIN_DIR


def restart(folder, *flags):
    command = [BIN_DIR / "kvloft-bench", "restart", "--chunks", "1200", "--disk-path", folder]
    return subprocess.run([*command, *flags], capture_output=True, text=True, timeout=120)


def test_times_both_kinds_of_restart_and_leaves_nothing(tmp_path):
    result = restart(tmp_path, "--rounds", "2", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["chunks"] == 1200
    for kind in ("after_kill_seconds", "after_reboot_seconds"):
        assert len(report[kind]["rounds"]) == 2
        assert report[kind]["min"] > 0
    assert "with 1200 chunks to its first hit" in restart(tmp_path, "--rounds", "1").stdout
    assert list(tmp_path.iterdir()) == []
