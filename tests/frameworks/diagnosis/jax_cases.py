"""JAX's failures and XLA's hidden reshards, on 8 CPU devices."""

import contextlib
import os
import tempfile
import traceback
import unittest

import jax
import jax.numpy as jnp
import numpy
import sbp
from fixing import Case, findings_of, fixed_programs, run, save, without_padding
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
GRID = 'mesh = jax.make_mesh((2, 4), ("data", "model"))'
AUTO = 'mesh = jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)'
CUBE = 'mesh = jax.make_mesh((2, 2, 2), ("replica", "fsdp", "tensor"), (AxisType.Auto,) * 3)'
MANY = 'mesh = jax.make_mesh((1, 2, *[1] * 7, 4, 1), tuple("abcdefghijk"))'
ENTER = "jax.set_mesh(mesh)"
IDS = numpy.arange(8) * 5


def data(*shape):
    return numpy.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def put(whole, mesh, *spec):
    return jax.device_put(whole, NamedSharding(mesh, P(*spec)))


def op(call, cause, *inputs, expected=None):
    """Each input is a shape and the entries of its spec."""
    names = list(zip("xy", inputs, strict=False))
    made = [f"{n} = put(data{shape}, mesh, {spec})" for n, (shape, spec) in names]
    whole = ", ".join(f"{n}=data{shape}" for n, (shape, _) in names)
    return Case(
        [GRID, ENTER, *made, f"out = {call}"], cause, expected or f"(lambda {whole}: {call})()"
    )


def place(mesh, shape, spec, cause, call="jax.device_put(x, NamedSharding(mesh, spec))"):
    statements = [mesh, f"x = data{shape}", f"spec = P({spec})", f"out = {call}"]
    return Case(statements, cause, f"data{shape}")


NAMES = dict(jax=jax, jnp=jnp, P=P, NamedSharding=NamedSharding)  # that fixes may use
NAMES |= dict(AxisType=AxisType, IDS=IDS, data=data, put=put, subscripts="ab,bc->ca")
ROWS, SQUARE = ((8, 8), '"data", None'), (8, 8)
ON_DATA = 'x = put(data(8, 8), mesh, "data")'
JIT = "jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, spec))(x)"
MAP = "jax.shard_map(lambda x: x, mesh=mesh, in_specs=spec, out_specs=spec)(x)"
CASES = {
    "uneven": place(GRID, (6, 8), '"model"', "6 of dimension 0 .* 4 "),
    "uneven-two-axes": place(AUTO, (12, 8), '("data", "model")', "12 of dimension 0 .* 8 "),
    "uneven-3d": place(CUBE, (4, 6, 3), '"replica", ("fsdp", "tensor")', "6 of dimension 1"),
    "uneven-jit": place(AUTO, (8, 7), 'None, "model"', "7 of dimension 1", JIT),
    "shard-map": place(AUTO, (6, 4), '"data"', "6 of dimension 0 .* 4 ", MAP),
    "long-spec": place(GRID, (8,), '"data", "model"', "2 dimensions.* 1-D"),
    "long-spec-jit": place(AUTO, (8,), '"data", "model"', "1-D", JIT),
    "axis-twice": place(GRID, SQUARE, '"data", "data"', "'data'"),
    "no-such-axis": place(GRID, SQUARE, '"batch"', "'batch'"),
    "axis-twice-nested": place(GRID, SQUARE, '"data", ("data", "model")', "'data' twice"),
    "no-such-axis-nested": place(GRID, SQUARE, '"data", ("batch", "model")', "'batch'"),
    "no-such-axis-second": place(GRID, SQUARE, '"data", "batch"', "'batch'"),
    "long-spec-map": place(AUTO, (8,), '"data", "model"', "2 dimensions.* 1-D", MAP),
    "many-axes": place(MANY, (8, 6, 4), '("a", "b"), ("c", "j")', "6 of dimension 1 .* 'j'"),
    "mesh-too-large": Case(
        ["shape = (4, 4)", 'out = put(data(8, 8), jax.make_mesh(shape, ("a", "b")), "a", "b")'],
        "16 devices.* 8",
    ),
    "map-argument": Case([GRID, ENTER, ON_DATA, 'spec = P("model")', f"out = {MAP}"], "in_specs"),
    "heads": op(
        "x.reshape(4, 8, 6, 8)", "6 heads .* 'model'", ((4, 8, 48), '"data", None, "model"')
    ),
    "heads-two-axes": op(
        "x.reshape(4, 8, 6, 8)", "6 heads", ((4, 8, 48), 'None, None, ("data", "model")')
    ),
    "flatten": op("x.reshape(64)", "dimension 1 .* flatten", (SQUARE, 'None, "model"')),
    "add": op("x + y", "disagree.* dimension 0", ROWS, (SQUARE, '"model", None')),
    "add-bias": op("x + y", "disagree", (SQUARE, 'None, "data"'), ((8,), '"model"')),
    "duplicate": op("x + y", "disagree.* 'data'", ROWS, (SQUARE, 'None, "data"')),
    "duplicate-bias": op("x * y", "disagree.* 'data'", ROWS, ((8,), '"data"')),
    "duplicate-product": op("x @ y", "disagree.* 'data'", ROWS, (SQUARE, 'None, "data"')),
    "concatenate": op("jnp.concatenate([x, y])", "disagree", ROWS, (SQUARE, 'None, "model"')),
    "contract": op(
        "x @ y", "partial sum .* 'model'", (SQUARE, '"data", "model"'), (SQUARE, '"model", None')
    ),
    "contract-vector": op("x @ y", "partial sum", (SQUARE, '"data", "model"'), ((8,), '"model"')),
    "contract-einsum": op(
        "jnp.einsum(subscripts, x, y)", "partial sum", (SQUARE, 'None, "data"'), ROWS
    ),
    "contract-unlike": op(
        "x @ y", "partial sum", (SQUARE, 'None, "data"'), (SQUARE, '"model", None')
    ),
    "gather": Case(
        [
            GRID,
            ENTER,
            'x = put(data(64, 16), mesh, "model")',
            'index = put(IDS, mesh, "data")',
            "out = x[index]",
        ],
        "partial sum .* 'model'",
        "data(64, 16)[IDS]",
    ),
    "row": Case([GRID, ENTER, ON_DATA, "index = 3", "out = x[index]"], "'data'", "data(8, 8)[3]"),
    "sort": op("jnp.sort(x, axis=0)", "whole", ROWS),
    "cumsum": op("jnp.cumsum(x, axis=0)", "whole", ROWS),
    "scatter": Case(
        [GRID, ENTER, ON_DATA, "index, y = IDS[:2], 0", "out = x.at[index].set(y)"],
        "update by index",
        "jnp.array(data(8, 8)).at[IDS[:2]].set(0)",
    ),
    "two-meshes": Case(
        [
            AUTO,
            ON_DATA,
            'y = put(data(8, 8), jax.make_mesh((4,), ("data",), (AxisType.Auto,)), "data")',
            "out = x + y",
        ],
        "two meshes",
        "data(8, 8) * 2",
    ),
    "jit-argument": Case(
        [
            AUTO,
            'sharding = NamedSharding(mesh, P("model"))',
            ON_DATA,
            "out = jax.jit(lambda x: x, in_shardings=sharding)(x)",
        ],
        "in_shardings",
    ),
}
# The mesh, the shape, and the two specs.
RESHARDS = {
    "3d": (AUTO, (32, 32, 32), P("model", None, "data"), P(None, ("data", "model"))),
    "2d": (AUTO, (32, 32), P(("data", "model")), P(None, "data")),
    "inner-first": (AUTO, (32, 32), P(("model", "data")), P(None, "model")),
    "cube": (
        CUBE,
        (16, 16, 16),
        P("tensor", "replica", "fsdp"),
        P(None, ("fsdp", "tensor", "replica")),
    ),
    "unnamed": (CUBE, (16, 16, 16), P("tensor"), P(None, "fsdp", "replica")),
}


