#!/usr/bin/env python3
"""Fails if the product defines a type name twice, or a folder has too many loose source files.

usage: check_layout.py [CHECKOUT]
"""

import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

MOST_LOOSE_FILES = 26
C_SUFFIXES = {".c", ".cc", ".h", ".def", ".cu", ".cuh"}
SOURCE_SUFFIXES = C_SUFFIXES | {".py", ".sh", ".js"}
NOT_THE_PRODUCT = {"tests", "bench", "examples", "tools"}
COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|//[^\n]*|"(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])'""", re.S)
# Where the name is: last, in a pointer to a function, or before the parameters.
NAME_FORMS = r"(\w+)\s*$", r"^[^(]*\(\s*\*\s*(\w+)\s*\)", r"(\w+)\s*\("


def declaration_at(code: str, start: int) -> str:
    """Up to its semicolon, without what is in braces."""
    depth, kept = 0, ""
    for letter in code[start:]:
        if letter == ";" and depth == 0:
            break
        depth += (letter == "{") - (letter == "}")
        if depth == 0:
            kept += letter
    return kept


def typedefs(source: str) -> Iterator[tuple[str, str | None]]:
    """Each name, and its tag if this only declares a struct that is defined elsewhere."""
    code = COMMENT_OR_LITERAL.sub(" ", source)
    for keyword in re.finditer(r"\btypedef\b", code):
        text = declaration_at(code, keyword.end())
        if opaque := re.fullmatch(r"\s*struct\s+(\w+)\s+(\w+)\s*", text):
            yield opaque[2], opaque[1]
            continue
        text = re.sub(r"__attribute__\s*\(\(.*?\)\)+|\[.*?\]", "", text)
        name = next(filter(None, (re.search(form, text) for form in NAME_FORMS)))
        yield name[1], None


def repeated_types(root: Path, files: list[Path]) -> Iterator[str]:
    """Several headers may declare the same opaque struct."""
    places: dict[str, dict[object, Path]] = defaultdict(dict)
    for path in files:
        if path.suffix in C_SUFFIXES and path.parts[0] not in NOT_THE_PRODUCT:
            source = (root / path).read_text()
            for index, (name, tag) in enumerate(typedefs(source)):
                is_private = path.suffix not in (".h", ".cuh")
                places[name][tag if tag and not is_private else (path, index)] = path
    for name, paths in sorted(places.items()):
        if len(paths) > 1:
            yield f"the type {name} is defined in {' and '.join(map(str, paths.values()))}"


def crowded_folders(files: list[Path]) -> Iterator[str]:
    counts = Counter(path.parent for path in files if path.suffix in SOURCE_SUFFIXES)
    for folder, count in sorted(counts.items()):
        if count > MOST_LOOSE_FILES:
            yield f"{folder}/ has {count} loose source files; keep it to {MOST_LOOSE_FILES}"


def main() -> None:
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1]
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=root, text=True).split("\0")
    files = [Path(name) for name in names if (root / name).is_file()]
    faults = [*repeated_types(root, files), *crowded_folders(files)]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
