#!/usr/bin/env python3
"""Fails if source files call each other in a circle. It reads the objects in a build folder."""

import graphlib
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def objects_in(build: Path) -> dict[str, str]:
    """The source file of each object of the product."""
    sources = {}
    for unit in json.loads((build / "compile_commands.json").read_text()):
        words = unit["command"].split()
        path = Path(unit["directory"], words[words.index("-o") + 1])
        if "/CMakeFiles/sbp_" in str(path) and Path(unit["file"]).is_relative_to(ROOT):
            sources[str(path)] = str(Path(unit["file"]).relative_to(ROOT))
    return sources


def main() -> None:
    sources = objects_in(Path(sys.argv[1]).resolve())
    definer = {}
    needs = defaultdict(list)
    for line in subprocess.check_output(["nm", "-AgP", *sources], text=True).splitlines():
        path, _, entry = line.rpartition(": ")
        symbol, kind = entry.split()[:2]
        if kind == "U":
            needs[sources[path]].append(symbol)
        elif kind not in "WVuw":  # every user has its own copy of a weak one
            definer[symbol] = sources[path]
    callers = defaultdict(set)
    for file, symbols in needs.items():
        for symbol in definer.keys() & symbols:
            callers[definer[symbol]].add(file)
    if not callers:
        sys.exit("no calls were found; build first")
    try:
        graphlib.TopologicalSorter(callers).prepare()
    except graphlib.CycleError as error:
        sys.exit("these files call each other in a circle: " + " -> ".join(error.args[1]))


if __name__ == "__main__":
    main()