@contextlib.contextmanager
def captured_errors():
    """XLA writes to the file descriptor."""
    saved = os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lambda: (file.seek(0), file.read())[1]
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def run_alone(statements):
    with jax.set_mesh(None):
        return numpy.asarray(run(statements, NAMES))


class Fixes(unittest.TestCase):
    def test_every_fix_of_every_failure_gives_the_unsharded_result(self):
        for name, case in CASES.items():
            with self.subTest(name):
                self.check(name, case)

    def check(self, name, case):
        try:
            run_alone(case.statements)
        except Exception as error:
            log = traceback.format_exc()
            save(f"jax-{name}", log)
            (finding,) = sbp.diagnose(error)
        else:
            self.fail("it ran")
        self.assertEqual([f | {"line": 0} for f in findings_of(log)], [finding | {"line": 0}])
        self.assertEqual((finding["verdict"], finding["framework"]), ("failure", "jax"))
        self.assertRegex(finding["cause"], case.cause)
        expected = eval(case.expected, dict(NAMES))
        for program in fixed_programs(case, finding):
            got = without_padding(run_alone(program), expected.shape)
            numpy.testing.assert_allclose(got, expected, atol=1e-5, err_msg=str(program))

    def reshard(self, mesh, shape, source, target, steps=""):
        """What XLA logs."""

        def function(x):
            names = NAMES | {"x": x, "mesh": mesh}
            exec(steps, names)
            return jax.lax.with_sharding_constraint(names["x"], NamedSharding(mesh, target)) * 2

        with captured_errors() as log:
            got = jax.jit(function)(put(data(*shape), mesh, *source))
            numpy.testing.assert_array_equal(got, data(*shape) * 2)
            return log()

    def test_a_good_run_has_no_finding(self):
        mesh = run([AUTO], NAMES)
        self.assertEqual(findings_of(self.reshard(mesh, SQUARE, P("data"), P(None, "data"))), [])

    def test_the_steps_for_a_hidden_reshard_rid_the_log_of_it(self):
        for name, (mesh, shape, source, target) in RESHARDS.items():
            with self.subTest(name):
                mesh = run([mesh], NAMES)
                log = self.reshard(mesh, shape, source, target)
                save(f"xla-{name}", log)
                (finding,) = findings_of(log)
                whole = numpy.prod(shape) * 4
                shard = put(data(*shape), mesh, *source).addressable_shards[0].data.nbytes
                self.assertEqual(finding["verdict"], "hidden_reshard")
                self.assertEqual(finding["wasted_bytes"], whole - shard)
                self.assertTrue(finding["fix_details"])
                for fix in finding["fix_details"]:
                    self.assertEqual(self.reshard(mesh, shape, source, target, fix["code"]), "")


if __name__ == "__main__":
    unittest.main()
