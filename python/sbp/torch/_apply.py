"""Shards a model by a plan, and gives it the forward pass that runs the plan."""

import copy
import functools
import inspect
import math
import os
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _disable_current_modes

from .._errors import InputError, PlanWarning
from .._plans import SavedPlan, load
from ._capture.export import Call
from ._clipping import watch_clipping
from ._planning import PRECISIONS, own_type
from ._run.executor import Executor
from ._run.fill import fill
from ._run.parameters import Parameters, match
from ._run.ranks import Ranks
from ._saving import Saving
from ._trainer import UnderTrainer, watch_trainers

Model = TypeVar("Model", bound=torch.nn.Module)
_applied: "weakref.WeakKeyDictionary[Any, weakref.ref[UnderTrainer]]" = weakref.WeakKeyDictionary()
_ranks: dict[Any, Ranks] = {}  # since groups are slow to make, and are never freed


def _start_ranks(plan: SavedPlan, model: torch.nn.Module) -> tuple[torch.Tensor, str]:
    count = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "0"))
    if count != (devices := plan.stages * math.prod(plan.mesh)):
        stages = f"{plan.stages} stages of " if plan.stages > 1 else ""
        raise InputError(
            f"the plan's {stages}mesh {plan.mesh} needs {devices} ranks, and there are "
            f"{count or 'none'}; start them with torchrun --nproc-per-node {devices}"
        )
    kind = next(model.parameters()).device.type
    if kind == "meta":
        kind = "cuda" if _is_for_gpus(plan) else "cpu"
    if kind != "cpu" and "LOCAL_RANK" in os.environ:
        module = torch.get_device_module(kind)
        module.set_device(int(os.environ["LOCAL_RANK"]) % module.device_count())
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(kind))
    return torch.arange(devices), kind


def _find_ranks(plan: SavedPlan, model: torch.nn.Module, mesh: DeviceMesh | None) -> Ranks:
    shape = (plan.stages, *plan.mesh)
    wanted = shape if plan.stages > 1 else plan.mesh
    if mesh is not None and tuple(mesh.shape) != wanted:
        raise InputError(f"the plan's mesh is {wanted}, and this is {tuple(mesh.shape)}")
    ranks, kind = (mesh.mesh, mesh.device_type) if mesh else _start_ranks(plan, model)
    own = mesh if plan.stages == 1 else None
    key = tuple(ranks.flatten().tolist()), shape, kind, dist.group.WORLD, id(own)
    if key not in _ranks:
        _ranks[key] = Ranks(ranks.reshape(shape), kind, own)
    return _ranks[key]


def _target_of(plan: SavedPlan) -> str:
    return str(plan.data.get("software", {}).get("target", "sbp"))


def _is_for_gpus(plan: SavedPlan) -> bool:
    return bool(plan.data.get("cluster", {}).get("device") != "cpu" and torch.cuda.is_available())


def _departures(plan: SavedPlan, parameters: Parameters) -> Iterator[str]:
    if _target_of(plan) != "torch":
        yield (
            f"the plan's time, memory and precision are those of target {_target_of(plan)}; for "
            "them to hold here, plan with sbp.plan(model, settings, inputs=...)"
        )
    if _is_for_gpus(plan) and parameters.ranks.device.type == "cpu":
        yield "the plan is for GPUs, and runs on CPUs; move the model, or give a mesh of GPUs"
    frozen = {name: own for name, own in parameters.planned.items() if own.is_frozen}
    for name in [name for name in frozen if parameters.get(name).requires_grad][:1]:
        yield f"the plan freezes weights such as {name}, which required a gradient"
    for name in [n for n, own in frozen.items() if parameters.get(n).dtype != own.dtype][:1]:
        yield (
            f"frozen weights such as {name} keep their type beside a copy in {frozen[name].dtype}, "
            "which the plan does not count; load the model in that type"
        )


def _find(model: Any) -> UnderTrainer | None:
    model = getattr(model, "_orig_mod", model)  # that torch.compile has wrapped
    return _applied[model]() if model in _applied else None


def _sharded() -> list[UnderTrainer]:
    return list(filter(None, map(_find, list(_applied))))


def _pipelines() -> list[Parameters]:
    return [own.executor.parameters for own in _sharded() if own.ranks.stages > 1]


@functools.cache
def _watch_optimizers() -> None:
    def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if all(x.grad is None and hasattr(x, "is_replaced_by_shards") for x in given):
            raise InputError("the optimizer has the old parameters; make it after sbp.torch.apply")
        for own in _sharded():
            own.saving.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)


