"""One of OneFlow's 4 ranks. It runs the programs of a JSON file, and checks their results."""

import json
import sys
from pathlib import Path

import numpy
import oneflow as flow
from fixing import run, without_padding

S, B, P = flow.sbp.split, flow.sbp.broadcast, flow.sbp.partial_sum
LINE, GRID = flow.placement("cpu", [0, 1, 2, 3]), flow.placement("cpu", [[0, 1], [2, 3]])
CUBE = flow.placement("cpu", [[[0, 1]], [[2, 3]]])
FIRST, SECOND = flow.placement("cpu", [0, 1]), flow.placement("cpu", [2, 3])
RANK = flow.env.get_rank()


def data(*shape):
    return numpy.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def tensor(shape, placement, *sbp):
    whole = flow.tensor(data(*shape)).to_global(placement, [B] * len(sbp))
    return whole.to_global(sbp=list(sbp))


def in_graph(statements, names):
    """Runs the statements from the first that is marked under nn.Graph."""
    start = statements.index("# graph")
    names = dict(names)
    exec("\n".join(statements[:start]), names)
    inputs = [name for name in "xy" if name in names]

    class Graph(flow.nn.Graph):
        def build(self, *tensors):
            return run(statements[start:], names | dict(zip(inputs, tensors, strict=True)))

    return Graph()(*(names[name] for name in inputs))


def step(weight, state=None, compiled=False):
    """One step of Adam, after which each element has moved by the learning rate."""
    layer = flow.nn.Linear(8, 8, bias=False)
    layer.weight = flow.nn.Parameter(weight.detach())
    optimizer = flow.optim.Adam(layer.parameters(), lr=0.1)
    if state:
        optimizer._state[layer.weight] = dict(zip(("exp_avg", "exp_avg_sq"), state, strict=True))
    ones = flow.ones(8, 8, placement=weight.placement, sbp=[B] * len(weight.sbp))

    class Train(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            self.layer = layer
            self.add_optimizer(optimizer)

        def build(self, x):
            loss = self.layer(x).sum()
            loss.backward()
            return loss

    if compiled:
        Train()(ones).numpy()
    else:
        layer(ones).sum().backward()
        optimizer.step()
    return layer.weight


def main(path):
    job = json.loads(Path(path).read_text())
    expected = eval(job["expected"])
    for program in job["programs"]:
        got = (in_graph if "# graph" in program else run)(program, globals())
        got = got.to_global(sbp=[B] * len(got.sbp)).to_local().numpy()
        if got.size:
            got = without_padding(got, expected.shape)
            numpy.testing.assert_allclose(got, expected, atol=1e-5, err_msg=str(program))
        print(f"step {job['programs'].index(program)}: rank {RANK} has the unsharded result")


if __name__ == "__main__":
    main(sys.argv[1])
