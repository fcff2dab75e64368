"""What a kernel is told of its call."""

from dataclasses import dataclass
from typing import Any

from .._capture.graph import Node
from .._capture.prelude import Prelude, Region


@dataclass
class Site:
    node: Node
    regions: list[Region]  # of its inputs, and then its outputs
    prelude: Prelude
    masks: dict[Any, Any]  # what kernels have made of the prelude in this micro-batch
    routing: Any  # if it works on routed rows
    backend: Any  # of torch.compile, or None

    @property
    def output(self) -> Region:
        return self.regions[-1]
