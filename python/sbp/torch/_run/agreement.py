"""Checks that all ranks have one batch, and gives them one seed."""

import zlib

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ..._errors import InputError
from .._capture.export import Call
from .ranks import Ranks


def _state_of_generators(device: torch.device) -> int:
    with _disable_current_modes():
        states = [torch.get_rng_state()]
        states += [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state()]
        return zlib.crc32(bytes(torch.cat(states).tolist()))


def agree(call: Call, ranks: Ranks) -> tuple[int, bool]:
    """Also returns whether the ranks' generators are alike. Floats may differ by rounding."""
    seed = _state_of_generators(ranks.device)
    facts = torch.zeros(5, dtype=torch.float64, device=ranks.device)
    if is_fake(facts):
        return seed, True
    facts[0], facts[1] = seed, zlib.crc32(call.signature.encode())
    for x in (leaf.detach() for leaf in call.leaves if isinstance(leaf, torch.Tensor)):
        x = x.to(ranks.device).flatten()
        places = torch.arange(len(x), device=ranks.device)
        if x.is_floating_point():
            x = x.float().nan_to_num(0, 0, 0)
            facts[3] += (x * (places % 7 - 3)).sum(dtype=torch.float64)
            facts[4] += torch.linalg.vector_norm(x)
        else:
            facts[2] += (x * (places + 1)).sum() % 2**40
    most = torch.stack([facts, -facts])
    dist.all_reduce(most, dist.ReduceOp.MAX, ranks.world)
    highest, spread = most[0].tolist(), most.sum(0).tolist()
    if spread[1] or spread[2] or spread[3] > 0.02 * highest[4]:
        raise InputError(
            "the ranks have different inputs; give each the whole micro-batch, or make one of "
            "their parts with DTensor.from_local()"
        )
    return int(highest[0]), not spread[0]
