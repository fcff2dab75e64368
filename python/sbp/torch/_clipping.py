"""Gives clip_grad_norm_() the norm of all stages of a pipeline, where a rank has only its own."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad

from ._run.parameters import Parameters, Planned
from ._run.ranks import BROADCAST, Ranks


def _norm(ranks: Ranks, known: dict[int, Planned], given: list[Any], order: float) -> Any:
    """Each element counts on one rank. Parameters of no pipeline are taken to be copies."""
    norms = [torch.zeros((), device=ranks.device)]
    for parameter in (parameter for parameter in given if parameter.grad is not None):
        gradient, counts = parameter.grad, dist.get_rank() == ranks.all[0]
        if planned := known.get(id(parameter)):
            gradient = gradient.redistribute(placements=parameter.placements).to_local()
            is_first = ranks.is_first(ranks.axes(planned.state, BROADCAST))
            counts = is_first and planned.stages[0] == ranks.stage
        elif isinstance(gradient, DTensor):
            gradient = gradient.full_tensor()
        if counts and gradient.numel():
            norms.append(torch.linalg.vector_norm(gradient, order))
    total = torch.linalg.vector_norm(torch.stack(norms).double(), order)
    if math.isinf(order):
        dist.all_reduce(total, dist.ReduceOp.MAX, ranks.world)
        return total
    dist.all_reduce(total.pow_(order), group=ranks.world)
    return total ** (1 / order)


@functools.cache
def watch_clipping(pipelines: Callable[[], Iterable[Parameters]]) -> None:
    """It wraps the function's two halves, since callers may have imported the whole already. Only
    the second sees the parameters that have no gradient on this stage."""
    measure, scale = clip_grad._get_total_norm, clip_grad._clip_grads_with_norm_

    def get_total_norm(tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Any:
        total = measure(tensors, norm_type, *args, **kwargs)
        if isinstance(total, DTensor) and total.device_mesh in [x.ranks.mesh for x in pipelines()]:
            total = total.full_tensor()
        total.order = float(norm_type)
        return total

    def clip_grads_with_norm(parameters: Any, max_norm: Any, total: Any, *args: Any) -> None:
        known = {key: x.planned[name] for x in pipelines() for key, name in x.names().items()}
        for own in pipelines():
            if not own.names().keys().isdisjoint(map(id, parameters)):
                total.fill_(_norm(own.ranks, known, parameters, total.order))
                break
        scale(parameters, max_norm, total, *args)

    clip_grad._get_total_norm = get_total_norm
    clip_grad._clip_grads_with_norm_ = clip_grads_with_norm
