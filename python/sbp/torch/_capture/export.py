"""Runs torch.export on stand-ins for a module's tensors, so that any device and type will do."""

import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from ..._errors import InputError
from .attributes import PLAIN, Assignments, Target, python_generators
from .graph import user_line

ROOT = "root"  # what the model is called inside the module that is exported


@dataclass
class Call:
    """A call's arguments, flat. Its tensors count only by their shapes and types."""

    leaves: list[Any]
    spec: Any
    names: list[str]

    @staticmethod
    def of(args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        given = dict(sorted(kwargs.items()))
        leaves, spec = pytree.tree_flatten((tuple(args), given))
        names = []
        for name, value in [*((f"input{i}", x) for i, x in enumerate(args)), *given.items()]:
            count = len(pytree.tree_leaves(value))
            names += [name] if count == 1 else [f"{name}.{i}" for i in range(count)]
        for name, leaf in zip(names, leaves, strict=True):
            if not isinstance(leaf, (torch.Tensor, *PLAIN)):
                raise InputError(
                    f"the input {name} is a {type(leaf).__name__}; give tensors, numbers, text, "
                    "and lists or dicts of those. generate() and caches are not supported"
                )
        return Call(leaves, spec, names)

    def like(self, leaves: list[Any]) -> "Call":
        return Call(leaves, self.spec, self.names)

    @property
    def samples(self) -> int:
        """The first dimension of the inputs, where most agree; or 0."""
        sizes = [len(x) for x in self.leaves if isinstance(x, torch.Tensor) and x.ndim]
        return max(sizes, key=lambda size: (size > 1, sizes.count(size)), default=0)

    def cast(self, source: Any, target: Any) -> "Call":
        """With the weights. A number for each sample, such as a time, keeps its precision."""
        is_cast = [
            isinstance(x, torch.Tensor) and x.dtype == source and x.ndim > 1 for x in self.leaves
        ]
        pairs = zip(self.leaves, is_cast, strict=True)
        return self.like([x.to(target) if own else x for x, own in pairs])

    def doubled(self) -> "Call":
        """With twice the samples, and no values."""
        leaves = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return self.like([torch.cat([x, x]) if self.has_batch(x) else x for x in leaves])

    def has_batch(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.ndim > 0 and len(leaf) == self.samples

    @property
    def signature(self) -> str:
        kinds = [(*x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return repr(list(zip(self.names, kinds, strict=True)))


@dataclass
class Whole:
    """A call that stays one node: of an autograd.Function, or of a module of experts."""

    callee: Any
    leaves: list[Any]  # None in the place of each tensor
    is_tensor: list[bool]
    spec: Any

    def arguments(self, tensors: Sequence[Any]) -> Any:
        rest = iter(tensors)
        pairs = zip(self.leaves, self.is_tensor, strict=True)
        return pytree.tree_unflatten([next(rest) if own else x for x, own in pairs], self.spec)


_wholes: list[Whole] = []
_apply = torch.autograd.Function.__dict__["apply"]


@torch.library.custom_op("sbp::whole", mutates_args=())  # type: ignore[untyped-decorator, unused-ignore]
def _whole(tensors: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    raise NotImplementedError("it is only traced")


def _whole_results(tensors: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    whole = _wholes[index]
    if isinstance(whole.callee, torch.nn.Module):
        return [torch.empty_like(tensors[0])]
    results = _apply.__get__(None, whole.callee)(*whole.arguments(tensors))
    return [torch.empty_like(x) for x in (results if isinstance(results, tuple) else [results])]


_whole.register_fake(_whole_results)


def _keep_whole(callee: Any, *args: Any) -> Any:
    leaves, spec = pytree.tree_flatten(args)
    is_tensor = [isinstance(leaf, torch.Tensor) for leaf in leaves]
    others = [None if own else leaf for leaf, own in zip(leaves, is_tensor, strict=True)]
    _wholes.append(Whole(callee, others, is_tensor, spec))
    results = _whole([x for x in leaves if isinstance(x, torch.Tensor)], len(_wholes) - 1)
    return results[0] if len(results) == 1 else tuple(results)


def _as_function(function: Any, *args: Any) -> Any:
    """Tracing would go through its forward, and lose its backward."""
    if function is CheckpointFunction:
        return args[0](*args[2:])
    if function.__module__.startswith("torch."):
        return _apply.__get__(None, function)(*args)
    return _keep_whole(function, *args)


def _as_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> Any:
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    names += [f"{name}_bias" for name in names if module.has_bias]
    weights = [getattr(module, name) for name in names]
    return _keep_whole(module, hidden_states, top_k_index, top_k_weights, *weights)


def _is_experts(module: torch.nn.Module) -> bool:
    """As transformers declares them."""
    marks = "has_gate", "has_bias", "is_transposed", "_apply_gate"
    has_norm = getattr(module, "has_post_expert_norm", False)
    return all(hasattr(type(module), m) or m in vars(module) for m in marks) and not has_norm


@contextmanager
def _changed(table: dict[Any, Any], changes: dict[str, Any], without: Any = ()) -> Iterator[None]:
    before = {key: table[key] for key in (*changes, *without) if key in table}
    for key in without:
        del table[key]
    table.update(changes)
    try:
        yield
    finally:
        for key in changes.keys() - before.keys():
            del table[key]
        table.update(before)


def _stand_in(stack: ExitStack, model: torch.nn.Module, mode: Any, dtypes: dict[int, Any]) -> None:
    """The plan says what is recomputed, and there is no cache."""
    made: dict[int, torch.Tensor] = {}

    def fake(tensor: torch.Tensor, is_parameter: bool = False) -> torch.Tensor:
        if id(tensor) not in made:
            with mode:
                own = torch.empty(tensor.shape, dtype=dtypes.get(id(tensor), tensor.dtype))
                made[id(tensor)] = (
                    torch.nn.Parameter(own, tensor.requires_grad) if is_parameter else own
                )
        return made[id(tensor)]

    for module in model.modules():
        loose = {k: v for k, v in vars(module).items() if isinstance(v, torch.Tensor)}
        buffers = {k: fake(v) for k, v in (module._buffers | loose).items() if v is not None}
        weights = {k: fake(v, True) for k, v in module._parameters.items() if v is not None}
        changes: dict[str, Any] = {}
        if vars(module).get("gradient_checkpointing"):
            changes["gradient_checkpointing"] = False
        if _is_experts(module):
            changes["forward"] = functools.partial(_as_experts, module)
        stack.callback(vars(module).update, vars(module).copy())  # export leaves copies of lists
        stack.enter_context(_changed(vars(module), changes, loose))
        stack.enter_context(_changed(module._buffers, buffers))
        stack.enter_context(_changed(module._parameters, weights))
        settings = getattr(vars(module).get("config"), "__dict__", {})
        if settings.get("use_cache"):
            stack.enter_context(_changed(settings, {"use_cache": False}))


class _Followed(TorchFunctionMode):
    """What export would miss, or could not do on the host, where the stand-ins are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {k: "cpu" if k == "device" and v else v for k, v in (kwargs or {}).items()}
        if func is torch.Tensor.register_hook:
            where = user_line("".join(traceback.format_stack()))
            raise InputError(f"{where}: a hook would not run; write a torch.autograd.Function")
        if func == torch.Tensor.data.__get__:
            return args[0].detach()
        if func == torch.Tensor.data.__set__:
            return args[0].detach().copy_(args[1].detach())
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to:
            args = ["cpu" if isinstance(x, str | torch.device) else x for x in args]
        return func(*args, **kwargs)


@dataclass
class Exported:
    program: Any
    returned: Call  # the result and the assigned values, with the class for each tensor
    assigned: list[Target]
    draws_in_python: bool
    wholes: list[Whole]


class _Root(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.add_module(ROOT, model)
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(tensors)


def _run(model: Any, forward: Any, call: Call, found: list[Exported], tensors: Any) -> Any:
    rest = iter(tensors)
    leaves = [next(rest) if isinstance(x, torch.Tensor) else x for x in call.leaves]
    args, kwargs = pytree.tree_unflatten(leaves, call.spec)
    kwargs |= {"use_cache": False} if kwargs.get("use_cache") else {}
    assignments, generators = Assignments(model), python_generators()
    try:
        with _Followed():
            result = forward(*args, **kwargs)
    finally:
        assigned = assignments.take_back()
    for leaf in pytree.tree_leaves(result):
        if not isinstance(leaf, (torch.Tensor, *PLAIN)):
            raise InputError(
                f"the model returns a {type(leaf).__name__}; return tensors, in tuples, dicts or "
                "dataclasses that torch.export knows. Caches are not supported"
            )
    leaves, spec = pytree.tree_flatten((result, list(assigned.values())))
    loss = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
    names = ["loss" if leaf is loss else "" for leaf in leaves]
    returned = Call([torch.Tensor if torch.is_tensor(x) else x for x in leaves], spec, names)
    draws = generators[0] != (now := python_generators())[0] or generators[1] not in (None, now[1])
    found.append(Exported(None, returned, list(assigned), draws, list(_wholes)))
    return tuple(filter(torch.is_tensor, leaves))


def export(
    model: torch.nn.Module, forward: Callable[..., Any], call: Call, dtypes: dict[int, Any]
) -> Exported:
    """`dtypes` has the types in which parameters are to be used, by their ids."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with mode:
        given = [x for x in call.leaves if isinstance(x, torch.Tensor)]
        tensors = tuple(torch.empty(x.shape, dtype=x.dtype) for x in given)
    found: list[Exported] = []
    root = _Root(model, functools.partial(_run, model, forward, call, found))
    _wholes.clear()
    with ExitStack() as stack:
        _stand_in(stack, model, mode, dtypes)
        stack.callback(setattr, torch.autograd.Function, "apply", _apply)
        setattr(torch.autograd.Function, "apply", classmethod(_as_function))  # noqa: B010
        try:
            program = torch.export.export(root, tensors, strict=False)
        except InputError:
            raise
        except Exception as failure:
            raise InputError(_explain(failure)) from failure
    return replace(found[0], program=program)


def _explain(failure: Exception) -> str:
    where = user_line("".join(traceback.format_tb(failure.__traceback__)))
    first = (str(failure).strip().splitlines() or [""])[0]
    if "DataDependent" in type(failure).__name__ or "data-dependent" in first:
        return (
            f"{where}: this depends on the values in a tensor, so torch.export cannot trace it; "
            "use torch.where or a mask in place of the branch or the size"
        )
    return f"{where}: torch.export fails here, with {type(failure).__name__}: {first}"
