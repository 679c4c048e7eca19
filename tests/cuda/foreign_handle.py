"""Two tenants that send the CUDA IPC handle of one allocation."""

import tempfile
from pathlib import Path

from daemon import Daemon
from driver_round_trip import BLOCK_BYTES, LAYERS, Gpu, register

import kvloft
from tenants import token_file


def main():
    gpu = Gpu()
    with tempfile.TemporaryDirectory() as folder:
        token = token_file(Path(folder), "other")
        with (
            Daemon("--tenant", f"name=other,token-file={token}") as daemon,
            kvloft.connect(daemon.address, 60) as owner,
            kvloft.connect(daemon.address, 60, token_file=token) as other,
        ):
            ours, theirs = (each.open("model", LAYERS * BLOCK_BYTES) for each in (owner, other))
            with register(ours, gpu), register(ours, gpu):
                try:
                    register(theirs, gpu)
                except kvloft.PermissionDenied as error:
                    print(f"the handle works only for its tenant: {error}")


if __name__ == "__main__":
    main()