def _before_loading(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if own := _find(model):
        own.saving.shard_given(state, prefix)


def _before_a_part(module: Any, _: Any) -> None:
    """While the model is traced, it has stand-ins."""
    if any(isinstance(parameter, DTensor) for parameter in module._parameters.values()):
        raise InputError(
            f"this {type(module).__name__} is a part of a sharded model, of which only the whole "
            "can be called; put your code in a module around the model, and plan that"
        )


def _copy(model: Any, executor: Executor, memo: dict[int, Any]) -> Any:
    """On the same ranks, with parameters of its own."""
    twin = memo[id(model)] = object.__new__(type(model))
    memo.update({id(mesh): mesh for mesh in executor.ranks.meshes})
    saves = [vars(own).get("save_pretrained") for own in model.modules()]
    memo.update(dict.fromkeys(map(id, filter(None, saves))))  # they are made anew
    added = "forward", "__deepcopy__"
    vars(twin).update(copy.deepcopy({k: v for k, v in vars(model).items() if k not in added}, memo))
    twin.forward = copy.deepcopy(executor.programs.forward, memo)
    parameters = Parameters(twin, executor.parameters.planned, executor.ranks)
    _install(twin, Executor(executor.programs.data, twin, parameters, executor.types))
    return twin


def _backend_of(watcher: Any) -> Any:
    """Of the torch.compile around a call, or None. It compiles the fused ops. Inductor's modes are
    left out, since CUDA graphs would overwrite what backward still needs."""
    if not watcher:
        return None
    backend = torch._dynamo.eval_frame.innermost_backend(watcher)
    return getattr(backend, "compiler_fn", "inductor")


def _install(model: Any, executor: Executor) -> None:
    trainer = UnderTrainer(executor, Saving(model, executor))
    arguments = inspect.signature(model.forward).parameters.values()
    positions = [own.name for own in arguments if own.kind is own.POSITIONAL_OR_KEYWORD]

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def run(watcher: Any, args: Any, kwargs: Any) -> Any:
        named = dict(zip(positions, args, strict=False))  # as the plan's inputs are
        is_named = len(args) <= len(positions) and not named.keys() & kwargs.keys()
        call = Call.of((), named | kwargs) if is_named else Call.of(args, kwargs)
        return (trainer if trainer.is_active else executor).call(call, _backend_of(watcher))

    def forward(*args: Any, **kwargs: Any) -> Any:
        return run(torch._C._dynamo.eval_frame.get_eval_frame_callback(), args, kwargs)

    reason = "a sharded model compiles its kernels one by one; leave fullgraph off"
    untraced = torch.compiler.disable(forward, recursive=False, reason=reason)
    model.forward = functools.wraps(model.forward)(
        lambda *args, **kwargs: untraced(*args, **kwargs)
    )
    model.__deepcopy__ = functools.partial(_copy, model, executor)
    if executor.ranks.stages > 1:
        watch_clipping(_pipelines)
    _applied[model] = weakref.ref(trainer)
    watch_trainers(_find)
    _watch_optimizers()


def apply(
    plan: SavedPlan | str | os.PathLike[str], model: Model, mesh: DeviceMesh | None = None
) -> Model:
    """Shards `model` in place, and returns it. All ranks call this, before making an optimizer.

    Parameters become DTensors with rank 0's values, in fp32 and in the layouts of the optimizer's
    state. Those on the meta device are initialised. Call the model with the whole micro-batch on
    every rank, or with DTensors. Its loss is a plain tensor, the same on all.
    Without a `mesh`, one is made of all ranks, on the kind of device that the model is on.
    """
    if not isinstance(plan, SavedPlan):
        plan = load(plan)
    if plan.data.get("schedule") == "zero_bubble":
        raise InputError("apply has no zero-bubble schedule; plan with parallel.target=torch")
    is_own = _target_of(plan) == "torch"
    precision = PRECISIONS.get(plan.data["model"].get("precision")) if is_own else None
    planned = match(plan.data, model, precision)
    before = own_type(model)
    with _disable_current_modes():
        ranks = _find_ranks(plan, model, mesh)
        for stages in sorted(
            {tuple(own.stages) for own in planned.values()} | {tuple(range(ranks.stages))}
        ):
            if len(stages) > 1:
                ranks.across(stages)
    parameters = Parameters(model, planned, ranks)
    for line in _departures(plan, parameters):
        warnings.warn(line, PlanWarning, stacklevel=2)
    with torch.no_grad():
        if any(x.is_meta for x in (*model.parameters(), *model.buffers())):
            fill(model, parameters)
        for name in planned:
            if not isinstance(parameters.get(name), DTensor):
                parameters.shard(name)
        moved = {buffer: parameters.from_first_rank(buffer) for buffer in model.buffers()}
        for module in model.modules():
            module._buffers.update(
                {k: moved[v] for k, v in module._buffers.items() if v is not None}
            )
            if module._parameters and module is not model:
                module.register_forward_pre_hook(_before_a_part)
        for parameter in (x for x in model.parameters() if not isinstance(x, DTensor)):
            parameter.data = parameters.from_first_rank(parameter)
    model.register_load_state_dict_pre_hook(_before_loading)
    after = precision if precision and before != torch.float64 else before
    _install(model, Executor(plan.data, model, parameters, (before, after)))
    return model


def whole_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """All ranks call this. The first gets the unsharded state, on the host, and the others {}."""
    if not (own := _find(model)):
        raise InputError("the model is not sharded; use its state_dict()")
    return own.saving.whole_state_dict(own.executor.model)
