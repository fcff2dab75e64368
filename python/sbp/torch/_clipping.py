"""Gives PyTorch's clipping the norm of all stages of a pipeline, where a rank has only its own."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad

from ._run.parameters import Parameters, Planned
from ._run.ranks import BROADCAST, Ranks, placements_of


def _by_gradient(pipelines: list[Parameters]) -> dict[int, Planned]:
    pairs = ((own.get(name).grad, x) for own in pipelines for name, x in own.planned.items())
    return {id(gradient): planned for gradient, planned in pairs if gradient is not None}


def _norm(ranks: Ranks, known: dict[int, Planned], gradients: list[Any], order: float) -> Any:
    """Each element counts on one rank. Gradients of no pipeline are taken to be copies."""
    norms = [torch.zeros((), device=ranks.device)]
    for gradient in gradients:
        counts = dist.get_rank() == ranks.all[0]
        if planned := known.get(id(gradient)):
            gradient = gradient.redistribute(placements=placements_of(planned.state)).to_local()
            is_first = ranks.is_first(ranks.axes(planned.state, BROADCAST))
            counts = is_first and planned.stages[0] == ranks.stage
        elif isinstance(gradient, DTensor):
            gradient = gradient.full_tensor()
        if counts and gradient.numel():
            norms.append(torch.linalg.vector_norm(gradient, order))
    total = torch.linalg.vector_norm(torch.stack(norms).double(), order)
    if math.isinf(order):
        dist.all_reduce(total, dist.ReduceOp.MAX, ranks.world)
        return total.float()
    dist.all_reduce(total.pow_(order), group=ranks.world)
    return (total ** (1 / order)).float()


@functools.cache
def watch_clipping(pipelines: Callable[[], list[Parameters]]) -> None:
    """Of clip_grad_norm_() it wraps the two halves, since callers may have imported the whole
    already. Only the second sees the parameters that have no gradient on this stage."""
    measure, scale = clip_grad._get_total_norm, clip_grad._clip_grads_with_norm_

    def first_half(tensors: Any, order: Any, *args: Any) -> Any:
        total = measure(tensors, order, *args)
        if not _by_gradient(pipelines()).keys().isdisjoint(map(id, tensors)):
            total = total.full_tensor()
        total.order = float(order)
        return total

    def second_half(parameters: Any, max_norm: Any, total: Any, *args: Any) -> None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        for own in pipelines():
            if not own.names().keys().isdisjoint(map(id, parameters)):
                total.fill_(_norm(own.ranks, _by_gradient(pipelines()), gradients, total.order))
                break
        scale(parameters, max_norm, total, *args)

    def get_total_norm(tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        for own in pipelines():
            if not _by_gradient([own]).keys().isdisjoint(map(id, tensors)):
                return _norm(own.ranks, _by_gradient(pipelines()), tensors, float(norm_type))
        return measure(tensors, norm_type, *args, **kwargs)

    clip_grad._get_total_norm, clip_grad._clip_grads_with_norm_ = first_half, second_half
    torch.nn.utils.get_total_norm = get_total_norm
