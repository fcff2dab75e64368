"""Runs a training job at full size without its memory, and counts what it would hold and send.

Weights and all that comes from them are PyTorch's fake tensors. Ids, masks and counts stay real, so
that a framework takes the branches that it takes on GPUs. Routers spread the tokens evenly.

It writes counted-RANK.json, of the last step. With SBP_SHOW_PEAK set, it prints what the peak held.
"""

import collections
import contextlib
import json
import math
import os
import types
import weakref

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MOST_REAL = {True: 256, False: 1 << 16}  # elements of a tensor that is made empty, or filled
# What each device sends in a ring, in multiples of (n - 1) / n of the larger buffer.
TRAFFIC = {"allgather": 1, "all_gather": 1, "reduce_scatter": 1, "alltoall": 1, "all_to_all": 1}
TRAFFIC |= {"allreduce": 2, "all_reduce": 2}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def without_gradient(parameter):
    return parameter if isinstance(parameter, FakeTensor) else parameter.detach()


def group_size(args):
    for arg in reversed(args):
        if isinstance(arg, torch.ScriptObject) and "ProcessGroup" in str(arg._type()):
            return dist.ProcessGroup.unbox(arg).size()
        if isinstance(arg, dist.ProcessGroup):
            return arg.size()
    return dist.distributed_c10d._resolve_process_group(args[-1]).size()


class Pausable(TorchDispatchMode):
    is_paused = False

    def unseen(self, function):
        def call(*args, **kwargs):
            before, self.is_paused = self.is_paused, True
            try:
                return function(*args, **kwargs)
            finally:
                self.is_paused = before

        return call


class Hollow(Pausable):
    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.sizes, self.makers = {}, {}
        self.live = 0
        self.begin_step()

    def begin_step(self):
        self.peak, self.at_peak, self.sent, self.kernels = self.live, {}, 0, 0

    def hold(self, storage, maker):
        key = storage._cdata
        if key not in self.sizes:
            weakref.finalize(storage, self.drop, key)
            self.makers[key] = maker
        self.live += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        if self.live > self.peak:
            self.peak = self.live
            if "SBP_SHOW_PEAK" in os.environ:
                self.at_peak = dict(self.sizes), dict(self.makers), maker

    def drop(self, key):
        self.live -= self.sizes.pop(key)
        del self.makers[key]

    def makes_fake(self, name, args, kwargs):
        if str(kwargs.get("device")) == "meta":
            return False
        given = tensors_in(args)
        if any(t.is_meta for t in given) and "device" not in kwargs:
            return False
        dtype = kwargs.get("dtype") or (given[0].dtype if given else torch.get_default_dtype())
        if name.endswith("_like"):
            size = given[0].shape
        elif name.removeprefix("new_") in (
            "empty",
            "empty_strided",
            "zeros",
            "ones",
            "full",
            "randn",
        ):
            size = args[len(given)]
        else:
            return False
        return dtype.is_floating_point and math.prod(size) > MOST_REAL["empty" in name]

    def run(self, func, name, args, kwargs):
        is_fake = any(isinstance(t, FakeTensor) for t in tensors_in((args, kwargs)))
        if name == "wait_tensor":
            return args[0]
        if name.endswith("_like") and not (kwargs.get("dtype") or args[0].dtype).is_floating_point:
            return torch.full(
                args[0].shape, name == "ones_like", dtype=kwargs.get("dtype") or args[0].dtype
            )
        if not is_fake and not self.makes_fake(name, args, kwargs):
            return func(*args, **kwargs)
        if name == "_local_scalar_dense":
            return 1.0 if args[0].is_floating_point() else False
        if name == "topk":
            values = self.run(torch.ops.aten.clone.default, "clone", (args[0][..., : args[1]],), {})
            return values, torch.arange(values.numel()).view(values.shape) % args[0].shape[-1]
        if not func._schema.is_mutable:  # the fake mode cannot copy a gradient of another type
            args = tree_map_only(torch.nn.Parameter, without_gradient, args)
        with self.fake:
            out = func(*args, **kwargs)
        if func._schema.is_mutable:  # a real tensor stays itself
            real = {
                id(self.fake.from_tensor(t)): t
                for t in tensors_in(args[:1])
                if not t.is_meta and not isinstance(t, FakeTensor)
            }
            return tree_map_only(FakeTensor, lambda t: real.get(id(t), t), out)
        return out

    def __torch_dispatch__(self, func, kinds, args=(), kwargs=None):
        if not {torch.Tensor, torch.nn.Parameter, FakeTensor}.issuperset(kinds):
            return NotImplemented
        name = func._overloadpacket.__name__
        if func.namespace in ("prim", "profiler") or self.is_paused:
            return func(*args, **kwargs or {})
        out = self.run(func, name, args, kwargs or {})
        for tensor in tensors_in(out):
            if isinstance(tensor, FakeTensor) and tensor.device.type != "meta":
                self.hold(tensor.untyped_storage(), f"{name} {tensor.dtype} {list(tensor.shape)}")
        rounds = [n for word, n in TRAFFIC.items() if word in name and "c10d" in func.namespace]
        if rounds:
            devices = group_size(args)
            larger = max(
                sum(t.nbytes for t in tensors_in(part)) for part in (*args[:2], tensors_in(out)[:1])
            )
            self.sent += rounds[0] * larger * (devices - 1) // devices
        self.kernels += not func.is_view and "empty" not in name and name != "detach"
        return out

    def report(self):
        if self.at_peak:
            sizes, makers, last = self.at_peak
            total = collections.Counter()
            for key, size in sizes.items():
                total[makers[key], size] += size
            print(f"At the peak, in {last}:")
            for (maker, size), held in total.most_common(20):
                print(f"{held / 2**20:10.1f} MiB  {held // max(size, 1):4} x {maker}")
        with open(f"counted-{os.environ['RANK']}.json", "w") as file:
            json.dump({"peak": self.peak, "sent": self.sent, "kernels": self.kernels}, file)


