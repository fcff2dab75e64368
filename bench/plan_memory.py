#!/usr/bin/env python3
"""Plan the mT5 example as its devices' memory falls, and show what each plan pays to fit."""

import argparse
import json
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIMITS_GIB = (12, 8, 6, 5, 4, 3, 2.5, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sbp", default=str(ROOT / "build/bin/sbp"))
    command = [parser.parse_args().sbp, "plan", str(ROOT / "configs/mt5_2x4.yaml"), "--json"]
    print("memory GiB  peak GiB  step s     gap  full  selective  planning s")
    for limit in LIMITS_GIB:
        start = time.perf_counter()
        output = subprocess.check_output(
            [*command, f"--set=cluster={{memory: {limit}GiB, reserved: 1GiB}}"]
        )
        seconds = time.perf_counter() - start
        plan = json.loads(output)
        gap = plan["objective"] / plan["lower_bound"] - 1
        full, selective = (plan["recompute"].count(mode) for mode in ("full", "selective"))
        cost = f"{plan['peak_bytes'] / 2**30:9.2f} {plan['step_seconds']:7.3f} {gap:7.2%}"
        print(f"{limit:10} {cost} {full:5} {selective:10} {seconds:11.2f}")


if __name__ == "__main__":
    main()
