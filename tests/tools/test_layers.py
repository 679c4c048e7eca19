"""The check that keeps includes pointing down the layers."""

from layers import violations


def write(root, path, *includes):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text("".join(f'#include "{name}"\n' for name in includes))


def test_an_include_that_points_up_or_sideways_and_a_new_folder_are_named(tmp_path):
    write(tmp_path, "server/core/chunk.h", "absl/time/time.h")
    write(tmp_path, "server/cache/write/store.h", "server/core/chunk.h")
    assert violations(tmp_path) == []

    write(tmp_path, "server/cache/read/lease.h", "server/cache/write/store.h")
    write(tmp_path, "server/arena/format/table.cc", "server/cache/read/lease.h")
    write(tmp_path, "server/tape/tape.h")
    assert violations(tmp_path) == [
        "server/arena/format/table.cc: server/arena may not include server/cache/read/lease.h",
        "server/cache/read/lease.h: server/cache/read may not include server/cache/write/store.h",
        "server/tape/tape.h: its folder has no layer; add it to layers.py",
    ]
