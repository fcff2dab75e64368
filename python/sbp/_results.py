"""The shapes of results. They are what the command prints with --json, and may have more keys."""

from typing import Literal, TypedDict


class Parameter(TypedDict):
    shape: list[int]
    layout: str
    stage: int


class _Layouts(TypedDict):
    inputs: list[str]
    outputs: list[str]


class Signature(_Layouts, total=False):
    reason: str  # of one that is rejected


class Signatures(TypedDict):
    signatures: list[Signature]
    rejected: list[Signature]


class Step(TypedDict):
    collective: str
    axes: list[int]
    layout: str
    bytes: int
    seconds: float


class Route(TypedDict):
    steps: list[Step]
    seconds: float
    peak_bytes: int
    buffer_bytes: int
    shards: dict[Literal["from", "to"], list[list[list[int]] | None]]


class Finding(TypedDict):
    op: str | None
    framework: str | None
    count: int
    line: int | None
    verdict: Literal["false_alarm", "hidden_reshard", "failure", "unknown"]
    cause: str
    fixes: list[str]
    invalid_candidates: list[Signature]
    missing_candidates: list[Signature]
