#!/usr/bin/env python3
"""Fails if source files call each other in a circle. It reads the objects in a build folder.

usage: check_calls.py BUILD
"""

import itertools
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
Calls = dict[str, dict[str, set[str]]]  # the symbols that one file takes from another


def objects_in(build: Path) -> dict[str, str]:
    """The source file of each object of the product."""
    sources = {}
    for unit in json.loads((build / "compile_commands.json").read_text()):
        words = unit["command"].split()
        path = Path(unit["directory"], words[words.index("-o") + 1])
        if "/CMakeFiles/sbp_" in str(path) and Path(unit["file"]).is_relative_to(ROOT):
            sources[str(path)] = str(Path(unit["file"]).relative_to(ROOT))
    return sources


def calls_between(sources: dict[str, str]) -> Calls:
    definer = {}
    needs = defaultdict(list)
    for line in subprocess.check_output(["nm", "-AgP", *sources], text=True).splitlines():
        path, _, entry = line.rpartition(": ")
        symbol, kind = entry.split()[:2]
        if kind == "U":
            needs[sources[path]].append(symbol)
        elif kind not in "WVuw":  # every user has its own copy of a weak one
            definer[symbol] = sources[path]
    calls: Calls = defaultdict(lambda: defaultdict(set))
    for file, symbols in needs.items():
        for symbol in definer.keys() & symbols:
            calls[file][definer[symbol]].add(symbol)
    return calls


def reached_from(start: str, calls: Calls) -> set[str]:
    reached: set[str] = set()
    pending = [start]
    while pending:
        new = calls.get(pending.pop(), {}).keys() - reached
        reached |= new
        pending += new
    return reached


def circles(calls: Calls) -> list[tuple[str, ...]]:
    """The strongly connected components: in each, every file reaches every other."""
    reach = {file: reached_from(file, calls) for file in calls}
    groups = {tuple(sorted(b for b in reach[a] if a in reach.get(b, ()))) for a in reach}
    return sorted(group for group in groups if len(group) > 1)


def main() -> None:
    calls = calls_between(objects_in(Path(sys.argv[1]).resolve()))
    if not calls:
        sys.exit("no calls were found; build first")
    lines = []
    for circle in circles(calls):
        lines.append(f"these {len(circle)} files call each other in a circle:")
        for caller, callee in itertools.permutations(circle, 2):
            if symbols := calls[caller].get(callee):
                lines.append(f"  {caller} -> {callee}: {', '.join(sorted(symbols))}")
    if lines:
        sys.exit("\n".join(lines))


if __name__ == "__main__":
    main()
