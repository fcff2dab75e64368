"""Provokes a failure, and pastes each of sbp's fixes into the program, as a user would.

A case is a few statements, of which the last fails. Its variables have the names that fixes use.
The logs are saved if SBP_TEST_LOGS names a folder.
"""

import ast
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    statements: list[str]
    cause: str  # a pattern
    expected: str = "data(8, 8)"  # the last statement's value, from whole tensors


def save(name, log):
    if "SBP_TEST_LOGS" in os.environ:
        Path(os.environ["SBP_TEST_LOGS"], f"{name}.log").write_text(log)


def findings_of(log, *flags):
    done = subprocess.run(
        ["sbp", "diagnose", "-", "--json", *flags], input=log, text=True, capture_output=True
    )
    findings = json.loads(done.stdout)["findings"]
    assert done.returncode == (1 if findings else 0), done.stderr
    return findings


def _names(code, context):
    nodes = ast.walk(ast.parse(code))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def paste(statements, text, code):
    """A fix goes instead of the failing statement if it says so. Else it replaces what it defines
    anew, follows what it changes, or comes just before the failing statement."""
    *setup, failing = statements
    if "instead" in text and _names(code, ast.Store) & {"x", "out"}:
        return [*setup, code]
    for index in reversed(range(len(setup))):
        shared = _names(setup[index], ast.Store) & _names(code, ast.Store)
        if shared:
            kept = index + bool(shared & _names(code, ast.Load))
            return [*setup[:kept], code, *setup[index + 1 :], failing]
    return [*setup, code, failing]


def fixed_programs(case, finding):
    assert finding["fixes"], finding
    return [
        paste(case.statements, fix.removesuffix(details["code"]), details["code"])
        for fix, details in zip(finding["fixes"], finding["fix_details"], strict=True)
    ]


def run(statements, names):
    """The value that the last statement assigns."""
    names = dict(names)
    for statement in statements:
        exec(statement, names)
    (result,) = ast.parse(statements[-1]).body[-1].targets
    return names[result.id]


def without_padding(array, shape):
    return array[tuple(slice(extent) for extent in shape)]
