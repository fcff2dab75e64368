"""Runs one rank of a full-size step on fake tensors, and prints what it took beside the plan.

usage: on_fake_ranks.py JSON ...    each with the keys `layers`, `samples` and `settings`
"""

import json
import sys
import warnings
import weakref
from collections import Counter
from pathlib import Path

import sbp
import sbp.torch
import torch
import transformers
import zoo
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).parents[1] / "jobs"))
from hollow import Pausable, group_size

NAMES = {
    "_allgather_base_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "allreduce_": "all_reduce",
    "alltoall_base_": "all_to_all",
}


class Watcher(Pausable):
    def __init__(self):
        super().__init__()
        self.live, self.total, self.peak = {}, 0, 0
        self.calls, self.sent = Counter(), Counter()

    def forget(self, key):
        self.total -= self.live.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result) if not self.is_paused else ():
            if isinstance(x, FakeTensor) and (key := x.untyped_storage()._cdata) not in self.live:
                self.live[key] = x.untyped_storage().nbytes()
                self.total += self.live[key]
                weakref.finalize(x.untyped_storage(), self.forget, key)
        self.peak = max(self.peak, self.total)
        if func.namespace == "c10d":
            most = max(x.nbytes for x in tree_leaves(args) if isinstance(x, torch.Tensor))
            ranks = group_size(args)
            name = NAMES.get(func._opname, func._opname)
            self.calls[name] += 1
            self.sent[name] += most * (ranks - 1) // ranks * (2 if name == "all_reduce" else 1)
        return result


def planned_traffic(plan):
    calls, sent = Counter(), Counter()
    for reshard in plan.data["reshards"]:
        for step in reshard["steps"]:
            if step["collective"] not in ("slice", "zero_fill"):
                name = step["collective"].replace("exchange", "all_to_all")
                calls[name] += reshard["count"]
                sent[name] += reshard["count"] * step["bytes"]
    return calls, sent


def run(layers, samples, settings):
    config = transformers.LlamaConfig(**zoo.LLAMA_8B, num_hidden_layers=layers)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).train()
        ids = torch.zeros(samples, 8192, dtype=torch.int64)
    usual = {"cluster": {"device": "h100", "nodes": 1}, "train.precision": "bf16"}
    plan = sbp.plan(model, usual | settings, inputs={"input_ids": ids, "labels": ids})
    watcher = Watcher()
    # DTensor learns an op's shapes by running it on whole fake tensors.
    learn = ShardingPropagator._propagate_tensor_meta_non_cached
    ShardingPropagator._propagate_tensor_meta_non_cached = watcher.unseen(learn)
    mesh = torch.distributed.init_device_mesh("cpu", plan.mesh)
    with FakeTensorMode(allow_non_fake_inputs=True), watcher:
        sbp.torch.apply(plan, model, mesh)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        ids = torch.zeros(samples, 8192, dtype=torch.int64)
        for _ in range(2):  # the second has the optimizer's state
            watcher.peak, watcher.calls, watcher.sent = 0, Counter(), Counter()
            for _ in range(plan.accumulation):
                model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return {
        "scheme": plan.data["scheme"]["text"],
        "accumulation": plan.accumulation,
        "peak": [watcher.peak, plan.peak_bytes],
        "calls": [watcher.calls, planned_traffic(plan)[0]],
        "sent": [watcher.sent, planned_traffic(plan)[1]],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    for case in sys.argv[1:]:
        print(json.dumps(run(**json.loads(case))), flush=True)