@torch.library.custom_op("hollow::attention", mutates_args=())
def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Holds what the fused kernels of GPUs hold: its operands, and a number for each query."""
    raise NotImplementedError


@attention.register_fake
def attention_results(q, k, v):
    batch, heads, length, _ = q.shape
    out = q.new_empty(batch, length, heads, v.shape[-1]).transpose(1, 2)
    return out, q.new_empty(batch, heads, length, dtype=torch.float32)


attention.register_autograd(
    lambda ctx, *_: tuple(torch.empty_like(t) for t in ctx.saved_tensors[:3]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)


class FusedNorm(torch.autograd.Function):
    """On a CPU, PyTorch's RMSNorm is several ops."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.contiguous() * gain

    @staticmethod
    def backward(ctx, gradient):
        _, gain, _ = ctx.saved_tensors
        return gradient * gain, torch.empty_like(gain)


@contextlib.contextmanager
def hollow_job():
    """One process stands for all, unless torchrun started it: a pipeline's stages must talk."""
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    else:
        world = int(os.environ["WORLD_SIZE"])
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    mode = Hollow()
    resize = torch.UntypedStorage.resize_

    def resize_and_count(storage, size):  # how FSDP2 frees gathered weights
        resize(storage, size)
        mode.hold(storage, "resize_")
        return storage

    torch.UntypedStorage.resize_ = resize_and_count
    # DTensor learns an op's shapes by running it at full size.
    for name in ("_propagate_tensor_meta_non_cached", "propagate_op_sharding_non_cached"):
        setattr(ShardingPropagator, name, mode.unseen(getattr(ShardingPropagator, name)))
    # Module.to() swaps tensors, and would refuse those that the fake mode remembers.
    torch.utils.weakref = types.SimpleNamespace(getweakrefs=lambda _: [])
    FakeTensor.data_ptr = lambda t: t.untyped_storage()._cdata + t.storage_offset()  # as a key
    functional = torch.nn.functional
    functional.rms_norm = lambda x, shape, weight, eps: FusedNorm.apply(x, weight)
    functional.scaled_dot_product_attention = lambda q, k, v, **_: attention(q, k, v)[0]
    functional.dropout = lambda x, p=0.5, training=True, inplace=False: (
        torch.native_dropout(x, p, True)[0] if training and p else x  # a byte a draw, as on GPUs
    )
    with mode:
        yield mode
    mode.report()
