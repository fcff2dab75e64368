"""DTensor's failures, on one of 4 gloo ranks."""

import os
import sys
import traceback
import unittest

import sbp
import torch
import torch.distributed as dist
from fixing import Case, findings_of, fixed_programs, run, save, without_padding
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

LINE = 'mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("tp",))'
GRID = 'mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))'
UNNAMED = 'mesh = init_device_mesh("cpu", (1, 4))'
CUBE = 'mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("dp", "cp", "tp"))'


def data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def shard(whole, mesh, *placements):
    start = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(whole, mesh, start, src_data_rank=None).to_local()
    for axis, placement in enumerate(placements):
        local = local / (mesh.size(axis) if placement.is_partial("sum") else 1)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


@torch.library.custom_op("demo::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scale.register_fake(lambda x, _: torch.empty_like(x))


def view(mesh, shape, placements, target, cause):
    made = f"x = shard(data{shape}, mesh, {placements})"
    return Case([mesh, made, f"out = x.view{target}"], cause, f"data{shape}.view{target}")


def in_place(mesh, placements, call, cause):
    made = f"x = shard(data(8, 8), mesh, {placements})"
    return Case([mesh, made, f"x = x.{call}"], cause, f"data(8, 8).{call}")


def pair(mesh, first, second, call, cause):
    statements = [mesh, f"x = {first}", f"y = {second}", f"out = {call}"]
    return Case(statements, cause, f"(lambda x, y: {call})(data(8, 8), data(8, 8))")


def distribute(mesh, placements, cause, call="distribute_tensor"):
    last = f"out = {call}(data(8, 8), mesh, placements)"
    return Case([mesh, f"placements = [{placements}]", last], cause)


NAMES = dict(torch=torch, dist=dist, init_device_mesh=init_device_mesh)  # that fixes may use
NAMES |= dict(DTensor=DTensor, Partial=Partial, Replicate=Replicate, Shard=Shard)
NAMES |= dict(distribute_tensor=distribute_tensor, data=data, shard=shard, scale=scale)
ON_DP, ON_TP = (f'shard(data(8, 8), mesh["{axis}"], Shard(0))' for axis in ("dp", "tp"))
ROWS = "shard(data(8, 8), mesh, Shard(0))"
CASES = {
    "heads": view(LINE, (4, 8, 48), "Shard(2)", (4, 8, 6, 8), "6 heads do not split 4 ways"),
    "heads-inferred": view(LINE, (3, 5, 48), "Shard(2)", (3, 5, -1, 8), "6 heads .* 4 ways"),
    "heads-2d": view(GRID, (4, 8, 24), "Shard(0), Shard(2)", (4, 8, 3, 8), "3 heads .* 'tp'"),
    "heads-3d": view(
        CUBE, (4, 8, 24), "Shard(0), Shard(1), Shard(2)", (4, 8, 3, 8), "3 heads .* 2 ways"
    ),
    "heads-unnamed": view(UNNAMED, (4, 8, 48), "Replicate(), Shard(2)", (4, 8, 6, 8), "6 heads"),
    "flatten": view(LINE, (6, 16), "Shard(0)", (-1,), "6 rows .* 4 .* flattened"),
    "flatten-2d": view(GRID, (3, 6, 8), "Shard(0), Shard(2)", (18, 8), "3 rows .* flattened"),
    "squeeze": view(LINE, (1, 8), "Shard(0)", (8,), "removes dimension 0"),
    "in-place-sum": in_place(LINE, "Partial()", "clamp_(max=1)", "in place.* partial sum"),
    "in-place-2d": in_place(GRID, "Shard(0), Partial()", "relu_()", "in place.* partial sum"),
    "in-place-split": in_place(LINE, "Shard(0)", "cumsum_(0)", "in place"),
    "no-rule": Case(
        [LINE, f"x = {ROWS}", "out = scale(x, 2.0)"], "demo.scale has no", "data(8, 8) * 2"
    ),
    "two-meshes": pair(GRID, ON_DP, ON_TP, "x + y", r"two meshes.*dp=2.*tp=2"),
    "two-meshes-stack": pair(GRID, ON_DP, ON_TP, "torch.stack([x, y])", "two meshes"),
    "mixed": pair(LINE, ROWS, "data(8, 8)", "x * y", "plain torch.Tensor"),
    "too-few-placements": distribute(GRID, "Shard(0)", "1 placement .* 2 "),
    "too-many-placements": distribute(LINE, "Shard(0), Shard(1)", "2 placements .* 1 "),
    "no-such-dimension": distribute(GRID, "Shard(2), Replicate()", "dimension 2"),
    "to-partial": Case(
        [
            LINE,
            "x = shard(data(8, 8), mesh, Replicate())",
            "x = x.redistribute(placements=[Partial()])",
        ],
        "Partial",
    ),
    "to-other-mesh": Case(
        [GRID, 'other = mesh["tp"]', f"x = {ON_DP}", "x = x.redistribute(other, [Replicate()])"],
        "another mesh",
    ),
    "mesh-too-large": Case(['mesh = init_device_mesh("cpu", (8,))', f"out = {ROWS}"], "8 .* 4"),
}


class Fixes(unittest.TestCase):
    def test_every_fix_of_every_failure_gives_the_unsharded_result(self):
        for name, case in CASES.items():
            with self.subTest(name):
                self.check(name, case)

    def check(self, name, case):
        try:
            run(case.statements, NAMES)
        except Exception as error:
            log = traceback.format_exc()
            if dist.get_rank() == 0:
                save(f"dtensor-{name}", log)
            (finding,) = sbp.diagnose(error)
        else:
            self.fail("it ran")
        self.assertEqual([f | {"line": 0} for f in findings_of(log)], [finding | {"line": 0}])
        self.assertEqual((finding["verdict"], finding["framework"]), ("failure", "torch"))
        self.assertRegex(finding["cause"], case.cause)
        expected = eval(case.expected, dict(NAMES))
        for program in fixed_programs(case, finding):
            got = run(program, NAMES)
            got = got.full_tensor() if isinstance(got, DTensor) else got
            torch.testing.assert_close(without_padding(got, expected.shape), expected)


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", os.environ["SBP_TEST_STORE"], rank=rank, world_size=4)
    with open(os.devnull, "w") as sink:
        runner = unittest.TextTestRunner(sink if rank else None)
        passed = unittest.main(testRunner=runner, exit=False).result
    dist.destroy_process_group()
    sys.exit(not passed.wasSuccessful())
