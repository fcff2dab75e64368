"""Ops in terms of others, where PyTorch's own way has shapes that depend on data, or hides a sum
over the samples."""

from typing import Any

import torch
from torch import Tensor


def nll_loss(
    logs: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """With any of its options. A reduction of 1 is the mean, and of 2 the sum."""
    dim = min(1, logs.ndim - 1)
    classes, logs = logs.shape[dim], -logs
    if weight is not None:
        logs = logs * weight.reshape(classes, *[1] * (logs.ndim - dim - 1))
    count: Any = logs.numel() // classes
    if target.is_floating_point():
        losses = (logs * (target * (1 - label_smoothing) + label_smoothing / classes)).sum(dim)
    else:
        is_counted = target != ignore_index
        ids = target * is_counted
        losses = logs.gather(dim, ids.unsqueeze(dim)).squeeze(dim)
        if label_smoothing:
            losses = losses * (1 - label_smoothing) + logs.sum(dim) * (label_smoothing / classes)
        losses = losses.masked_fill(~is_counted, 0)
        count = (is_counted if weight is None else weight[ids] * is_counted).sum()
    return losses if reduction == 0 else losses.sum() / (count if reduction == 1 else 1)


def cross_entropy(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return nll_loss(logits.log_softmax(min(1, logits.ndim - 1)), *args, **kwargs)


LOSSES = {"cross_entropy_loss": cross_entropy, "nll_loss_nd": nll_loss, "nll_loss": nll_loss}


def batch_norm(input: Tensor, **given: Any) -> tuple[Tensor, ...]:
    """Over the whole micro-batch, as on one device. It also gives the running statistics."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    along, others = (-1,) + (1,) * (x.ndim - 2), [0, *range(2, x.ndim)]
    mean, variance = kept = given["running_mean"], given["running_var"]
    updates = []
    if given["training"]:
        mean = x.sum(others) / (count := x.numel() // x.shape[1])
        variance = ((x - mean.reshape(along)) ** 2).sum(others) / count
        for old, new in zip(kept, (mean, variance * (count / (count - 1))), strict=True):
            updates += [] if old is None else [old + (new.detach() - old) * given["momentum"]]
    scale = (variance + given["eps"]).rsqrt()
    scale = scale if given["weight"] is None else scale * given["weight"]
    y = (x - mean.reshape(along)) * scale.reshape(along)
    y = y if given["bias"] is None else y + given["bias"].reshape(along)
    return y.to(input.dtype), *updates
