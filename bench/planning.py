"""Runs `sbp plan` for the benchmarks. SBP_BIN names the folder of another build."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

Settings = dict[str, Any]

SBP = Path(os.environ.get("SBP_BIN", Path(__file__).resolve().parents[1] / "build/bin")) / "sbp"


def try_plan(settings: Settings, *flags: str) -> Settings | None:
    """The plan file, or None if there is no plan."""
    done = subprocess.run(
        [SBP, "plan", "-", "--json", *flags],
        input=json.dumps(settings),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode > 1 or done.returncode < 0:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout) if done.returncode == 0 else None


def plan(settings: Settings, *flags: str) -> Settings:
    found = try_plan(settings, *flags)
    if found is None:
        raise RuntimeError(f"there is no plan for {settings}")
    return found


def measure(*args: str) -> tuple[float, float]:
    """The seconds and MiB that `sbp plan` takes."""
    start = time.perf_counter()
    timed = ["/usr/bin/time", "--format=%M", str(SBP), "plan", *args]
    done = subprocess.run(timed, check=True, capture_output=True)
    return time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024
