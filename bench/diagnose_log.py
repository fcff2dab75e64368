#!/usr/bin/env python3
"""Stream long logs into `sbp diagnose`, and report its speed and its largest resident memory.

One log is training output with a message every 10,000 lines, one repeats the frameworks' ordinary
logs, and one is only messages. They take turns. Needs GNU time (the Debian package `time`).
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MESSAGE = (ROOT / "tests/data/logs/reshape-hidden-reshard.log").read_bytes()
LINE = b"[10/09 06:33:18 lb.utils.events]: iteration: 19/220  total_loss: 7.25  lr: 1e-05\n"
REAL = b"".join(p.read_bytes() for p in sorted(ROOT.glob("tests/data/logs/ordinary/*.log")))
CHUNKS = {
    "sparse": (LINE * 10000 + MESSAGE, 1),
    "real": (REAL * 20 + MESSAGE, 1),
    "dense": (MESSAGE * 1000, 1000),
}


def measure(sbp: Path, name: str, size: float) -> tuple[float, float]:
    """MB a second, and MiB."""
    chunk, messages = CHUNKS[name]
    repeats = int(size / len(chunk))
    command = ["/usr/bin/time", "--format=%M", str(sbp), "diagnose", "-", "--json"]
    pipe = subprocess.PIPE
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        assert process.stdin
        for _ in range(repeats):
            process.stdin.write(chunk)
        answer, usage = process.communicate()
    seconds = time.perf_counter() - start
    (finding,) = json.loads(answer)["findings"]
    assert finding["count"] == repeats * messages
    return repeats * len(chunk) / seconds / 1e6, int(usage.split()[-1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sbp", type=Path, action="append", help="give several to compare them")
    parser.add_argument("--bytes", type=float, default=2e9)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    cases = [(name, sbp) for name in CHUNKS for sbp in args.sbp or [ROOT / "build/bin/sbp"]]
    rounds = [{c: measure(c[1], c[0], args.bytes) for c in cases} for _ in range(args.runs)]
    print("log       MB/s    MiB")
    for case in cases:
        speed = statistics.median(results[case][0] for results in rounds)
        memory = max(results[case][1] for results in rounds)
        print(f"{case[0]:7} {speed:6.0f} {memory:6.0f}  {case[1] if args.sbp else ''}")


if __name__ == "__main__":
    main()
