"""Runs `sbp plan` for the benchmarks. SBP_BIN names the folder of another build."""

import json
import os
import subprocess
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
