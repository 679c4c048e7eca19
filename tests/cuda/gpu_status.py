"""Prints the status of a daemon that serves a GPU, as JSON."""

import json

from daemon import Daemon
from driver_round_trip import BLOCK_BYTES, LAYERS, Gpu, register

import kvloft


def main() -> None:
    gpu = Gpu()
    with (
        Daemon(memory="16MiB") as daemon,
        kvloft.connect(daemon.address, 60) as client,
        register(client.open("model", LAYERS * BLOCK_BYTES), gpu),
    ):
        print(json.dumps(daemon.status()))


if __name__ == "__main__":
    main()
