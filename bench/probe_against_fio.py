"""Compares the storage probe of `kvloft plan` with fio, in interleaved pairs."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

KVLOFT = (
    Path(os.environ.get("KVLOFT_BIN_DIR") or Path(__file__).parents[1] / "build/bin") / "kvloft"
)
# Llama 3.1 70B, whose block has 5 MiB.
MODEL = {
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
FIO = """fio --name=probe --direct=1 --rw=randrw --rwmixread=75 --bs=5M --size=40M --numjobs=16
    --iodepth=1 --ioengine=psync --time_based --group_reporting --unlink=1 --randrepeat=0
    --output-format=json"""
FIGURES = {"read GB/s": 1e9, "p50 ms": 1e-3, "p99 ms": 1e-3}
TOLERANCE = 0.15


def output(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def probe(folder: Path, seconds: int) -> list[float]:
    flags = [
        "--tier",
        f"type=disk,path={folder}",
        "--probe-size",
        "640MiB",
        "--probe-time",
        seconds,
    ]
    tier = json.loads(output(KVLOFT, "plan", "--json", "--model", folder, *flags))["tiers"][1]
    return [tier["read_bytes_per_second"], tier["p50_seconds"], tier["p99_seconds"]]


def fio(folder: Path, seconds: int) -> list[float]:
    text = output(*FIO.split(), f"--directory={folder}", f"--runtime={seconds}")
    read = json.loads(text[text.index("{") :])["jobs"][0]["read"]
    nanoseconds = read["clat_ns"]["percentile"]
    return [read["bw_bytes"], nanoseconds["50.000000"] / 1e9, nanoseconds["99.000000"] / 1e9]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="/var/tmp", help="on the drive; takes 640 MiB")
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=3, help="of each run")
    options = parser.parse_args()
    pairs = []
    with tempfile.TemporaryDirectory(prefix="kvloft-probe-", dir=options.folder) as name:
        (Path(name) / "config.json").write_text(json.dumps(MODEL))
        for number in range(options.pairs):
            order = (probe, fio) if number % 2 else (fio, probe)
            pairs.append({tool: tool(Path(name), options.seconds) for tool in order})
    print(f"{'median of':10} {'probe':>8} {'fio':>8}  ratio (least to most)")
    agrees = True
    for index, (figure, unit) in enumerate(FIGURES.items()):
        ours, theirs = (statistics.median(p[tool][index] for p in pairs) for tool in (probe, fio))
        ratios = [pair[probe][index] / pair[fio][index] for pair in pairs]
        ratio = statistics.median(ratios)
        agrees &= abs(ratio - 1) <= TOLERANCE
        print(
            f"{figure:10} {ours / unit:8.2f} {theirs / unit:8.2f}  "
            f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
    return 0 if agrees else 1


if __name__ == "__main__":
    raise SystemExit(main())
