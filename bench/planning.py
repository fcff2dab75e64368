"""Runs `sbp plan` for the benchmarks. SBP_BIN names the folder of another build."""

import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

Settings = dict[str, Any]

SBP = Path(os.environ.get("SBP_BIN", Path(__file__).resolve().parents[1] / "build/bin")) / "sbp"


def try_plan(settings: Settings, *flags: str) -> Settings | None:
    """The plan file, or None if there is no plan."""
    with tempfile.TemporaryFile("w+") as config, tempfile.TemporaryFile() as out:
        json.dump(settings, config)
        config.seek(0)
        command = [str(SBP), "plan", "-", "--json", *flags]
        said = ""
        with subprocess.Popen(command, stdin=config, stdout=out, stderr=subprocess.PIPE) as run:
            for line in run.stderr or ():
                said += line.decode()
                if not re.match(rb"sbp: (warning|building|estimating|solving|trying [0-9])", line):
                    try:  # a search for fixes follows, which may be long
                        run.wait(0.5)
                    except subprocess.TimeoutExpired:
                        run.kill()
                        return None
        if run.returncode not in (0, 1):
            raise RuntimeError(said)
        out.seek(0)
        return json.load(out) if run.returncode == 0 else None


def plan(settings: Settings, *flags: str) -> Settings:
    found = try_plan(settings, *flags)
    if found is None:
        raise RuntimeError(f"there is no plan for {settings}")
    return found


def measure(command: Path, *args: str) -> tuple[float, float]:
    """The seconds and MiB that `sbp plan` takes, with a plan or a refusal."""
    start = time.perf_counter()
    timed = ["/usr/bin/time", "--format=%M", str(command), "plan", *args]
    done = subprocess.run(timed, check=False, capture_output=True)
    if done.returncode not in (0, 1):
        raise RuntimeError(done.stderr.decode())
    return time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024
