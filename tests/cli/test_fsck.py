"""`kvloft fsck` on what a real daemon has stored."""

import json
import os
import pty
import shutil
import subprocess
import threading

import pytest
from command_line import CHUNK_BYTES, CHUNK_TOKENS, assert_refused, run, store, try_to_serve
from daemon import BIN_DIR

import kvloft

CHUNKS = 40
# The header of format version 2: the magic number, the version, and XXH3-64 of both.
NEWER_HEADER = b"KVLOFTAT" + bytes.fromhex("02000000 00000000 790868bee617f24f")


@pytest.fixture
def stopped(start_daemon):
    daemon = start_daemon(memory="4MiB", disk="4MiB")
    store(daemon, CHUNKS)
    assert daemon.terminate() == 0
    return daemon


def fsck(*arguments):
    result = run("fsck", "--json", *arguments)
    return result.returncode, json.loads(result.stdout)["tiers"]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_takes_a_folder_flags_or_a_file(stopped):
    tier = f"type=disk,path={stopped.disk_path}"
    config = stopped.folder / "kvloft.yaml"
    config.write_text(f"memory-path: {stopped.memory_path}\ntiers: ['{tier}']\n")
    for arguments, names in [
        ([stopped.disk_path, stopped.memory_path], [stopped.disk_path, stopped.memory_path]),
        (["--tier", tier], ["disk"]),
        (["--memory-path", stopped.memory_path], ["memory"]),
        (["--config", config], ["memory", "disk"]),
    ]:
        result = run("fsck", *arguments)
        assert (result.returncode, result.stderr) == (0, "")
        line = "{}: 40 chunks (640 KiB) are intact, and nothing is damaged"
        assert result.stdout.splitlines() == [line.format(name) for name in names]
    shutil.rmtree(stopped.memory_path)
    status, tiers = fsck("--config", config)
    assert status == 0
    assert "there is no pool" in tiers[0]["notes"][0]


@pytest.mark.parametrize(
    ("file", "damage", "lost", "words"),
    [
        ("data", lambda path: overwrite(path, CHUNK_BYTES + 9, b"?"), 1, "16384 fails its check"),
        ("data", lambda path: os.truncate(path, 37 * CHUNK_BYTES + 1), 3, "beyond the end"),
        ("data", os.unlink, CHUNKS, "kvloft.data is missing"),
        ("table", lambda path: overwrite(path, 4096 + 50, b"??"), 1, "record at byte 4096"),
        ("table", lambda path: overwrite(path, 0, b"?"), 0, "header is damaged"),
        ("table", lambda path: os.truncate(path, path.stat().st_size - 1), 1, "cut short"),
        ("purges", lambda path: path.write_text("?" * 100), 0, "erases every chunk"),
    ],
)
def test_names_each_kind_of_damage_and_changes_nothing(stopped, file, damage, lost, words):
    damage(stopped.disk_path / f"kvloft.{file}")
    before = contents(stopped.disk_path)
    status, [tier] = fsck(stopped.disk_path)
    assert (status, tier["intact_chunks"]) == (1, CHUNKS - lost)
    assert tier["damaged"] == len(tier["damage"]) > 0
    assert all(words in item["what"] for item in tier["damage"])
    text = run("fsck", stopped.disk_path)
    assert f"kvloft.{file}" in text.stdout
    assert "found damage" in text.stderr
    assert contents(stopped.disk_path) == before


def test_a_newer_format_is_refused_by_it_and_by_the_daemon_and_left_untouched(stopped):
    overwrite(stopped.disk_path / "kvloft.table", 0, NEWER_HEADER)
    (stopped.disk_path / "kvloft.data").rename(stopped.disk_path / "kvloft.extents")
    before = contents(stopped.disk_path)
    for result in (run("fsck", stopped.disk_path), try_to_serve(stopped)):
        assert_refused(result, 2, str(stopped.disk_path), "format version 2", "upgrade kvloft")
    assert contents(stopped.disk_path) == before


def test_what_it_cannot_check_exits_with_2_and_is_not_created(tmp_path):
    assert_refused(run("fsck"), 2, "name what to check")
    assert_refused(run("fsck", tmp_path), 2, "holds nothing of kvloft's")
    assert_refused(run("fsck", tmp_path / "absent"), 2, "No such file")
    assert_refused(run("fsck", "--tier", f"type=disk,path={tmp_path}/absent"), 2, "disk: ")
    assert not list(tmp_path.iterdir())


def test_finds_no_damage_in_what_a_running_daemon_keeps_replacing(start_daemon):
    daemon = start_daemon("--policy", "lru", memory="8MiB", disk="8MiB")
    stop = threading.Event()

    def churn():
        with kvloft.connect(daemon.address, timeout=60) as client:
            cache = client.open("model", chunk_bytes=CHUNK_BYTES, chunk_tokens=CHUNK_TOKENS)
            while not stop.is_set():
                keys = [os.urandom(16) for _ in range(128)]
                cache.put(keys, [key * (CHUNK_BYTES // 16) for key in keys])

    store(daemon, CHUNKS)
    assert daemon.run("drain").returncode == 0
    writer = threading.Thread(target=churn)
    writer.start()
    try:
        reports = [fsck(daemon.memory_path, daemon.disk_path) for _ in range(4)]
    finally:
        stop.set()
        writer.join()
    for status, tiers in reports:
        assert status == 0, tiers
        assert all("is in use" in tier["notes"][0] for tier in tiers)
    assert sum(tier["intact_chunks"] for _, tiers in reports for tier in tiers) > 0


def test_shows_its_progress_on_a_terminal(stopped):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", 0) as terminal, os.fdopen(theirs, "wb") as errors:
        command = [BIN_DIR / "kvloft", "fsck", "--memory-path", stopped.memory_path]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=errors, timeout=60, check=True)
        errors.write(b".")
        errors.flush()
        assert b"memory, MiB [" in terminal.read(4096)
