"""For tests that run on each of 4 ranks: a sharded model against the same model on one rank."""

import copy
import os
import unittest
import warnings

import sbp
import sbp.torch
import torch
from torch.distributed.tensor import DTensor

SEEDS = max(1, int(os.environ.get("SBP_TEST_SEEDS", "20")) // 4)  # a plan takes a second or two
STRIDE = int(os.environ.get("SBP_TEST_STRIDE", "1"))
AUTO = {"mesh": "2x2"}


def drawn(first=0, count=SEEDS):
    seeds = range(first, first + count)
    return [{"mesh": "2x2" if s % 4 != 3 else "4", "strategy": "random", "seed": s} for s in seeds]


def plan_of(model, inputs, parallel=AUTO, **settings):
    cluster = {"device": "cpu", "nodes": 1, "devices_per_node": 4}
    return sbp.plan(model, {"cluster": cluster, "parallel": parallel} | settings, inputs=inputs)


def shard(model, plan):
    return sbp.torch.apply(plan, copy.deepcopy(model))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def close(actual, expected, name, share=2e-5):
    scale = max(float(expected.detach().abs().max()), 1e-2)
    actual, expected = whole(actual).detach(), expected.detach()
    torch.testing.assert_close(actual, expected, rtol=0, atol=share * scale, msg=lambda m: name + m)


def loss_of(model, inputs):
    """The model's own, or else one of its first output."""
    torch.manual_seed(3)
    outputs = model(**inputs)
    first = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
    return whole(first).cos().mean() if first.ndim else first


class OnRanks(unittest.TestCase):
    def setUp(self):
        warnings.simplefilter("ignore", sbp.PlanWarning)

    def check_gradients(self, sharded, model, share=2e-5):
        """Each on the stages that have it, and on some stage."""
        seen = torch.zeros(len(expected := dict(model.named_parameters())))
        self.assertEqual(list(dict(sharded.named_parameters())), list(expected))
        for index, (name, parameter) in enumerate(sharded.named_parameters()):
            if parameter.grad is not None:
                self.assertIsNotNone(expected[name].grad, name)
                close(parameter.grad, expected[name].grad, name, share)
            seen[index] = parameter.grad is not None or expected[name].grad is None
        torch.distributed.all_reduce(seen)
        self.assertEqual([name for name, own in zip(expected, seen, strict=True) if not own], [])

    def check(self, model, inputs, parallels, loss_of=loss_of, **settings):
        reference = copy.deepcopy(model)
        expected = loss_of(reference, inputs)
        expected.backward()
        rank, plans = torch.distributed.get_rank(), [None] * 4
        own = [plan_of(model, inputs, parallel, **settings) for parallel in parallels[rank::4]]
        torch.distributed.all_gather_object(plans, own)
        for index, parallel in enumerate(parallels):
            with self.subTest(type(model).__name__, **parallel):
                sharded = shard(model, plans[index % 4][index // 4])
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "this call has other ops")
                    loss = loss_of(sharded, inputs)
                loss.backward()
                self.assertIs(type(loss), torch.Tensor)
                close(loss, expected, "loss")
                self.check_gradients(sharded, reference)
                for name, buffer in reference.named_buffers():
                    close(sharded.get_buffer(name).float(), buffer.float(), name)
