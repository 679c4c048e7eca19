"""The command lines of the two servers that both the table and the run with vLLM start."""

from __future__ import annotations

import contextlib
import json
import secrets
from pathlib import Path

from suite.peers import LMCACHE
from suite.processes import BIN_DIR, CORES, free_port, scratch_folder, server


def start_kvloft(
    stack: contextlib.ExitStack, memory_path: Path, memory_bytes: int, *flags: str
) -> tuple[int, str]:
    """Returns its process id and its address."""
    # Not in a folder of the user's, whose path may be too long for a socket.
    socket = stack.enter_context(scratch_folder(Path("/tmp"))) / "kvloft.sock"
    pool = stack.enter_context(scratch_folder(memory_path))
    command = [BIN_DIR / "kvloft", "serve", "--metrics=off", f"--listen=unix://{socket}"]
    command += [f"--memory-path={pool}", f"--memory={memory_bytes}", *flags]
    return stack.enter_context(server("kvloft", command, socket)), f"unix://{socket}"


def kvloft_disk_tier(folder: Path, size_bytes: int) -> str:
    return f"--tier=type=disk,admit=all,timeout=1m,path={folder},size={size_bytes}"


def start_lmcache(
    stack: contextlib.ExitStack, memory_bytes: int, chunk_tokens: int, disk: Path | None
) -> tuple[int, int]:
    """Returns its process id and its port."""
    port, http_port = free_port(), free_port()
    command: list[object] = [LMCACHE.folder / "bin/lmcache", "server"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--http-host=127.0.0.1", f"--http-port={http_port}", "--disable-observability"]
    command += [f"--chunk-size={chunk_tokens}", "--eviction-policy=LRU"]
    command += [f"--max-workers={CORES}"]
    command += [f"--l1-size-gb={memory_bytes / 2**30}", "--no-l1-use-lazy"]
    # The quicker of its two modes on a CPU: the engine copies to and from the shared pool.
    command += ["--supported-transfer-mode=engine_driven", f"--shm-name={secrets.token_hex(8)}"]
    if disk:
        adapter = {"type": "fs_native", "base_path": str(disk), "use_odirect": True}
        command += ["--l2-adapter", json.dumps(adapter)]
    return stack.enter_context(server("LMCache", command, http_port)), port
