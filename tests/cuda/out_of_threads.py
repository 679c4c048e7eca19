"""A GPU's first registration, while the daemon can start no thread for it and afterwards."""

from driver_round_trip import BLOCK_BYTES, LAYERS, Gpu, register

import kvloft
from confined import WithThreadLimit


def main():
    gpu = Gpu()
    with WithThreadLimit() as daemon, kvloft.connect(daemon.address, 60) as client:
        cache = client.open("model", LAYERS * BLOCK_BYTES)
        with daemon.out_of_threads():
            try:
                register(cache, gpu)
            except kvloft.Error as error:
                print(f"refused: {error}")
        assert daemon.running, daemon.log()
        with register(cache, gpu):
            print("registered afterwards")


if __name__ == "__main__":
    main()
